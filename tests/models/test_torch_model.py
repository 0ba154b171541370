"""A third party's own torch model."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from modelyard import Pipeline, build_pipeline
from modelyard.errors import ConfigError
from modelyard.models import TorchModel
from modelyard.registry import MODELS, PIPELINES
from tests.isolation import restored_registries  # noqa: F401


class Doubler(TorchModel):
    def __init__(self, model_dir, **options):
        super().__init__(model_dir, **options)
        self.dropout, self.linear = torch.nn.Dropout(0.9), torch.nn.Linear(2, 2, bias=False)
        self.load_state_dict({"linear.weight": 2 * torch.eye(2)})

    def forward(self, inputs):
        assert torch.is_tensor(inputs["x"])
        assert not torch.is_grad_enabled()
        return {"y": self.linear(self.dropout(inputs["x"])), "label": inputs["label"]}


class Doubling(Pipeline):
    def preprocess(self, inputs):
        return {"x": np.array([inputs], np.float32)[:, ::-1], "label": "text"}

    def stream(self, inputs):
        for _ in range(2):
            inputs = {**inputs, "x": (outputs := self.model(inputs))["y"]}
            yield outputs

    def postprocess(self, outputs):
        assert (type(outputs["y"]), outputs["label"]) == (np.ndarray, "text")
        return outputs["y"][0].tolist()


@pytest.fixture
def folder(tmp_path):
    MODELS.register_module("doubling", "doubler", Doubler)
    PIPELINES.register_module("doubling", "doubling", Doubling)
    (tmp_path / "configuration.json").write_text(json.dumps({"task": "doubling", "model": {"type": "doubler"}}))
    return tmp_path


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("options", [{}, {"backend": "torch", "precision": "fp16", "threads": 1}], ids=str)
def test_forward_gets_tensors_and_the_other_hooks_arrays(folder, batch_size, options):
    pipe = build_pipeline(model=folder, device="cpu", **options)
    assert pipe([(1, 2), (3, 4), (5, 6)], batch_size=batch_size) == [[4, 2], [8, 6], [12, 10]]
    assert pipe.model.linear.weight.dtype == (torch.float16 if options else torch.float32)


def test_a_stream_leaves_its_readers_gradients_on(folder):
    chunks = build_pipeline(model=folder).stream_generate((1, 2))
    assert [(chunk, torch.is_grad_enabled()) for chunk in chunks] == [([4, 2], True), ([8, 4], True)]


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "torch.md").read_text(encoding="utf-8")
    code = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[-1]
    assert "assert" in code
    exec(code, {"__name__": "manual"})


def test_it_is_ready_however_it_was_made(folder):
    assert not TorchModel.from_pretrained(folder).training
    assert build_pipeline(model=Doubler(folder))((1, 2)) == [4, 2]


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"backend": "onnx"}, {"providers": ["x"]}], ids=str)
def test_options_that_it_cannot_honour_are_refused(folder, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        build_pipeline(model=folder, **options)
