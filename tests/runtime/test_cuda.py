"""What CUDA's kernels and allocators ask of graphs and caches, on a stand-in GPU."""

import contextlib
import gc
import tarfile
from pathlib import Path

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.config import LoadOptions
from modelyard.errors import DeviceError, InputError, ModelyardWarning
from modelyard.gpu_check import verdicts
from modelyard.hub.onnx_files import read_outline
from modelyard.runtime import buffers, cuda, devices
from modelyard.runtime.buffers import Buffer, CacheShape
from modelyard.runtime.devices import CUDA_PROVIDER, Device
from modelyard.runtime.library import onnxruntime
from modelyard.runtime.session import Session
from tests.checkpoints import CORPUS
from tests.encoder_checkpoints import FEATURES, TEXT2TEXT, random_rows, save_bert, save_t5
from tests.encoder_checkpoints import load as load_task
from tests.generation.helpers import load
from tests.gpus import pretend_gpu
from tests.onnx_files.graphs import write


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setenv(verdicts.VARIABLE, "off")
    return pretend_gpu(monkeypatch)


def test_no_graph_relies_on_the_order_of_ties_and_an_export_that_does_says_so(gpu, tmp_path):
    save_t5(tmp_path / "t5")
    folder = load_task(TEXT2TEXT, tmp_path / "t5", device="cuda").model._graph_folder
    assert not {name for _, name in read_outline(folder / "decoder.onnx").operators} & {"TopK", "ArgMax", "ArgMin"}

    with tarfile.open(Path(__file__).parents[1] / "released" / "exports.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    export = next((tmp_path / "released").glob("t5-*/"))
    config = export / "configuration.json"
    config.write_text(config.read_text().replace('"cpu"', '"cuda"'))
    with pytest.warns(ModelyardWarning, match="older export.*Export the source model again"):
        assert build_pipeline(model=export).device == "cuda:0"


def test_no_operator_sees_more_of_the_cache_than_it_can_index(gpu, tiny_llama, monkeypatch):
    options = {"device": "cuda", "max_new_tokens": 70, "eos_token_id": [], "batch_size": 8}
    expected = load(tiny_llama, **options)(CORPUS * 2)
    monkeypatch.setattr(cuda, "MOST_ELEMENTS", most := 25_000)  # 781 positions of one tensor, of which there are four
    assert max(gpu.sizes) > 4 * most
    gpu.sizes.clear()
    assert load(tiny_llama, **options)(CORPUS * 2) == expected
    assert most * 0.6 < max(gpu.sizes) <= most


def test_an_encoders_scores_stay_within_what_a_kernel_can_index(gpu, tmp_path, monkeypatch):
    save_bert(tmp_path)
    model, shapes = load_task(FEATURES, tmp_path, device="cuda").model, []
    run = model.sessions["encoder"].run
    monkeypatch.setattr(
        model.sessions["encoder"],
        "run",
        lambda feeds, names: shapes.append(feeds["input_ids"].shape) or run(feeds, names),
    )
    monkeypatch.setattr(cuda, "MOST_ELEMENTS", 4 * 100**2)
    model.run_batch([{"input_ids": row} for row in random_rows(*[50] * 6)])
    assert shapes == [(4, 50), (2, 50)]
    with pytest.raises(InputError, match=r"101 tokens.*can attend over 100\b"):
        model.run_batch([{"input_ids": row} for row in random_rows(101)])


def test_memory_goes_back_to_the_driver(gpu, tiny_llama):
    gc.collect()
    gc.disable()
    try:
        with load(tiny_llama, device="cuda") as pipe:
            pipe(CORPUS, max_new_tokens=150, eos_token_id=[])
            assert len(gpu.driver.blocks) == 1  # the caches that it outgrew have gone
        assert not gpu.driver.blocks
        assert not buffers._pad_sessions.get((np.dtype(np.float16), Device("cuda")))
    finally:
        gc.enable()


def test_a_full_gpu_says_what_to_lower(gpu):
    with pytest.raises(DeviceError, match=r"Lower attention_cache_mb.*out of memory"):
        Buffer(CacheShape(8, 64, 8, 2**20, 128), np.dtype(np.float16), Device("cuda"))
    assert not gpu.driver.pushed


@pytest.mark.skipif(CUDA_PROVIDER not in onnxruntime().get_available_providers(), reason="needs onnxruntime-gpu")
def test_a_session_prints_no_warning_for_its_device_id(tmp_path, capfd):
    """The real provider warns before it looks for a GPU."""
    path = write(tmp_path / "linear.onnx")
    devices.prepare_cuda.cache_clear()
    onnxruntime().set_default_logger_severity(2)
    onnxruntime().InferenceSession(path, providers=[(CUDA_PROVIDER, {"device_id": 0})])
    assert "device_id=0" in capfd.readouterr().err
    with contextlib.suppress(DeviceError):
        Session(path, Device("cuda"), LoadOptions())
    assert "[W:" not in capfd.readouterr().err
