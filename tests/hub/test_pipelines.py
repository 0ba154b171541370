from pathlib import Path

from modelyard import build_pipeline
from modelyard.runtime import graph_cache
from tests.hub.servers import Hub

UNNEEDED = ("pytorch_model.bin", "tf_model.h5", "model.onnx", "onnx/model.onnx", "original/model.safetensors", "run.py")


def test_a_pipeline_downloads_only_what_it_needs_and_then_loads_offline(hub: Hub, tiny_llama: Path) -> None:
    checkpoint = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
    source = hub.publish("acme/tiny", checkpoint | dict.fromkeys(UNNEEDED, b"unneeded"))
    with build_pipeline("text-generation", tiny_llama, max_new_tokens=4) as pipe:
        expected = pipe("hello")

    with build_pipeline("text-generation", source, max_new_tokens=4) as pipe:
        assert pipe("hello") == expected
        config = pipe.config
    assert config["model"]["source"] in {entry.source for entry in graph_cache.entries()}
    assert "model.safetensors" in hub.downloads
    assert set(hub.downloads) <= set(checkpoint)

    hub.stop()
    with build_pipeline(config=config) as pinned, build_pipeline("text-generation", source, max_new_tokens=4) as named:
        assert pinned("hello") == named("hello") == expected
