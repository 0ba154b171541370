"""BART, and Marian, which is built from the same layers."""

import numpy as np
import pytest
import torch

import modelyard
from modelyard import Model, Tasks, build_pipeline
from modelyard.errors import InputError, ModelError
from modelyard.models.architectures.bart import BartClassifier
from modelyard.models.protocols import SequenceClassifier
from tests.bart_checkpoints import END, generated, save_bart
from tests.encoder_checkpoints import (
    FEATURES,
    SENTENCES,
    TEXT2TEXT,
    TEXTS,
    assert_close,
    assert_same_states,
    load,
    random_rows,
    reference_logits,
    write_json,
)
from tests.generation.helpers import edit_json, edit_weights, kl_divergence, row_error

VARIANTS = {
    "bart": {},
    "scaled": {"scale_embedding": True, "activation_function": "relu", "encoder_layers": 3},
    "untied": {"tie_word_embeddings": False},
    "marian": {"model_type": "marian"},
    "two vocabularies": {"model_type": "marian", "share_encoder_decoder_embeddings": False, "decoder_vocab_size": 260},
}
SOURCES, TARGETS = random_rows(1, 160, 9), random_rows(160, 2, 11)
CLASSIFIER = "AutoModelForSequenceClassification"
ROWS = [[END], *([*row, END] for row in random_rows(159, 20)), [1, 9, END, END, 8, 7, END], [1, 9, END, 8, 7]]


def expected_logits(reference):
    return np.concatenate([reference_logits(reference, *pair) for pair in zip(SOURCES, TARGETS, strict=True)])


def logits(pipe):
    return np.concatenate(pipe.model.batch_logits(TARGETS, SOURCES))


def classify(model, rows):
    return np.stack([outputs["logits"] for outputs in model.run_batch([{"input_ids": row} for row in rows])])


def expected_classes(reference, rows):
    with torch.no_grad():
        return np.concatenate([reference(torch.tensor([row])).logits.numpy() for row in rows])


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_answers_as_transformers_does(tmp_path, settings, kernels):
    reference = save_bart(tmp_path, **settings)
    pipe = load(TEXT2TEXT, tmp_path, kernels=kernels, max_new_tokens=8)
    assert_close(logits(pipe), expected_logits(reference))
    for options in ({}, {"num_beams": 4, "no_repeat_ngram_size": 2, "forced_bos_token_id": 1, "length_penalty": 2.0}):
        results = pipe(TEXTS, **options)
        assert results == [pipe(text, **options) for text in TEXTS]
        expected = [generated(reference, pipe.tokenizer.encode(text), max_new_tokens=8, **options) for text in TEXTS]
        assert [result["token_ids"] for result in results] == expected


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForSeq2SeqLM", CLASSIFIER])
@pytest.mark.filterwarnings("ignore:.*leaves its head out")
def test_the_encoder_serves_the_embedding_tasks_on_either_backend(tmp_path, auto_class):
    reference = save_bart(tmp_path, auto_class=auto_class).base_model
    for loading in ({}, {"kernels": "portable"}, {"backend": "torch"}):
        assert_same_states(load(FEATURES, tmp_path, **loading), reference)
    ours, theirs = (load(SENTENCES, tmp_path, backend=backend)("fox") for backend in (None, "torch"))
    assert_close(ours["text_embedding"], theirs["text_embedding"])


@pytest.mark.parametrize("name", ["model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head"])
def test_the_shared_table_may_be_stored_under_any_of_its_names(tmp_path, name):
    reference = save_bart(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({f"{name}.weight": tensors.pop("model.shared.weight")}))
    assert_close(logits(load(TEXT2TEXT, tmp_path)), expected_logits(reference))


def test_stored_sinusoids_are_used(tmp_path):
    reference = save_bart(tmp_path, "marian")
    tables = {name: value.mul_(0.5).numpy() for name, value in reference.state_dict().items() if "positions" in name}
    edit_weights(tmp_path, lambda tensors: tensors.update(tables))
    assert_close(logits(load(TEXT2TEXT, tmp_path)), expected_logits(reference))


def test_an_old_config_holds_the_generation_settings(tmp_path):
    reference, settings = save_bart(tmp_path), {"num_beams": 3, "max_length": 9, "no_repeat_ngram_size": 2}
    (tmp_path / "generation_config.json").unlink()
    unstated = ("forced_eos_token_id", "decoder_start_token_id", "eos_token_id")
    edit_json(tmp_path / "config.json", drop=unstated, force_bos_token_to_be_generated=True, **settings)
    pipe = load(TEXT2TEXT, tmp_path)
    result = pipe("fox")
    assert result["token_ids"] == generated(reference, pipe.tokenizer.encode("fox"), forced_bos_token_id=1, **settings)
    assert (result["token_ids"][0], result["finish_reason"]) == (1, "stop")


