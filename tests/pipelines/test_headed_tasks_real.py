"""Published checkpoints: the reference's labels, spans and tokens, and its scores within 1e-4."""

import numpy as np
import pytest

import modelyard
from modelyard import build_pipeline
from tests.encoder_checkpoints import assert_close, load
from tests.headed_checkpoints import ANSWER, CLASSIFY, FILL, RANK, TAG, ZERO_SHOT, their_pipeline
from tests.pipelines.test_headed_tasks import assert_alike

pytestmark = pytest.mark.real

TEXTS = [
    "Wolfgang Müller left Zürich for the Acme Corporation in New York, and he loves it.",
    "The film was dull, and far too long.",
    "  Naïve café owners in São Paulo 😀 met Ban Ki-moon.\nThey talked.",
]
FILLER = "The weather stayed mild for most of the week, and nothing much happened in the town. "
LONG = f"{FILLER * 25}Ada Lovelace was born in London in 1815. {FILLER * 25}She met Charles Babbage."


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def test_sentiment():
    pipe = build_pipeline("sentiment-analysis")
    expected = their_pipeline(CLASSIFY, pipe.model.model_dir)(TEXTS, top_k=None)
    for found, theirs in zip(pipe(TEXTS), expected, strict=True):
        assert_alike([found["labels"], found["scores"]], [[x[key] for x in theirs] for key in ("label", "score")])
    assert pipe(TEXTS) == list(map(pipe, TEXTS))


@pytest.mark.large
@pytest.mark.parametrize("strategy", ["simple", "first", "max", "average"])
def test_entities(strategy):
    pipe = build_pipeline(model="dslim/bert-base-NER", aggregation_strategy=strategy, stride=128)
    expected = their_pipeline(TAG, pipe.model.model_dir)([*TEXTS, LONG], aggregation_strategy=strategy, stride=128)
    for found, theirs in zip(pipe([*TEXTS, LONG]), expected, strict=True):
        assert_alike(
            [[x["type"], x["start"], x["end"], x["prob"]] for x in found["output"]],
            [[x["entity_group"], x["start"], x["end"], float(x["score"])] for x in theirs],
        )
    assert found["output"][-1]["span"].startswith("Charles Babba")


def test_a_reranker_loads_as_one_and_ranks_forwards():
    from sentence_transformers import CrossEncoder

    pipe, query, texts = (
        build_pipeline(model="cross-encoder/ms-marco-MiniLM-L6-v2"),
        "Where did he move?",
        [*TEXTS, LONG],
    )
    scores = pipe({"source_sentence": query, "sentences_to_compare": texts})["scores"]
    theirs = CrossEncoder(pipe.model.model_dir, device="cpu").predict([(query, text) for text in texts])
    assert (pipe.task, np.argmax(scores)) == (RANK, 0)
    assert_alike(scores, theirs.tolist())


@pytest.mark.parametrize("name", [None, large("deepset/roberta-base-squad2")])
def test_an_answer_deep_in_a_long_text(name):
    pipe = load(ANSWER, name, handle_impossible_answer=False)
    found = pipe(question="Where was Ada Lovelace born?", context=LONG)
    assert found["text"] == LONG[found["start"] : found["end"]] == "London"
    assert modelyard.verify(pipe).passed


@pytest.mark.large
@pytest.mark.parametrize(
    "name",
    [
        "answerdotai/ModernBERT-base",
        "distilbert/distilbert-base-uncased",
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "google-bert/bert-base-multilingual-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_masks(name):
    pipe = build_pipeline(model=name)
    theirs = their_pipeline(FILL, pipe.model.model_dir)
    for text in ("The capital of France is {}.", FILLER * 12 + "It was a very {} week."):
        found = pipe(text.format(pipe.mask_token))
        expected = theirs(text.format(pipe.mask_token))
        assert_alike(
            found["candidates"],
            [[{"token": x["token_str"], "token_id": x["token"], "score": x["score"]} for x in expected]],
        )
        assert found["text"] == text.format(expected[0]["token_str"].strip())


@pytest.mark.large
@pytest.mark.parametrize("name", [None, "cross-encoder/nli-deberta-v3-xsmall", "facebook/bart-large-mnli"])
def test_zero_shot(name):
    pipe = load(ZERO_SHOT, name, threads=None)
    theirs = their_pipeline(ZERO_SHOT, pipe.model.model_dir)
    for text, multi_label in [(TEXTS[1], False), (TEXTS[2], True), (FILLER * 12, False)]:
        found, expected = (each(text, ["cinema", "weather"], multi_label=multi_label) for each in (pipe, theirs))
        assert_alike([found["labels"], found["scores"]], [expected["labels"], expected["scores"]])


@pytest.mark.large
def test_mpnet_embeds_on_a_graph():
    from sentence_transformers import SentenceTransformer

    pipe = build_pipeline(model="sentence-transformers/all-mpnet-base-v2")
    theirs = SentenceTransformer(pipe.model.model_dir, device="cpu").encode([*TEXTS, LONG])
    assert (pipe.task, pipe.model.kernels) == ("sentence-embedding", "native")
    assert_close(np.stack([result["text_embedding"] for result in pipe([*TEXTS, LONG])]), theirs)
