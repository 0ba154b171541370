"""A stand-in takes ONNX Runtime's place here, so that the real one never loads with telemetry on."""

import os

import pytest

from tests.isolation import run_python

STAND_IN = """
import os
print(os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events():
    print("switched off")
"""
LOAD = """
from modelyard import ModelyardError
from modelyard.runtime import library
try:
    library.onnxruntime()
except ModelyardError as error:
    print(error)
"""


def load(folder, source, **variables):
    (folder / "onnxruntime.py").write_text(source)
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    return run_python(LOAD, env={**environment, "PYTHONPATH": str(folder), **variables})


@pytest.mark.parametrize(("variables", "seen"), [({}, "1\nswitched off"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_the_import_unless_the_user_has_chosen(tmp_path, variables, seen):
    assert load(tmp_path, STAND_IN, **variables) == seen


@pytest.mark.parametrize("source", ["", "raise ImportError('undefined symbol')"], ids=["emptied", "mismatched"])
def test_a_damaged_install_prints_the_repair_commands(tmp_path, source):
    assert "pip uninstall -y onnxruntime onnxruntime-gpu\n  pip install" in load(tmp_path, source)


def test_both_wheels_are_noticed(tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        info = tmp_path / f"{name}-1.32.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.32.0\n")
    assert "Both onnxruntime and onnxruntime-gpu" in load(tmp_path, "")
