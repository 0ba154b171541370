"""An exported encoder, in a program that has only ONNX Runtime."""

import json

import numpy as np
import pytest

from tests.encoder_checkpoints import FEATURES, TEXT2TEXT, assert_close, load, random_rows, save_bert, save_t5
from tests.isolation import run_python

PROGRAM = """
    import json, sys
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    print(json.dumps([[p.name, p.type, p.shape] for p in session.get_inputs() + session.get_outputs()]))
    for path in sys.argv[2:]:
        np.save(path + ".npy", session.run(["hidden_states"], dict(np.load(path)))[0])
"""


def padded(rows, side, dtype):
    length = max(map(len, rows))
    widths = [(length - len(row), 0) if side == "left" else (0, length - len(row)) for row in rows]
    ids = np.array([np.pad(np.array(row, dtype), width) for row, width in zip(rows, widths, strict=True)])
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(dtype)}


@pytest.mark.parametrize("save", [save_t5, save_bert])
@pytest.mark.parametrize(
    ("flags", "dtype"),
    [([], "int64"), (["--int32-inputs", "--external-data"], "int32"), (["--no-external-data"], "int64")],
    ids=str,
)
def test_bare_onnx_runtime_runs_an_exported_encoder(cli, tmp_path, save, flags, dtype):
    import torch

    model = save(tmp_path / "source")
    outcome = cli("export", FEATURES, "out", "-m", "source", "-s", "device=cpu", *flags)
    assert (outcome.status, outcome.out) == (0, "")
    assert (tmp_path / "out" / "encoder.onnx.data").exists() == ("--external-data" in flags)

    batches = {
        "right.npz": padded([*random_rows(5, 140, 1), []], "right", dtype),
        "left.npz": padded(random_rows(2, 17), "left", dtype),
        "single.npz": padded(random_rows(1), "right", dtype),
    }
    for name, batch in batches.items():
        np.savez(name, **batch)
    assert json.loads(run_python(PROGRAM, "out/encoder.onnx", *batches)) == [
        ["input_ids", f"tensor({dtype})", ["batch", "length"]],
        ["attention_mask", f"tensor({dtype})", ["batch", "length"]],
        ["hidden_states", "tensor(float)", ["batch", "length", 32]],
    ]
    for name, batch in batches.items():
        with torch.no_grad():
            encoder = model.encoder if save is save_t5 else model
            expected = encoder(**{key: torch.tensor(value).long() for key, value in batch.items()})[0].numpy()
        assert_close(np.load(f"{name}.npy"), np.where(batch["attention_mask"][..., None], expected, 0))
    assert_close(load(None, "out")("fox")["text_embedding"], load(FEATURES, "source")("fox")["text_embedding"], 1e-6)


def test_a_generator_keeps_its_weights_apart_unless_told_and_has_no_int32_form(cli, tmp_path):
    save_t5(tmp_path / "source")
    arguments = ("export", TEXT2TEXT, "out", "-m", "source", "-s", "device=cpu")
    refused = cli(*arguments, "--int32-inputs")
    assert refused.status == 1
    assert "int32_inputs" in refused.err
    assert not (tmp_path / "out").exists()
    for flags, data_files in [([], 2), (["--no-external-data"], 0)]:
        assert cli(*arguments, *flags).status == 0
        assert len(list((tmp_path / "out").glob("*.data"))) == data_files


@pytest.mark.parametrize(("flags", "options"), [([], {}), (["--single-file"], {"single_file": True})])
def test_single_file_reaches_the_pipeline_only_when_given(cli, echo, monkeypatch, flags, options):
    calls = []
    monkeypatch.setattr("modelyard.Pipeline.export", lambda _, path, **given: calls.append((str(path), given)))
    assert cli("export", echo, "out.onnx", *flags).status == 0
    assert calls == [("out.onnx", options)]
