"""Published T5 and BERT checkpoints, against transformers and sentence-transformers."""

import csv

import numpy as np
import pytest

from modelyard import verify
from tests.encoder_checkpoints import (
    FEATURES,
    SENTENCES,
    TEXT2TEXT,
    assert_close,
    load,
    reference_states,
    reference_tokens,
)

pytestmark = pytest.mark.real

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: We walk to the station every morning.",
    "summarize: The storm closed the harbour for three days, and the ferries stayed in port until it had passed.",
]


@pytest.fixture(scope="module", params=["google-t5/t5-small", "google/flan-t5-small"])
def published(request):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = request.param
    return name, AutoModelForSeq2SeqLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)


def test_hidden_states(published):
    name, reference, tokenizer = published
    texts = [*PROMPTS, " ".join(PROMPTS * 3)]
    for text, result in zip(texts, load(FEATURES, name)(texts), strict=True):
        assert_close(result["text_embedding"], reference_states(reference, tokenizer(text)["input_ids"]))


def test_greedy_and_beam_tokens_also_when_saved_again(published, tmp_path):
    name, reference, tokenizer = published
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pipes = [load(TEXT2TEXT, source) for source in (name, tmp_path)]
    for beams in (1, 4):
        options = {"max_new_tokens": 16, "num_beams": beams}
        expected = [reference_tokens(reference, tokenizer(text)["input_ids"], **options) for text in PROMPTS]
        for pipe in pipes:
            assert [result["token_ids"] for result in pipe(PROMPTS, **options)] == expected


def test_t5s_own_sub_task():
    pipe = load(TEXT2TEXT, "google-t5/t5-small", sub_task="translation_en_to_de")
    assert pipe("The house is wonderful.")["text"] == "Das Haus ist wunderbar."


def test_minilm_on_sts_b(test_data):
    from scipy.stats import spearmanr
    from sentence_transformers import SentenceTransformer

    with (test_data / "text" / "stsb-en-test.csv").open(encoding="utf-8", newline="") as file:
        first, second, scores = zip(*list(csv.reader(file))[::10], strict=True)
    texts = [*first, *second]
    ours = np.stack([result["text_embedding"] for result in load(SENTENCES, MINILM)(texts)])
    theirs = SentenceTransformer(MINILM, device="cpu").encode(texts)

    def correlation(vectors):
        return spearmanr(np.multiply(*np.split(vectors, 2)).sum(axis=1), np.array(scores, float)).statistic

    assert np.linalg.norm(ours, axis=1) == pytest.approx(1, abs=1e-5)
    assert (ours * theirs).sum(axis=1).min() >= 0.9999
    assert correlation(ours) == pytest.approx(correlation(theirs), abs=1e-4)


def test_an_export_is_verified_against_the_hub_model_that_it_names(tmp_path):
    load(SENTENCES, MINILM).export(tmp_path)
    assert verify(load(None, tmp_path)).checks[-1].name == "sentence vectors"
