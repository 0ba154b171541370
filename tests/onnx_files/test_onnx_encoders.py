import json

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import InputError, ModelError
from tests.encoder_checkpoints import FEATURES, SENTENCES, TEXTS, load, save_bert, save_word_pieces
from tests.onnx_files.graphs import write

STATES = "=> (float[n, t, 1] {output}) <int64[1] last = {{2}}> "
STATES += "{{ f = Cast<to = 1>(input_ids) {steps} {output} = Unsqueeze(g, last) }}"
IDS, MASKED = "(int64[n, t] input_ids)", "(int64[n, t] input_ids, int32[n, t] attention_mask)"


def toy(folder, inputs=MASKED, steps="g = Identity(f)", output="last_hidden_state"):
    write(folder / "onnx" / "model.onnx", inputs + STATES.format(steps=steps, output=output))
    (folder / "config.json").write_text(json.dumps({"model_type": "bert", "max_position_embeddings": 64}))
    save_word_pieces(folder)
    return folder


def vectors(pipe, texts=TEXTS):
    return [result["text_embedding"] for result in pipe(texts)]


@pytest.mark.parametrize("task", [FEATURES, SENTENCES])
def test_a_bare_export_gives_what_its_weights_give(tmp_path, task):
    save_bert(tmp_path / "weights")
    built = load(task, tmp_path / "weights")
    built.export(tmp_path / "export")
    (tmp_path / "export" / "configuration.json").unlink()
    exported = load(task, tmp_path / "export")
    exported.save_pretrained(tmp_path / "saved")
    for pipe in (exported, load(None, tmp_path / "saved"), load(task, tmp_path / "export" / "encoder.onnx")):
        assert type(pipe.model).__name__ == "OnnxEncoder"
        np.testing.assert_allclose(np.vstack(vectors(pipe)), np.vstack(vectors(built)), atol=1e-5)


def test_source_weights_win_over_an_export_beside_them(tmp_path):
    save_bert(toy(tmp_path))
    assert type(load(SENTENCES, tmp_path).model).__name__ == "Bert"


@pytest.mark.parametrize(
    ("inputs", "steps"),
    [
        (IDS, "m = ReduceMin(f) g = Sub(f, m)"),
        (MASKED, "q, scale, zero = DynamicQuantizeLinear(f) g = DequantizeLinear(q, scale, zero)"),
    ],
    ids=["no mask", "one scale for the batch"],
)
def test_a_text_never_depends_on_its_neighbours(tmp_path, inputs, steps):
    pipe = load(FEATURES, toy(tmp_path, inputs, steps))
    np.testing.assert_equal(vectors(pipe), [pipe(text)["text_embedding"] for text in TEXTS])


def test_the_folders_length_limit_holds(tmp_path):
    with pytest.raises(InputError, match="the limit is 64"):
        load(FEATURES, toy(tmp_path))("fox " * 70)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output": "logits"}, "have one of the outputs"),
        ({"inputs": "(int64[n, t] input_ids, float[n] style)"}, "take input_ids"),
        ({"inputs": "(int64[n, 8] input_ids)"}, "any length"),
    ],
)
def test_a_graph_that_is_no_encoder_is_refused_with_its_signature(tmp_path, changes, message):
    with pytest.raises(ModelError, match=rf"(?s){message}.*model\.onnx\(input_ids: int64"):
        load(SENTENCES, toy(tmp_path, **changes))


@pytest.mark.real
def test_a_published_export_matches_its_source():
    source = vectors(load(SENTENCES, "sentence-transformers/all-MiniLM-L6-v2"))
    pipe = build_pipeline(model="Xenova/all-MiniLM-L6-v2", normalize_embeddings=True)
    np.testing.assert_allclose(vectors(pipe), source, atol=1e-5)
    assert load(FEATURES, "Xenova/all-MiniLM-L6-v2")("Hello there!")["text_embedding"].shape == (5, 384)
