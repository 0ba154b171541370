import json
import subprocess
import sys
import warnings

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.tools import offline_tuning

from modelyard import ModelyardError, ModelyardWarning, build_pipeline, tuning
from modelyard.config import LoadOptions
from modelyard.errors import ConfigError, ModelError, StorageError
from modelyard.runtime import session
from modelyard.runtime.devices import Device
from modelyard.runtime.library import onnxruntime
from tests.onnx_files.graphs import WEIGHTS, as_hub_snapshot, rows, write


def entry(device="A100", ep="CUDAExecutionProvider", **kernels):
    return {"ep": ep, "validators": {"ORT_VERSION": "1.32.0", "DEVICE_MODEL": device}, "results": {"Gemm": kernels}}


def dump(path, *entries):
    path.write_text(json.dumps(entries))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def still_runs(path):
    return build_pipeline(model=path)(rows(1))["y"].tolist() == (rows(1) @ WEIGHTS).tolist()


def command(*arguments):
    line = [sys.executable, "-m", "modelyard", "tuning", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


@pytest.fixture
def results(tmp_path):
    return dump(tmp_path / "a.json", entry(small=1))


@pytest.mark.parametrize("real", [False, True])
def test_files_pass_both_ways_with_the_runtimes_tool(tmp_path, results, request, real):
    if real:
        results = request.getfixturevalue("test_data") / "configs" / "ort-tuning-results-rocm.json"
    expected, plain = json.loads(results.read_text()), write(tmp_path / "in.onnx", metadata={"author": "me"})
    tuning.embed(tmp_path / "ours.onnx", plain, results)
    ours = onnx.load(tmp_path / "ours.onnx")
    assert (offline_tuning.extract(ours), ours.metadata_props[0].value) == (expected, "me")
    assert still_runs(tmp_path / "ours.onnx")
    onnx.save(offline_tuning.embed(onnx.load(plain), expected), tmp_path / "theirs.onnx")
    tuning.extract(tmp_path / "theirs.onnx", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == expected


KERNELS = st.dictionaries(st.sampled_from("abc"), st.integers(0, 2), max_size=3)
ENTRIES = st.builds(lambda device, ep, kernels: entry(device, ep, **kernels), *[st.sampled_from("XY")] * 2, KERNELS)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(ENTRIES, max_size=3), min_size=1, max_size=3))
def test_merging_agrees_with_the_runtimes_tool(tmp_path_factory, files):
    folder, merger = tmp_path_factory.mktemp("merge"), offline_tuning.Merger()
    for entries in files:
        merger.merge(entries)
    with warnings.catch_warnings(action="ignore"):
        merged = tuning.merge(folder / "out.json", *(dump(folder / f"{n}.json", *e) for n, e in enumerate(files)))
    assert merged == json.loads((folder / "out.json").read_text()) == merger.get_merged()


def test_a_conflict_names_both_files_and_agreement_is_none(tmp_path, results):
    reordered = entry(small=1, large=3)
    reordered["validators"] = dict(reversed(reordered["validators"].items()))
    agreeing = dump(tmp_path / "b.json", reordered, entry("H100", small=2))
    assert tuning.merge(tmp_path / "out.json", results, agreeing) == [entry(small=1, large=3), entry("H100", small=2)]
    with pytest.warns(ModelyardWarning, match=r"Gemm small: kept 1 from .*a\.json, not 9 from .*c\.json"):
        assert tuning.merge(results, results, dump(tmp_path / "c.json", entry(small=9))) == [entry(small=1)]


@pytest.mark.parametrize("stored", [json.dumps([entry(old=5)]), "malformed"])
def test_embedded_results_are_replaced_only_by_force(tmp_path, results, stored):
    model = write(tmp_path / "m.onnx", metadata={"tuning_results": stored})
    model.chmod(0o640)
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=r"m\.onnx has tuning results already"):
        tuning.embed(model, model, results)
    assert contents(tmp_path) == before
    tuning.embed(model, model, results, force=True)
    assert (tuning.read(model), len(onnx.load(model).metadata_props)) == ([entry(small=1)], 1)
    assert model.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("output", ["in/m.onnx", "in/tuned.onnx", "elsewhere/tuned.onnx"])
def test_external_weights_stay_external(tmp_path, results, output):
    model, output = write(tmp_path / "in" / "m.onnx", data="data/w.bin"), tmp_path / output
    for _ in range(2):
        tuning.embed(output, model, results, force=True)
    assert WEIGHTS.tobytes() not in output.read_bytes()
    assert still_runs(output)


def test_a_model_in_a_hubs_cache_is_copied_out_and_never_broken(tmp_path, results):
    model = as_hub_snapshot(tmp_path / "hub") / "model.onnx"
    tuning.embed(tmp_path / "out" / "m.onnx", model, results)
    with pytest.raises(StorageError, match="a link or another file"):
        tuning.embed(model, model, results)
    assert still_runs(tmp_path / "out" / "m.onnx")
    assert still_runs(model)


