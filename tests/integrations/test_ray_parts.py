"""The parts of the Ray integration that need no cluster."""

import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from modelyard.errors import Blame, ConfigError, InputError, MissingExtraError, ModelyardError, PipelineError, blame_for
from modelyard.integrations.ray import start_local
from modelyard.integrations.ray.cluster import Request, place
from modelyard.integrations.ray.dispatch import Pickles
from modelyard.integrations.ray.layouts import Columns
from modelyard.integrations.ray.worker import Ledger, Recipe
from modelyard.pipelines.items import Failure
from tests.isolation import run_python

CPUS = [{"CPU": 4.0}, {"CPU": 3.0}]
GPUS = [{"CPU": 8.0, "GPU": 2.0}, {"CPU": 8.0}]


@pytest.mark.parametrize(
    ("asked", "nodes", "keywords", "expected"),
    [
        ({}, CPUS, {}, (7, 1, 0, False)),
        ({}, CPUS, {"spare": True}, (6, 1, 0, True)),
        ({}, [{"CPU": 1.0}], {"spare": True}, (1, 1, 0, False)),
        ({}, CPUS, {"threads": 2, "spare": True}, (3, 2, 0, True)),
        ({"num_cpus": 4}, CPUS, {"threads": 2}, (1, 4, 0, True)),
        ({"actors": 2}, CPUS, {}, (2, 1, 0, True)),
        ({}, GPUS, {"spare": True}, (2, 1, 1, True)),
        ({}, GPUS, {"device": "cpu"}, (16, 1, 0, False)),
        ({"num_gpus": 0}, GPUS, {}, (16, 1, 0, False)),
        ({"num_gpus": 0.4}, GPUS, {"device": "cuda"}, (4, 1, 0.4, True)),
        ({"num_gpus": 2}, GPUS, {}, (1, 1, 2, True)),
    ],
)
def test_actors_fill_the_cluster(asked, nodes, keywords, expected):
    assert place(Request(**asked), nodes, **keywords) == expected


@pytest.mark.parametrize(
    ("asked", "nodes", "device", "message"),
    [
        ({"num_cpus": 5}, CPUS, None, "room for 0"),
        ({}, CPUS, "cuda", r"room for 0 .* 1 GPU"),
        ({}, GPUS, "cuda:1", "Ray chooses"),
        ({"num_gpus": 0}, GPUS, "cuda", "Change one"),
        ({"num_gpus": 1}, GPUS, "cpu", "Change one"),
        ({"num_gpus": 1.5}, GPUS, None, "whole GPUs"),
    ],
)
def test_what_cannot_be_placed_is_refused(asked, nodes, device, message):
    with pytest.raises(ConfigError, match=message):
        place(Request(**asked), nodes, device=device)


def test_the_ledger_counts_deaths_and_not_neighbours_with_the_same_work():
    ledger = Ledger()
    assert [ledger.hold(worker, b"work") for worker in "abc"] == [0, 0, 0]
    ledger.release("a")
    assert [ledger.hold(worker, b"work") for worker in "abc"] == [0, 1, 2]


def test_a_death_that_the_driver_reports_counts_at_once_and_only_once():
    ledger = Ledger()
    ledger.hold("a", b"work")
    ledger.bury("a")
    ledger.bury("a")
    assert [ledger.hold(worker, b"work") for worker in "ba"] == [1, 1]


def test_lists_of_numbers_reach_the_pipeline_as_arrays():
    audio = {"array": np.zeros(3, np.int16), "sampling_rate": 8000}
    messages = [{"role": "user", "content": "Hi"}]
    batch = pa.table({"audio": [audio, None], "chat": [messages, None], "grid": [[[1, 2], [3, 4]], [[1], [2, 3]]]})
    audios, chats, grids = (Columns(name, "result", "error").read(batch) for name in batch.column_names)
    assert (audios[0]["array"].dtype, audios[0]["sampling_rate"], audios[1]) == (np.int16, 8000, None)
    assert chats == [messages, None]
    assert (grids[0].shape, grids[1]) == ((2, 2), [[1], [2, 3]])


def test_ragged_arrays_and_batches_of_failures_make_one_parquet_table(tmp_path):
    columns, batch = Columns("text", "result", "error"), pa.table({"text": ["a", "b"]})
    states = [np.ones((length, 2), np.float32) for length in (1, 3)]
    pq.write_table(columns.write(batch, [{"states": each} for each in states]), tmp_path / "2.parquet")
    pq.write_table(columns.write(batch, [InputError("No.")] * 2), tmp_path / "1.parquet")
    table = pq.read_table(tmp_path)
    assert table["result"].to_pylist() == [None, None, *({"states": each.tolist()} for each in states)]
    assert table["result"].type["states"].type.value_type.value_type == pa.float32()
    assert table["error"].to_pylist() == ["No.", "No.", None, None]


def test_results_that_arrow_has_no_type_for_are_kept():
    results = [{"a": 1j}, "text", 2**70]
    assert Columns("x", "y", "error").write(pa.table({"x": [1, 2, 3]}), results)["y"].to_pylist() == results


def test_an_outcome_that_cannot_be_unpickled_costs_only_its_row():
    class OwnError(InputError):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    layout = Pickles()
    good, lock, own = layout.read(layout.write([], [{"a": 1}, threading.Lock(), OwnError("No", "good.")]))
    assert good == {"a": 1}
    assert isinstance(lock, ModelyardError)
    assert (isinstance(own, ModelyardError), str(own)) == (True, "No good.")


def test_an_error_still_tells_whose_fault_it_is_after_its_way_from_the_worker():
    no_memory = Failure(MemoryError()).at(None)
    layout, errors = Pickles(), [InputError("No."), no_memory, PipelineError("Odd.")]
    found = layout.read(layout.write([], errors))
    assert list(map(blame_for, found)) == [Blame.INPUT, Blame.MACHINE, Blame.UNKNOWN]


@pytest.mark.parametrize("where", ["model", "config"])
def test_a_recipe_builds_in_another_directory(tiny_llama, tmp_path, monkeypatch, where):
    monkeypatch.chdir(tiny_llama.parent)
    recipe = Recipe.of(**{where: tiny_llama.name if where == "model" else {"model": tiny_llama.name}})
    monkeypatch.chdir(tmp_path)
    with pickle.loads(pickle.dumps(recipe)).build() as pipe:
        assert pipe.config["model"]["source"] == str(tiny_llama)


@pytest.mark.parametrize("form", [str, Path, lambda name: {"source": name}])
@pytest.mark.parametrize("in_config", [False, True])
def test_a_recipe_finds_its_draft_model_from_another_directory(tiny_llama, tmp_path, monkeypatch, form, in_config):
    monkeypatch.chdir(tiny_llama.parent)
    draft = {"draft_model": form(tiny_llama.name)}
    recipe = Recipe.of(
        model=Path(tiny_llama.name), local_files_only=True, **({"config": {"model": draft}} if in_config else draft)
    )
    monkeypatch.chdir(tmp_path)
    with recipe.build() as pipe:
        assert pipe.config["model"]["draft_model"]["source"] == str(tiny_llama)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r"\.\[ray\]"):
        start_local()


def test_importing_needs_no_extra():
    code = "import sys, modelyard.cli.batch, modelyard.integrations.ray; print(*sys.modules)"
    assert {"ray", "pyarrow"}.isdisjoint(run_python(code).split())
