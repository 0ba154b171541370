import json
import os
import shutil
import signal
import sys

import pytest
from safetensors.numpy import load_file, save

from modelyard import build_pipeline
from modelyard.errors import StorageError
from modelyard.runtime import graph_cache
from tests.isolation import output_of, run_python, started_python

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, limits or links")

# Says when a build has written its files, and holds it there until stdin gives a line or ends.
HELD_LOAD = """
import sys
from modelyard import build_pipeline
from modelyard.models import GraphModel
from modelyard.runtime import graph_cache

build, locked = GraphModel._build, graph_cache._locked
GraphModel._build = lambda *a: (build(*a), print("built", flush=True), sys.stdin.readline())
graph_cache._locked = lambda slot: (print("locking", flush=True), locked(slot))[1]
print(build_pipeline(model=sys.argv[1])("fox", max_new_tokens=8)["token_ids"])
"""


def tokens(folder, **keywords):
    with build_pipeline(model=folder, **keywords) as pipe:
        return pipe("fox", max_new_tokens=8)["token_ids"]


def folders(cache):
    return [path for path in (cache / "graphs").iterdir() if path.is_dir()]


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return tokens(tiny_llama)


@pytest.fixture(autouse=True)
def cache(expected, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_graph_is_built_once_for_each_precision(tiny_llama):
    for precision in ("int4", "int8"):
        tokens(tiny_llama, precision=precision)
    entries = graph_cache.entries()
    tokens(tiny_llama, precision="int8", threads=1)
    assert graph_cache.entries() == entries
    assert sorted(entry.precision for entry in entries) == ["int4", "int8"]


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": os.remove,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["decoder.onnx", "decoder.onnx.data", "manifest.json"])
def test_a_damaged_entry_is_rebuilt(tiny_llama, expected, cache, name, damage):
    tokens(tiny_llama)
    [entry] = folders(cache)
    whole = (entry / name).read_bytes()
    DAMAGE[damage](entry / name)
    assert tokens(tiny_llama) == expected
    assert (entry / name).read_bytes() == whole


def test_edited_weights_are_noticed_even_with_their_size_and_time_kept(tiny_llama, expected, cache, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    path = folder / "model.safetensors"
    running = build_pipeline(model=folder)
    before, weights = path.stat(), load_file(path)
    weights["lm_head.weight"] = -weights["lm_head.weight"]
    path.write_bytes(save(weights, {"format": "pt"}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert path.stat().st_size == before.st_size
    assert tokens(folder) != expected
    assert len(folders(cache)) == 1
    assert running("fox", max_new_tokens=8)["token_ids"] == expected


def test_edited_settings_are_noticed(tiny_llama, expected, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "config.json"
    tokens(path.parent)
    path.write_text(json.dumps({**json.loads(path.read_text()), "rms_norm_eps": 1.0}))
    assert tokens(path.parent) != expected


@posix
def test_a_kill_during_a_build_leaves_nothing_in_the_way(tiny_llama, expected, cache):
    with started_python(HELD_LOAD, tiny_llama) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["locking\n", "built\n"]
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert (len(folders(cache)), graph_cache.entries()) == (1, [])
    assert tokens(tiny_llama) == expected
    assert folders(cache) == [entry.path for entry in graph_cache.entries()]


def test_two_first_loads_at_once_build_once(tiny_llama, expected, cache):
    with started_python(HELD_LOAD, tiny_llama) as first:
        assert [first.stdout.readline() for _ in range(2)] == ["locking\n", "built\n"]
        with started_python(HELD_LOAD, tiny_llama) as second:
            assert second.stdout.readline() == "locking\n"
            assert output_of(first) == output_of(second) == str(expected)
    assert len(folders(cache)) == 1


@posix
def test_a_full_disk_is_a_plain_error_and_leaves_nothing(tiny_llama, expected, cache):
    code = """
        import resource, sys
        from modelyard import build_pipeline
        from modelyard.errors import StorageError
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            build_pipeline(model=sys.argv[1])
        except StorageError as error:
            print(error)
    """
    assert "set MODELYARD_CACHE" in run_python(code, tiny_llama, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})
    assert folders(cache) == []
    assert tokens(tiny_llama) == expected


def test_a_cache_that_cannot_be_made_names_the_variable(tiny_llama, cache):
    cache.write_text("a file")
    with pytest.raises(StorageError, match="set MODELYARD_CACHE"):
        tokens(tiny_llama)


@posix
@pytest.mark.parametrize("method", ["save_pretrained", "export"])
def test_files_may_be_links_to_blobs_as_in_a_hubs_cache(tiny_llama, expected, tmp_path, method):
    snapshot, blobs = tmp_path / "snapshot", tmp_path / "blobs"
    getattr(build_pipeline(model=tiny_llama), method)(snapshot)
    blobs.mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")
    assert tokens(snapshot) == expected


@posix
def test_the_cache_may_be_behind_a_link(tiny_llama, expected, cache, tmp_path):
    (tmp_path / "disk").mkdir()
    cache.symlink_to(tmp_path / "disk")
    assert tokens(tiny_llama) == expected


def test_the_working_directory_may_change_after_loading(tiny_llama, expected, tmp_path, monkeypatch):
    shutil.copytree(tiny_llama, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELYARD_CACHE", "cache")
    pipe = build_pipeline(model="model", max_new_tokens=8)
    monkeypatch.chdir(tmp_path / "cache")
    pipe.export("out")
    for made in (pipe, build_pipeline(config=pipe.config), build_pipeline(model="out")):
        assert made("fox")["token_ids"] == expected