def test_no_refusal_touches_a_file(tmp_path, results):
    model, output = write(tmp_path / "in" / "m.onnx", data="w.bin"), write(tmp_path / "out.onnx")
    (tmp_path / "w.bin").write_text("another model's")
    (tmp_path / "folder.json").mkdir()
    escaping = write(tmp_path / "in" / "escaping.onnx", data="../w.bin")
    before = contents(tmp_path)
    for refused, message in [
        (lambda: tuning.embed(output, model, results), r"w\.bin, and a link or another file"),
        (lambda: tuning.embed(output, escaping, results), "outside its folder"),
        (lambda: tuning.embed(results, model, results), "must end in .onnx"),
        (lambda: tuning.embed(output, results, results), "not an ONNX model"),
        (lambda: tuning.embed(output, output), "at least one"),
        (lambda: tuning.extract(results, model), "must end in .json"),
        (lambda: tuning.extract(model, results), "has no tuning results"),
        (lambda: tuning.merge(results, results, tmp_path / "absent.json"), r"absent\.json: No such file"),
        (lambda: tuning.merge(tmp_path / "folder.json", results), "not a regular file"),
    ]:
        with pytest.raises(ModelyardError, match=message):
            refused()
        assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_old_file(tmp_path, results, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    model = write(tmp_path / "m.onnx")
    before = contents(tmp_path)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(StorageError, match="No space"):
        tuning.embed(model, model, results)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('[{"ep": "a", "ep": "b"}]', "'ep' appears twice"),
        (json.dumps([entry("\ud800")]), "not valid JSON"),
        (json.dumps(entry()), "should hold a list"),
        (json.dumps([{"ep": "CUDA", "results": {}}]), "'0.validators' is missing"),
        (json.dumps([{**entry(), "note": ""}]), "'0.note'"),
        (json.dumps([entry(device=1)]), "'0.validators.DEVICE_MODEL' is 1"),
        *((json.dumps([entry(small=kernel)]), "'0.results.Gemm.small'") for kernel in ("1", 1.5, True, 2**31)),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_results_are_refused_wherever_they_are(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    for path in (tmp_path / "bad.json", write(tmp_path / "bad.onnx", metadata={"tuning_results": text})):
        with pytest.raises(ConfigError, match=rf"{path.name}.*{message}"):
            tuning.read(path)
    with pytest.raises(ConfigError, match=rf"bad\.json.*{message}"):
        build_pipeline(model=write(tmp_path / "m.onnx"), tuning_results=tmp_path / "bad.json")


def test_a_model_that_malformed_results_stop_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"(?i)bad\.onnx.*tuning"):
        build_pipeline(model=write(tmp_path / "bad.onnx", metadata={"tuning_results": "[1]"}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps([entry(small=1)], indent=1), encoding, newline="\r\n")
    assert tuning.read(tmp_path / "a.json") == [entry(small=1)]


def test_pprint_keeps_text_as_text(tmp_path, capsys):
    tuning.pprint(dump(tmp_path / "a.json", entry("\x1b[2J", small=1)))
    tuning.pprint(write(tmp_path / "m.onnx"))
    *_, device, operator, kernel, none = capsys.readouterr().out.splitlines()
    assert (device, operator, kernel) == (r"    DEVICE_MODEL: '\x1b[2J'", "  Gemm", "    small: kernel 1")
    assert none.endswith("m.onnx has no tuning results.")


def test_the_commands(tmp_path, results):
    model, merged = write(tmp_path / "m.onnx"), tmp_path / "merged.json"
    merging = command("merge", merged, results, dump(tmp_path / "b.json", entry(small=2, large=3)))
    assert (merging.returncode, merging.stdout, "kept 1" in merging.stderr) == (0, "", True)
    assert command("embed", model, model, results).returncode == 0
    refusal = command("embed", model, model, merged)
    assert (refusal.returncode, "--force" in refusal.stderr, "Traceback" in refusal.stderr) == (1, True, False)
    assert command("embed", "--force", model, model, merged).returncode == 0
    assert command("extract", model, tmp_path / "out.json").returncode == 0
    assert tuning.read(tmp_path / "out.json") == [entry(small=1, large=3)]
    assert "large: kernel 3" in command("pprint", model).stdout
    assert command().returncode == 2


def test_results_for_another_machine_are_reported_as_unused(tmp_path, results, tiny_llama):
    for model in (str(write(tmp_path / "m.onnx")), str(tiny_llama)):
        (tmp_path / "config.json").write_text(json.dumps({"model": {"source": model, "tuning_results": results.name}}))
        with pytest.warns(ModelyardWarning, match=r"CUDAExecutionProvider in .*a\.json are unused here, on cpu"):
            build_pipeline(config=tmp_path / "config.json", device="cpu")


def test_a_cuda_session_is_given_each_entry_with_tunable_operators_on(tmp_path, monkeypatch):
    """A stand-in takes the place of the GPU, and accepts what was tuned on an A100."""
    seen = []

    class OnA100:
        get_inputs = get_outputs = list

        def __init__(self, graph, options, providers, **_):
            seen.append(dict(providers)["CUDAExecutionProvider"])

        def get_providers(self):
            return ["CUDAExecutionProvider"]

        def set_tuning_results(self, results, *, error_on_invalid):
            if error_on_invalid and results[0]["validators"]["DEVICE_MODEL"] != "A100":
                raise RuntimeError("Device model mismatch")
            seen.extend(results)

    monkeypatch.setattr(onnxruntime(), "InferenceSession", OnA100)
    monkeypatch.setattr(onnxruntime(), "get_available_providers", lambda: ["CUDAExecutionProvider"])
    options = LoadOptions(tuning_results=str(dump(tmp_path / "a.json", entry("H100", small=2), entry(small=1))))
    with pytest.warns(ModelyardWarning, match="Device model mismatch"):
        session.Session(b"", Device("cuda"), options)
    assert seen == [{"tunable_op_enable": 1, "device_id": 0}, entry(small=1)]
