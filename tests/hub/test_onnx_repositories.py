from pathlib import Path

import pytest

from modelyard import build_pipeline
from modelyard.errors import HubError, ModelError
from tests.hub.servers import Hub
from tests.onnx_files.graphs import WEIGHTS, rows, write


@pytest.mark.parametrize(("graph", "named"), [("onnx/model.onnx", False), ("en/us/low/net.onnx", True)])
def test_only_the_graph_and_its_weights_are_downloaded(hub: Hub, tmp_path: Path, graph: str, named: bool) -> None:
    folder = write(tmp_path / "in" / graph, data="w.bin").parent
    files = {path.relative_to(tmp_path / "in").as_posix(): path.read_bytes() for path in folder.iterdir()}
    source = hub.publish("acme/net", files | {"onnx/model_q4.onnx": b"unneeded", "model.bin": b"unneeded"})
    if named:
        source = f"{source}/{graph}" if "://" in source else f"hf://{source}/{graph}"
    pipe = build_pipeline(model=source)
    assert set(hub.downloads) == set(files)

    pipe.save_pretrained(tmp_path / "out")
    hub.stop()
    for made in (pipe, build_pipeline(config=pipe.config), build_pipeline(model=tmp_path / "out")):
        assert made(rows(1))["y"].tolist() == (rows(1) @ WEIGHTS).tolist()


def test_a_wrong_file_name_is_refused(huggingface: Hub) -> None:
    huggingface.publish("acme/net", {"net.onnx": b"unneeded"})
    with pytest.raises(ModelError, match=r"Did you mean 'net\.onnx'"):
        build_pipeline(model="hf://acme/net/nett.onnx")
    for source in ("hf://acme/net/../other/net.onnx", "hf://acme/net/config.json"):
        with pytest.raises(HubError, match="not a model id"):
            build_pipeline(model=source)
