import sys

import pytest

from tests.encoder_checkpoints import FEATURES, SENTENCES, TEXT2TEXT, load, save_t5
from tests.verification.damage import damage


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    save_t5(folder := tmp_path_factory.mktemp("t5"))
    return folder


@pytest.mark.parametrize("task", ["text-generation", TEXT2TEXT, FEATURES, SENTENCES])
def test_prints_its_figures(cli, t5, tiny_llama, task):
    model = tiny_llama if task == "text-generation" else t5
    status, out, _ = cli("verify", task, "-m", model, "-s", "precision=int8", "-s", "device=cpu")
    assert status == 0
    assert out.startswith(f"{model} in int8 on cpu")
    assert "largest difference" in out
    assert ("KL" in out) == ("top-1 agreement" in out) == task.endswith("generation")


def test_a_damaged_export_prints_its_figures_and_fails(cli, t5, tmp_path):
    load(TEXT2TEXT, t5).export("out")
    assert "Name that folder" in cli("verify", "out").err
    assert cli("verify", "out", "--reference", t5).status == 0
    damage(tmp_path / "out" / "decoder.onnx", 2)
    status, out, err = cli("verify", "out", "--reference", t5)
    assert status == 1
    assert "FAILED real text" in out
    assert "differs from the reference" in err


def test_a_missing_extra_is_one_line(cli, t5, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, out, err = cli("verify", FEATURES, "-m", t5)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert "torch extra" in err
