import shutil
import sys

import numpy as np
import pytest

import modelyard
from modelyard.errors import ConfigError, MissingExtraError, ModelError, PipelineError
from modelyard.pipelines import Pipeline
from modelyard.verification import Check, Tolerance, VerificationError
from modelyard.verification.report import TOLERANCES
from tests.encoder_checkpoints import (
    FEATURES,
    SENTENCES,
    TEXT2TEXT,
    V1_1,
    dense,
    load,
    save_bert,
    save_sentence_files,
    save_t5,
)
from tests.generation.helpers import row_error
from tests.verification.damage import damage

GRAPHS = {"text-generation": "decoder", TEXT2TEXT: "decoder", FEATURES: "encoder", SENTENCES: "encoder"}
PRECISIONS = ["fp32", "fp16", "int8", "int4"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory, tiny_llama):
    t5, bert = tmp_path_factory.mktemp("t5"), tmp_path_factory.mktemp("bert")
    save_t5(t5, **V1_1)
    save_bert(bert, max_position_embeddings=64)
    save_sentence_files(bert, dense(), ("Normalize", None), max_seq_length=48, model={"prompts": {"query": "the "}})
    return {"text-generation": tiny_llama, TEXT2TEXT: t5, FEATURES: t5, SENTENCES: bert}


def failures(pipe, **keywords):
    with pytest.raises(VerificationError) as raised:
        modelyard.verify(pipe, **keywords)
    assert "FAILED" in str(raised.value)
    return [check.name for check in raised.value.report.checks if not check.passed]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("task", GRAPHS)
@pytest.mark.parametrize("place", ["cache", "export"])
def test_a_sound_graph_passes_and_a_damaged_one_fails(sources, tmp_path, monkeypatch, task, precision, place):
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("modelyard.runtime.graph_cache._checksums", lambda folder: {})  # or it would rebuild the entry
    source, keywords = sources[task], {}
    if place == "export":
        load(task, source, precision=precision).export(tmp_path / "export")
        source, keywords = tmp_path / "export", {"reference": source}
        int8 = TOLERANCES["int8"]
        monkeypatch.setitem(TOLERANCES, "int8", int8._replace(difference=int8.difference * row_error()))

    report = modelyard.verify(load(task, source, precision=precision), **keywords)
    assert (report.passed, report.precision, report.device) == (True, precision, "cpu")
    assert (report.checks[1].kl is not None) == (GRAPHS[task] == "decoder")

    [graph] = (tmp_path / place).rglob(f"{GRAPHS[task]}.onnx")
    for factor in (-1, np.nan):
        damage(graph, factor)
        failed = failures(load(task, source, precision=precision), **keywords)
        assert {"random padded batch", "real text"} <= set(failed)


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.01), ("fp16", 1.2)])
@pytest.mark.parametrize("task", [TEXT2TEXT, FEATURES, SENTENCES])
def test_floats_show_slight_damage_to_an_encoder(sources, tmp_path, task, precision, factor):
    load(task, sources[task], precision=precision).export(tmp_path)
    damage(tmp_path / "encoder.onnx", factor)
    assert "real text" in failures(load(None, tmp_path), reference=sources[task])


@pytest.mark.parametrize("name", ["tokenizer_config.json", "1_Pooling/config.json"])
def test_the_files_around_a_graph_are_checked_too(sources, tmp_path, name):
    load(SENTENCES, sources[SENTENCES]).export(tmp_path)
    (tmp_path / name).write_text('{"do_lower_case": false, "pooling_mode": "cls"}')
    expected = ["token ids"] * name.startswith("tokenizer") + ["sentence vectors"]
    assert failures(load(None, tmp_path), reference=sources[SENTENCES]) == expected


@pytest.mark.parametrize(
    "options", [{"prompt_name": "query", "truncate_dim": 4}, {"max_input_tokens": 5, "truncation": False}], ids=str
)
def test_the_pipelines_options_do_not_make_it_fail(sources, options):
    assert modelyard.verify(load(SENTENCES, sources[SENTENCES], **options)).passed


def test_an_export_of_a_folder_needs_that_folder(sources, tmp_path):
    load(TEXT2TEXT, sources[TEXT2TEXT]).export(tmp_path)
    with pytest.raises(ConfigError, match="Name that folder as the reference"):
        modelyard.verify(load(None, tmp_path))
    with pytest.raises(ModelError, match="The reference"):
        modelyard.verify(load(None, tmp_path), reference=sources[SENTENCES])


def test_a_reference_that_cannot_run_the_batches_is_a_plain_error(sources, tmp_path):
    save_bert(tmp_path, max_position_embeddings=8)
    with pytest.raises(ModelError, match="The reference"):
        modelyard.verify(load(FEATURES, sources[SENTENCES]), reference=tmp_path)


@pytest.mark.parametrize("texts", ["one text", [], [7], [""]], ids=repr)
def test_wrong_texts_are_refused(sources, texts):
    with pytest.raises(ConfigError, match="texts"):
        modelyard.verify(load(FEATURES, sources[FEATURES]), texts=texts)


def test_a_closed_pipeline_and_one_without_a_reference_are_refused(sources):
    with pytest.raises(ConfigError, match="no reference"):
        modelyard.verify(Pipeline())
    with load(FEATURES, sources[FEATURES]) as pipe:
        pass
    with pytest.raises(PipelineError, match="closed"):
        modelyard.verify(pipe)


@pytest.mark.parametrize("module", ["torch", "transformers", "sentence_transformers"])
def test_a_missing_extra_says_what_to_install(sources, tmp_path, monkeypatch, module):
    pipe = load(SENTENCES, shutil.copytree(sources[SENTENCES], tmp_path / "model"))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=r"needs the torch extra: run pip install"):
        modelyard.verify(pipe)


def test_the_figures_are_what_they_are_called():
    theirs, ours = np.log([[0.8, 0.2], [0.4, 0.6]]), np.log([[0.8, 0.2], [0.6, 0.4]])
    check = Check.compare("logits", [ours], [theirs], Tolerance(1, 1, 0), logits=True)
    assert (check.difference, check.kl, check.agreement) == pytest.approx((np.log(1.5), 0.1 * np.log(1.5), 0.5))


@pytest.mark.parametrize(
    ("tolerance", "passed"),
    [((0.5, 0.1, 0.5), True), ((0.3, 0.1, 0.5), False), ((0.5, 0.01, 0.5), False), ((0.5, 0.1, 0.9), False)],
)
def test_each_limit_can_fail_alone(tolerance, passed):
    theirs, ours = np.log([[0.6, 0.4], [0.4, 0.6]] * 4), np.log([[0.6, 0.4], [0.6, 0.4]] * 4)
    assert Check.compare("logits", [ours], [theirs], Tolerance(*tolerance), logits=True).passed == passed


def test_one_tie_in_a_short_text_does_not_fail_it():
    theirs, ours = np.array([[1, 1 + 1e-6]]), np.array([[1 + 1e-6, 1]])
    assert Check.compare("logits", [ours], [theirs], Tolerance(1e-4, 1e-6, 0.99), logits=True).passed


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("task", GRAPHS)
def test_passes_on_a_gpu(sources, task, precision):
    assert modelyard.verify(load(task, sources[task], device="cuda", precision=precision)).device.startswith("cuda")
