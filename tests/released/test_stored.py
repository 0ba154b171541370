"""What users stored with a release opens whole, and gives the results that the release gave."""

import functools
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import modelyard
from modelyard import ModelyardWarning, build_pipeline, tuning
from tests.isolation import restored_registries  # noqa: F401
from tests.released.stored import ROOT, Unpickler, plain, replace_in_json_files

ARCHIVES = {path.parent.name: path for path in sorted(Path(__file__).parent.glob("recordings/*/stored.tar.xz"))}


def cases(*kinds):
    return [(release, name) for release in ARCHIVES for name in case_names(release) if name.startswith(kinds)]


@functools.cache
def case_names(release):
    with tarfile.open(ARCHIVES[release]) as archive:
        return list(json.load(archive.extractfile("cases.json")))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    @functools.cache
    def unpack(release):
        with tarfile.open(ARCHIVES[release]) as archive:
            archive.extractall(root := tmp_path_factory.mktemp(release), filter="data")
        replace_in_json_files(root, ROOT, root)
        return root

    return unpack


@pytest.fixture
def root(unpacked, release, monkeypatch):
    monkeypatch.syspath_prepend(unpacked(release))
    yield unpacked(release)
    sys.modules.pop("released_subclasses", None)  # so that it registers its classes again


def read(path):
    return json.loads(path.read_text())


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_holds(found, released, where="result"):
    """Mappings may have gained keys, and numbers may differ as they do between processors."""
    if isinstance(released, dict):
        assert found.keys() >= released.keys(), where
        for key, value in released.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        assert len(found) == len(released), where
        for place, value in enumerate(released):
            assert_holds(found[place], value, f"{where}[{place}]")
    else:
        assert found == (pytest.approx(released, abs=1e-3) if isinstance(released, float) else released), where


def assert_as_released(pipe, case):
    assert_holds(plain(pipe(case["input"])), case["result"])
    assert_holds(plain(pipe.config), case["config"], "config")


def run_again(root, name, *more):
    command = [sys.executable, "-m", "modelyard", *read(root / f"{name}.json")["arguments"], *more]
    environment = {**os.environ, "PYTHONPATH": str(Path(modelyard.__file__).parents[1])}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def test_the_first_release_has_a_case_of_each_kind_for_each_task():
    tasks = {"text-generation", "text2text-generation", "feature-extraction", "sentence-embedding"}
    tasks |= {"auto-speech-recognition"}
    expected = {f"{kind}/{task}" for kind in ("saved", "exported", "pickles") for task in tasks}
    assert {*expected, "saved/onnx-base", "pickles/onnx-base", "single-file"} <= set(case_names("54dbdfd"))


@pytest.mark.parametrize(("release", "name"), cases("saved/", "exported/", "single-file", "configs/"))
def test_a_folder_a_file_or_a_config_opens(root, name):
    case = read(root / "cases.json")[name]
    with build_pipeline(device="cpu", **case["keywords"]) as pipe:
        assert_as_released(pipe, case)


@pytest.mark.parametrize(("release", "name"), cases("saved/", "exported/"))
def test_a_folder_is_written_again_with_all_its_files(root, name, tmp_path):
    with build_pipeline(model=root / name, device="cpu") as pipe:
        (pipe.save_pretrained if name.startswith("saved/") else pipe.export)(tmp_path)
    written, released = ({path.relative_to(top) for path in top.rglob("*")} for top in (tmp_path, root / name))
    assert written >= released


@pytest.mark.parametrize(("release", "name"), cases("pickles/"))
def test_a_pickle_opens(root, name):
    with (root / name).open("rb") as file, Unpickler(file, root).load() as pipe:
        assert_as_released(pipe, read(root / "cases.json")[name])


@pytest.mark.parametrize("release", ARCHIVES)
def test_a_half_done_batch_run_resumes(root):
    done, _, torn = (root / "half.jsonl").read_text().rpartition("\n")
    assert (len(lines(done)), bool(torn)) == (2, True)
    assert "2 of 4" in run_again(root, "batch").stderr
    output = (root / "half.jsonl").read_text()
    assert output.startswith(done)
    assert_holds(lines(output), lines((root / "whole.jsonl").read_text()))


@pytest.mark.parametrize("release", ARCHIVES)
def test_the_failed_rows_of_a_batch_run_are_retried(root):
    whole, torn = lines((root / "whole.jsonl").read_text()), (root / "half.jsonl").read_bytes()
    failed = {**{key: whole[1][key] for key in ("index", "line", "input")}, "error": "Rank 1 was killed by SIGKILL."}
    (root / "half.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in (whole[0], failed, whole[2])))
    run_again(root, "batch", "--retry-failed")
    assert_holds(lines((root / "half.jsonl").read_text()), whole)
    (root / "half.jsonl").write_bytes(torn)


@pytest.mark.parametrize("release", ARCHIVES)
def test_the_released_example_plugin_opens_a_folder_that_it_saved(root):
    [released] = lines(read(root / "plugin.json")["output"])
    assert len(released["keywords"]) == 2
    assert_holds(lines(run_again(root, "plugin").stdout), [released])


@pytest.mark.parametrize("release", ARCHIVES)
def test_tuning_results_are_read(root):
    folder = root / "tuning"
    assert tuning.read(folder / "merged.json") == tuning.read(folder / "tuned.onnx") == read(folder / "given.json")
    case, tuned = read(root / "cases.json")["saved/onnx-base"], folder / "tuned.onnx"
    with pytest.warns(ModelyardWarning, match="CUDAExecutionProvider"):
        found = build_pipeline(model=tuned, device="cpu", tuning_results=str(folder / "merged.json"))(case["input"])
    assert_holds(plain(found), case["result"])


@pytest.mark.parametrize("found", [{"a": [1.0]}, {"a": [1.0, "b", 2]}, {"a": [1.01, "b"]}, {"a": [1.0, "c"]}, {}])
def test_a_result_that_differs_is_found(found):
    assert_holds({"a": [1.0001, "b"], "new": 1}, {"a": [1.0, "b"]})
    with pytest.raises(AssertionError):
        assert_holds(found, {"a": [1.0, "b"]})
