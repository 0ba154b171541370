import json
import sys

import numpy as np
import pytest
import torch

from modelyard.errors import MissingExtraError, ModelError
from tests.checkpoints import save_causal
from tests.generation.helpers import edit_json, edit_weights, load, random_tokens, reference_logits

IDS = random_tokens(20)


def save_as(folder, layout, dtype=torch.float32, model_type="llama"):
    """Returns the reference's logits, from the weights as that type rounds them."""
    from safetensors.torch import save_file

    model = save_causal(folder, model_type, tie_word_embeddings=False)
    (folder / "model.safetensors").unlink()
    state = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    stem, suffix, save = (
        ("model", "safetensors", save_file) if "safetensors" in layout else ("pytorch_model", "bin", torch.save)
    )
    if "sharded" in layout:
        places = {name: f"{stem}-{place % 3}.{suffix}" for place, name in enumerate(state)}
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
        for shard in set(places.values()):
            save({name: state[name] for name in state if places[name] == shard}, folder / shard)
    else:
        options = {"_use_new_zipfile_serialization": False} if "legacy" in layout else {}
        save(state, folder / f"{stem}.{suffix}", **options)
    model.load_state_dict(state)
    return reference_logits(model, IDS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("layout", "model_type"),
    [
        ("safetensors", "gpt2"),
        ("sharded safetensors", "qwen2"),
        ("bin", "gpt2"),
        ("sharded bin", "llama"),
        ("legacy bin", "llama"),
    ],
)
def test_every_layout_and_type_is_read_exactly(tmp_path, layout, model_type, dtype):
    expected = save_as(tmp_path, layout, dtype, model_type)
    np.testing.assert_allclose(load(tmp_path).model.logits(IDS), expected, atol=1e-4)


def test_safetensors_are_preferred(tmp_path):
    expected = save_as(tmp_path, "sharded safetensors")
    (tmp_path / "pytorch_model.bin").write_bytes(b"never opened")
    np.testing.assert_allclose(load(tmp_path).model.logits(IDS), expected, atol=1e-4)


def test_a_pickle_that_holds_code_is_refused_and_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    save_as(tmp_path, "bin")
    torch.save({"lm_head.weight": Touches()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="never runs the code"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [[1, 2], {0: torch.ones(1)}, {"model": {}, "step": 3}], ids=str)
def test_a_pickle_of_something_else_than_named_tensors_is_refused(tmp_path, content):
    save_as(tmp_path, "bin")
    torch.save(content, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"pytorch_model\.bin"):
        load(tmp_path)


def test_a_bin_file_without_torch_names_the_extra(tmp_path, monkeypatch):
    save_as(tmp_path, "bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r"pytorch_model\.bin needs the torch extra"):
        load(tmp_path)


@pytest.mark.parametrize("kept", [0, 0.001, 0.9])
@pytest.mark.parametrize(
    ("layout", "name"), [("sharded safetensors", "model-1.safetensors"), ("bin", "pytorch_model.bin")]
)
def test_a_truncated_file_is_named(tmp_path, layout, name, kept):
    save_as(tmp_path, layout)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "name", "message"),
    [
        ("safetensors", "model.safetensors", "has no weights"),
        ("sharded safetensors", "model-1.safetensors", "lacks model-1.safetensors"),
    ],
)
def test_a_missing_file_is_named(tmp_path, layout, name, message):
    save_as(tmp_path, layout)
    (tmp_path / name).unlink()
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("weight_map", "message"), [(None, "no weight_map"), ({"lm_head.weight": "../model-0.safetensors"}, "lacks")]
)
def test_an_index_must_list_files_of_its_own_folder(tmp_path, weight_map, message):
    save_as(tmp_path, "sharded safetensors")
    save_as(tmp_path / "inner", "sharded safetensors")
    edit_json(tmp_path / "inner" / "model.safetensors.index.json", weight_map=weight_map)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "inner")


@pytest.mark.parametrize("layout", ["safetensors", "bin"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantised_tensors_are_refused(tmp_path, layout, dtype):
    save_as(tmp_path, layout, dtype)
    with pytest.raises(ModelError, match=r"embed_tokens\.weight"):
        load(tmp_path)


def test_edited_weights_are_noticed(tmp_path):
    save_causal(tmp_path)
    before = load(tmp_path).model.logits(IDS)
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": -tensors["lm_head.weight"]}))
    np.testing.assert_allclose(load(tmp_path).model.logits(IDS), -before, atol=1e-5)