def test_marians_bad_words_and_renormalised_scores(tmp_path):
    reference = save_bart(tmp_path, "marian")
    settings = {"num_beams": 4, "max_length": 10, "bad_words_ids": [[token] for token in range(3, 300)]}
    edit_json(tmp_path / "generation_config.json", renormalize_logits=True, **settings)
    pipe = load(TEXT2TEXT, tmp_path, num_return_sequences=1)
    source, wanted = (
        torch.tensor([pipe.tokenizer.encode("fox")]),
        {"return_dict_in_generate": True, "output_scores": True},
    )
    for options in ({}, {"renormalize_logits": False}):
        theirs = reference.generate(source, **{"renormalize_logits": True, **options}, **settings, **wanted)
        [ours] = pipe("fox", **options)["sequences"]
        assert ours["token_ids"] == theirs.sequences[0, 1:-1].tolist()
        assert ours["score"] == pytest.approx(theirs.sequences_scores.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"normalize_before": True}, "normalize_before"),
        ({"activation_function": "mish"}, "activation_function"),
        ({"decoder_layers": 1}, "no place for"),
        ({"max_position_embeddings": 161}, "embed_positions"),
        ({"tie_word_embeddings": False}, "lm_head"),
    ],
)
def test_a_setting_that_the_graph_would_not_honour_is_refused(tmp_path, settings, message):
    save_bart(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        load(TEXT2TEXT, tmp_path, backend="onnx")


@pytest.mark.parametrize("model_type", ["bart", "marian"])
@pytest.mark.parametrize(("precision", "most_kl"), [("fp16", 1e-4), ("int8", 1e-3), ("int4", 0.1)])
def test_a_lower_precision_stays_close(tmp_path, model_type, precision, most_kl, kernels):
    reference = save_bart(tmp_path, model_type)
    found = logits(load(TEXT2TEXT, tmp_path, precision=precision, kernels=kernels))
    slack = row_error() ** 2 if (kernels, precision) == ("portable", "int8") else 1
    assert 1e-9 < abs(kl_divergence(expected_logits(reference), found)) < most_kl * slack


@pytest.mark.parametrize("model_type", ["bart", "marian"])
def test_an_export_reopens_and_verifies(tmp_path, model_type):
    reference = save_bart(tmp_path / "source", model_type)
    load(TEXT2TEXT, tmp_path / "source").export(tmp_path / "export")
    pipe = load(None, tmp_path / "export")
    assert_close(logits(pipe), expected_logits(reference))
    assert modelyard.verify(pipe, reference=tmp_path / "source", texts=TEXTS[:2]).passed


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("int8", 0.06), ("int4", 0.3)])
def test_the_classifier_reads_the_last_end_token(tmp_path, precision, tolerance, kernels):
    reference = save_bart(tmp_path, auto_class=CLASSIFIER, num_labels=3)
    model = Model.from_pretrained(tmp_path, task=Tasks.text_ranking, precision=precision, kernels=kernels, threads=1)
    assert isinstance(model, SequenceClassifier)
    assert (model.kernels, model.max_input_tokens, model.vocabulary_size) == (kernels, 160, 384)
    together, alone = classify(model, ROWS), np.concatenate([classify(model, [row]) for row in ROWS])
    assert_close(together, expected_classes(reference, ROWS), tolerance)
    assert_close(together, alone, 0 if kernels == "native" else tolerance)
    with pytest.raises(InputError, match="end token"):
        classify(model, [[1, 9]])


@pytest.mark.parametrize("options", [{}, {"int32_inputs": True}], ids=str)
def test_the_classifiers_export_reopens(tmp_path, options):
    reference = save_bart(tmp_path / "source", auto_class=CLASSIFIER, num_labels=1)
    (folder := tmp_path / "export").mkdir()
    export = BartClassifier.from_pretrained(tmp_path / "source", threads=1).export(folder, **options)
    saved = {"format_version": 1, "export": export}
    write_json(folder / "configuration.json", {"task": Tasks.text_classification, "modelyard": saved})
    assert_close(classify(Model.from_pretrained(folder, threads=1), ROWS), expected_classes(reference, ROWS), 1e-5)


def test_a_head_is_neither_dropped_nor_made_up(tmp_path):
    save_bart(tmp_path / "classifier", auto_class=CLASSIFIER)
    save_bart(tmp_path / "generator")
    with pytest.raises(ModelError, match="classification_head"):
        load(TEXT2TEXT, tmp_path / "classifier")
    with pytest.raises(ModelError, match="classification_head"):
        BartClassifier.from_pretrained(tmp_path / "generator")


ARTICLE = (
    "The town council voted on Tuesday to close the old river bridge to cars for at least two years, after engineers "
    "found cracks in three of its five stone piers. The bridge, built in 1874, carries about nine thousand vehicles a "
    "day. Drivers will have to use the ring road, which adds twelve minutes to a trip across town. Shop owners on the "
    "east bank said that they fear losing customers, and asked for a free shuttle bus. The mayor said that repairs "
    "would cost four million pounds, and that walkers and cyclists could still cross while the work goes on."
)


@pytest.mark.real
@pytest.mark.large
@pytest.mark.timeout(900)
def test_bart_large_cnn_gives_transformers_tokens():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    with build_pipeline("summarization", device="cpu", threads=1) as pipe:
        result, folder = pipe(ARTICLE), pipe.model.model_dir
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = generated(
        AutoModelForSeq2SeqLM.from_pretrained(folder), tokenizer(" " + ARTICLE)["input_ids"], num_beams=4
    )
    assert result["token_ids"] == expected
    assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.real
@pytest.mark.large
@pytest.mark.timeout(900)
def test_bart_large_mnli_gives_transformers_scores():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "facebook/bart-large-mnli"
    pairs = [("The bridge is closed.", "This example is about traffic."), ("I loved the film.", "It was dull.")]
    rows = AutoTokenizer.from_pretrained(name)(pairs)["input_ids"]
    ours = classify(Model.from_pretrained(name, task=Tasks.zero_shot_classification, device="cpu", threads=1), rows)
    theirs = expected_classes(AutoModelForSequenceClassification.from_pretrained(name), rows)
    assert_close(*(torch.tensor(each).softmax(-1).numpy() for each in (ours, theirs)))
