"""Every encoder with every head, against transformers."""

import json
import pickle

import numpy as np
import pytest

import modelyard
from modelyard import Model, ModelyardWarning, build_pipeline
from modelyard.errors import ModelError
from modelyard.models.architectures.deberta import DebertaSettings
from tests.encoder_checkpoints import (
    FEATURES,
    SENTENCES,
    assert_close,
    load,
    random_rows,
    save_sentence_files,
    write_json,
)
from tests.headed_checkpoints import (
    ANSWER,
    CLASSIFY,
    ENCODERS,
    FILL,
    HEADS,
    RANK,
    TAG,
    reference_output,
    save_headed,
)


def rows_for(model):
    rows = [{"input_ids": ids} for ids in random_rows(1, 9, 40, 62)]
    rows[1]["input_ids"][3:5] = [0, 1]  # padding tokens, which RoBERTa's and MPNet's positions skip
    for row in rows if "token_type_ids" in model.input_names else ():
        row["token_type_ids"] = [int(place > 4) for place in range(len(row["input_ids"]))]
    return rows


def outputs(model, rows):
    return [each[model.output_names[0]] for each in model.run_batch(rows)]


@pytest.mark.parametrize("task", HEADS)
@pytest.mark.parametrize("encoder", ENCODERS)
def test_both_kinds_of_graph_give_transformers_numbers_alone_and_in_a_batch(tmp_path, encoder, task):
    reference = save_headed(tmp_path, task, encoder)
    for kernels in ("auto", "portable"):
        model = Model.from_pretrained(tmp_path, task=task, device="cpu", kernels=kernels, threads=1)
        assert model.kernels == ("portable" if kernels == "portable" or "deberta" in encoder else "native")
        rows = rows_for(model)
        for row, found in zip(rows, outputs(model, rows), strict=True):
            assert_close(found, reference_output(reference, row))
            assert_close(found, outputs(model, [row])[0], 0 if model.kernels == "native" else 2e-5)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(("encoder", "task"), list(zip(ENCODERS, [*HEADS, *list(HEADS)[1:]], strict=True)))
def test_lower_precisions_stay_close(tmp_path, encoder, task, precision):
    reference = save_headed(tmp_path, task, encoder)
    model = Model.from_pretrained(tmp_path, task=task, device="cpu", precision=precision, threads=1)
    rows = rows_for(model)
    for row, found in zip(rows, outputs(model, rows), strict=True):
        assert_close(found, reference_output(reference, row), 0.03 if precision == "fp16" else 0.3)


@pytest.mark.parametrize("keywords", [{}, {"kernels": "portable"}, {"backend": "torch"}], ids=str)
def test_only_the_wanted_tokens_are_predicted(tmp_path, keywords):
    reference = save_headed(tmp_path, FILL)
    rows = [{"input_ids": ids, "wanted": [place % 4 == 1 for place in range(len(ids))]} for ids in random_rows(3, 9, 2)]
    for row, found in zip(rows, outputs(load(FILL, tmp_path, **keywords).model, rows), strict=True):
        assert_close(found, reference_output(reference, row)[row["wanted"]])


@pytest.mark.parametrize("task", [CLASSIFY, RANK, TAG, ANSWER, FILL])
def test_with_no_task_the_head_decides(tmp_path, task):
    save_headed(tmp_path, task, "roberta")
    assert build_pipeline(model=tmp_path).task == task


def test_the_head_decides_on_torch_too(tmp_path):
    save_headed(tmp_path, TAG, "electra")
    with pytest.warns(ModelyardWarning, match="runs on torch"):
        assert build_pipeline(model=tmp_path).task == TAG


def test_an_embedder_that_was_made_from_a_masked_model_stays_one(tmp_path):
    save_headed(tmp_path, FILL, "mpnet")
    save_sentence_files(tmp_path)
    assert build_pipeline(model=tmp_path).task == SENTENCES


@pytest.mark.parametrize("backend", ["onnx", "torch"])
@pytest.mark.parametrize("task", [FEATURES, SENTENCES])
def test_a_trained_head_is_not_dropped_in_silence(tmp_path, task, backend):
    save_headed(tmp_path, RANK)
    with pytest.warns(ModelyardWarning, match="text-ranking.*leaves its head out"):
        assert load(task, tmp_path, backend=backend)("fox")["text_embedding"].shape[-1] == 32


@pytest.mark.parametrize("named", [None, ["BertModel"], ["MyRanker"]])
def test_a_head_that_the_config_does_not_name_is_found_in_the_weights(tmp_path, named):
    save_headed(tmp_path, RANK)
    write_json(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | {"architectures": named})
    with pytest.warns(ModelyardWarning, match="classifier.*leaves its head out"):
        build_pipeline(model=tmp_path)
    assert len(load(RANK, tmp_path)(("fox", ["dog"]))["scores"]) == 1


@pytest.mark.parametrize(
    ("saved", "asked", "message"),
    [
        (TAG, CLASSIFY, "whose task is token-classification. It is not a text classifier"),
        (CLASSIFY, TAG, "whose task is text-classification"),
        (FILL, CLASSIFY, "no such head"),
        (FEATURES, FILL, "no such head"),
        (CLASSIFY, RANK, "has 3 labels"),
    ],
)
def test_another_head_is_refused(tmp_path, saved, asked, message):
    save_headed(tmp_path, saved)
    with pytest.raises(ModelError, match=message):
        load(asked, tmp_path)


def test_an_export_without_the_head_is_refused(tmp_path):
    save_headed(tmp_path / "source", FILL)
    load(FEATURES, tmp_path / "source").export(tmp_path / "export")
    with pytest.raises(ModelError, match="exported for another task"):
        load(FILL, tmp_path / "export")


def test_a_class_with_a_head_pickles_by_name(tmp_path):
    save_headed(tmp_path, TAG)
    cls = type(load(TAG, tmp_path).model)
    assert (cls.__name__, pickle.loads(pickle.dumps(cls))) == ("BertForTokenClassification", cls)


def test_debertas_buckets_are_transformers_at_every_distance():
    import torch
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    sizes = dict.fromkeys(("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"), 1)
    expected = make_log_bucket_position(torch.arange(-512, 513), 256, 512).long().add(256).clamp(0, 511)
    np.testing.assert_array_equal(DebertaSettings(**sizes, position_buckets=256).distance_rows(), expected)


@pytest.mark.parametrize("encoder", ["xlm-roberta", "mpnet"])
def test_the_longest_input_fits(tmp_path, encoder):
    save_headed(tmp_path, CLASSIFY, encoder)
    pipe = load(CLASSIFY, tmp_path, truncation=True)
    assert pipe("fox " * 99, max_input_tokens=pipe.model.max_input_tokens)["truncated"]
    assert modelyard.verify(pipe).passed
