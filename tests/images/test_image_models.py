import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import modelyard
from modelyard.errors import ConfigError, InputError, ModelError, ModelyardWarning
from modelyard.verification import VerificationError
from tests.encoder_checkpoints import load
from tests.images.pictures import CLASSIFY, EMBED, KINDS, encoded, picture, save_image_model
from tests.isolation import run_python

GRAPHS = [(kind, "portable") for kind in KINDS if kind.startswith(("vit", "dinov2", "resnet"))]
GRAPHS += [(kind, "native") for kind in KINDS if kind.startswith(("vit", "dinov2"))]
IMAGES = [picture(70, 50), picture(41, 90, seed=1), picture(70, 50, seed=2)]


def reference(folder, auto_class):
    model = getattr(transformers, auto_class).from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    with torch.no_grad():
        return [model(**processor(image, return_tensors="pt")) for image in IMAGES]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5 * max(1, float(abs(expected).max())))


def assert_classifies(pipe, folder):
    for result, outputs in zip(pipe(IMAGES), reference(folder, "AutoModelForImageClassification"), strict=True):
        scores, labels = outputs.logits[0].softmax(0).topk(5)
        assert result["labels"] == [f"LABEL_{label}" for label in labels]
        assert_close(result["scores"], scores)


def assert_embeds(pipe, folder):
    for image, outputs in zip(IMAGES, reference(folder, "AutoModel"), strict=True):
        assert_close(pipe(image)["img_embedding"], outputs.pooler_output.flatten())
        assert_close(pipe(image, pool=False)["img_embedding"], outputs.last_hidden_state[0])


def edited(source, folder, name, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


@pytest.mark.parametrize(("kind", "kernels"), GRAPHS, indirect=["kernels"])
def test_the_head_chooses_the_task_and_results_equal_transformers(checkpoint, kind, kernels):
    assert_classifies(load(None, checkpoint(kind), kernels=kernels), checkpoint(kind))
    assert_embeds(load(None, checkpoint(kind, False), kernels=kernels), checkpoint(kind, False))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_every_precision_verifies_and_batched_equals_single(checkpoint, kind, precision, kernels):
    for head, key in [(True, "scores"), (False, "img_embedding")]:
        pipe = load(None, checkpoint(kind, head), precision=precision, kernels=kernels)
        assert len(modelyard.verify(pipe).checks) == 3
        tolerance = 0 if kernels == "native" else 1e-5 if precision == "fp32" else 0.02
        for image, result in zip(IMAGES, pipe(IMAGES), strict=True):
            np.testing.assert_allclose(result[key], pipe(image)[key], rtol=0, atol=tolerance)


def test_resnet_says_what_it_cannot_do(checkpoint):
    pipe = load(CLASSIFY, checkpoint("resnet"), precision="fp16")
    assert (pipe.model.kernels, modelyard.verify(pipe).passed) == ("portable", True)
    with pytest.raises(ConfigError, match="no convolutions in int8"):
        load(CLASSIFY, checkpoint("resnet"), precision="int8")
    with pytest.raises(modelyard.errors.ModelyardError, match="kernels='native'"):
        load(CLASSIFY, checkpoint("resnet"), kernels="native")


def test_resnet_asks_for_the_optimiser_unless_the_user_does_not(checkpoint):
    for options, level in [
        ({}, "ORT_ENABLE_ALL"),
        ({"graph_optimization_level": "ORT_DISABLE_ALL"}, "ORT_DISABLE_ALL"),
    ]:
        session = load(CLASSIFY, checkpoint("resnet"), session_options=options).model.sessions["classifier"]
        assert session._session.get_session_options().graph_optimization_level.name == level


@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet"])
@pytest.mark.filterwarnings("ignore:.*leaves its head out")
def test_exports_and_saved_folders_reopen(checkpoint, kind, tmp_path):
    for head, assert_right, other in [(True, assert_classifies, EMBED), (False, assert_embeds, CLASSIFY)]:
        source, export, saved = checkpoint(kind, head), tmp_path / f"export{head}", tmp_path / f"saved{head}"
        pipe = load(None, source)
        pipe.export(export, external_data=head)
        pipe.save_pretrained(saved)
        assert not list(export.glob("*.safetensors"))
        assert_right(load(None, export), source)
        assert_right(load(None, saved), source)
        assert modelyard.verify(load(None, export), reference=source).passed
        with pytest.raises(ModelError, match="was exported for"):
            load(other, export)


@pytest.mark.parametrize("kind", ["convnext", "deit"])
def test_other_architectures_run_on_torch(checkpoint, kind):
    for head, assert_right in [(True, assert_classifies), (False, assert_embeds)]:
        with pytest.warns(ModelyardWarning, match="runs on torch"):
            pipe = load(None, checkpoint(kind, head))
        assert_right(pipe, checkpoint(kind, head))
        assert modelyard.verify(pipe).passed


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_a_classifier_embeds_with_a_warning_and_without_a_random_pooler(checkpoint, backend):
    with pytest.warns(ModelyardWarning, match="image-classification.*leaves its head out"):
        pipe = load(EMBED, checkpoint("vit"), backend=backend)
    assert_close(pipe(IMAGES[0])["img_embedding"], reference(checkpoint("vit"), "AutoModel")[0][0][0, 0])
    assert modelyard.verify(pipe).passed


def test_a_head_that_the_config_does_not_name_is_noticed(checkpoint, tmp_path):
    folder = edited(checkpoint("dinov2"), tmp_path, "config.json", architectures=None)
    with pytest.raises(ModelError, match=r"classifier\.bias"):
        load(None, folder)
    with pytest.warns(ModelyardWarning, match=r"classifier\.bias"):
        load(EMBED, folder, backend="torch")


def test_checkpoints_that_do_not_fit_are_refused(checkpoint, tmp_path, tiny_llama):
    with pytest.raises(ModelError, match=f"no classification head. Use {EMBED}"):
        load(CLASSIFY, checkpoint("vit", False))
    with pytest.raises(ModelError, match="as an image encoder"):
        load(EMBED, tiny_llama, backend="torch")
    for kind, name, changes, message in [
        ("vit", "config.json", {"num_channels": 1}, "num_channels"),
        ("vit", "config.json", {"image_size": 64}, "image_size"),
        ("resnet", "config.json", {"depths": [1, 1, 1]}, "no place for"),
        ("resnet", "config.json", {"model_type": None, "architectures": None, "pretrained_cfg": {}}, "timm"),
        ("dinov2", "preprocessor_config.json", {"do_center_crop": False}, "one known size"),
    ]:
        with pytest.raises(ModelError, match=message):
            load(CLASSIFY, edited(checkpoint(kind), tmp_path, name, **changes), backend="onnx")
    with pytest.raises(InputError, match=r"\[3, 32, 32\], and these are \[3, 40, 40\]"):
        load(CLASSIFY, edited(checkpoint("vit"), tmp_path, "preprocessor_config.json", size=40))(IMAGES[0])


def test_dinov2_is_rebuilt_when_its_input_size_changes(checkpoint, tmp_path):
    settings = tmp_path / "preprocessor_config.json"
    shutil.copytree(checkpoint("dinov2", False), tmp_path, dirs_exist_ok=True)
    for side in (32, 56):
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"crop_size": side}))
        assert_embeds(load(EMBED, tmp_path), tmp_path)


