"""Folders that release 54dbdfd exported still open, give its answers, and can be copied whole."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from modelyard import build_pipeline
from tests.released.write_exports import EXPORTS, answer


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("exports.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    assert (folder / "llama-int8" / "prompt.onnx").exists()
    assert b"shortlist_rows" in (folder / "llama-fp32" / "decoder.onnx").read_bytes()
    return folder


@pytest.mark.parametrize("name", EXPORTS)
def test_a_released_export_opens(released, name, tmp_path):
    expected = np.array(json.loads((released / f"{name}.json").read_text()))
    share = 1e-5 if name.endswith("fp32") else 0.1  # rounding to 8 bits differs between processors
    with build_pipeline(model=released / name) as pipe:
        assert np.linalg.norm(answer(pipe) - expected) < share * np.linalg.norm(expected)
        pipe.export(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (released / name).iterdir()}