def test_options_and_problem_types(tmp_path):
    pipe = load(CLASSIFY, save_image_model(tmp_path, "vit", problem_type="multi_label_classification"))
    logits = reference(tmp_path, "AutoModelForImageClassification")[0].logits[0].sort(descending=True).values
    assert_close(pipe(IMAGES[0], top_k=None)["scores"], logits.sigmoid())
    assert_close(pipe(IMAGES[0], top_k=99, function_to_apply="softmax")["scores"], logits.softmax(0))
    assert_close(pipe(IMAGES[0], top_k=2, function_to_apply="none")["scores"], logits[:2])
    with pytest.raises(ConfigError, match="top_k"):
        pipe(IMAGES[0], top_k=0)


def test_a_bad_image_fails_alone(checkpoint):
    pipe = load(CLASSIFY, checkpoint("resnet"), preprocessor={"type": CLASSIFY, "max_pixels": 3_500})
    good, bad, large = pipe([IMAGES[0], b"text", IMAGES[1]], on_error="return")
    assert (good, type(bad), type(large), large.index) == (pipe(IMAGES[0]), InputError, InputError, 2)


def test_verify_takes_images_and_notices_other_weights(checkpoint, tmp_path):
    pipe = load(CLASSIFY, checkpoint("vit"))
    (path := tmp_path / "picture.png").write_bytes(encoded(picture()))
    with path.open("rb") as file:
        assert modelyard.verify(pipe, images=[path, file, IMAGES[1]]).passed
    with pytest.raises(ConfigError, match="images is a list"):
        modelyard.verify(pipe, images=path)

    other = edited(checkpoint("vit"), tmp_path, "config.json")
    weights = load_file(other / "model.safetensors")
    weights["classifier.bias"][0] += 0.01
    save_file(weights, other / "model.safetensors")
    with pytest.raises(VerificationError) as raised:
        modelyard.verify(pipe, reference=other)
    assert [check.passed for check in raised.value.report.checks] == [True, False, False]


def test_graphs_need_no_torch_and_pillow_is_imported_late(checkpoint, tmp_path):
    (tmp_path / "picture.png").write_bytes(encoded(picture()))
    program = f"""
import sys, modelyard
from modelyard.registry import PIPELINES
PIPELINES.load()
assert "PIL" not in sys.modules
assert len(modelyard.build_pipeline(model={str(checkpoint("vit"))!r})("picture.png")["labels"]) == 5
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    run_python(program, cwd=tmp_path)
