"""Failures in a run over a file: the row's own, the machine's, and the output's."""

import errno
import json
import random
import sys
from functools import partial
from pathlib import Path

import pytest

from modelyard.cli import batch
from modelyard.errors import InputError, MachineError
from tests.cli.test_batch import FILES, INPUT, OUTPUT, records

ROWS = list("abcdefgh")
JOURNAL = Path(".out.jsonl.retried")


@pytest.fixture
def toy(cli, echo):
    cli("run", echo, "load")
    module = sys.modules["cli_toys"]
    module.RUNS.clear()
    yield module
    module.SCRIPT.clear()


@pytest.fixture
def run(cli, echo, toy):
    INPUT.write_text("\n".join(map(json.dumps, ROWS)))
    return partial(cli, "run", echo, *FILES)


def answered():
    return [record["result"]["echo"] if "result" in record else None for record in records()]


@pytest.mark.parametrize("fault", [MemoryError(), MachineError("Rank 1 died."), OSError(errno.EIO, ""), KeyError()])
def test_a_fault_that_passes_costs_no_row(run, toy, fault):
    toy.SCRIPT |= {"b": [fault], "c": [fault]}
    assert run().status == 0
    assert (answered(), toy.RUNS) == (ROWS, [*ROWS, "b", "c"])
    assert not JOURNAL.exists()


def test_only_a_rows_own_fault_is_final(run, toy):
    toy.SCRIPT |= {"b": [InputError("Bad.")], "c": [KeyError()] * 2, "d": [MemoryError()] * 2}
    status, _, err = run()
    assert (status, "1 failed because of the machine" in err) == (3, True)
    assert [record.get("retry") for record in records() if "error" in record] == [None, None, True]

    toy.RUNS.clear()
    assert "6 succeeded, 2 failed" in run().err
    assert toy.RUNS == ["d"]
    assert run("--retry-failed").status == 0
    assert (answered(), toy.RUNS) == (ROWS, ["d", "b", "c"])


def test_a_machine_that_stays_broken_stops_the_run_and_resuming_does_the_rest(run, toy, monkeypatch):
    monkeypatch.setattr(batch, "MAX_FAULTS_IN_A_ROW", 3)
    toy.SCRIPT |= {row: [MachineError("No ranks.")] for row in "acde"}
    status, _, err = run()
    assert (status, len(records())) == (1, 5)
    assert "failed on 3 rows in a row" in err
    assert "No ranks." in err
    assert run().status == 0
    assert answered() == ROWS


def test_requests_that_fail_with_their_neighbour_are_answered(cli, tiny_llama, monkeypatch):
    from modelyard.generation import Engine

    def step(engine, real=Engine._step):
        real(engine)
        if any(len(request.prompt) > 30 for request in engine._scheduler.running):
            raise ValueError("It broke the step.")

    monkeypatch.setattr(Engine, "_step", step)
    INPUT.write_text("\n".join(map(json.dumps, ["a", "xz" * 20, "b"])))
    assert cli("run", "text-generation", "-m", tiny_llama, "-s", "max_new_tokens=4", *FILES).status == 3
    assert [record.keys() & {"result", "error", "retry"} for record in records()] == [{"result"}, {"error"}, {"result"}]


def test_a_row_that_the_attention_cache_cannot_hold_is_answered_once_there_is_room(cli, tiny_llama):
    INPUT.write_text("\n".join(map(json.dumps, ["a", "xz" * 40])))
    run = partial(cli, "run", "text-generation", "-m", tiny_llama, "-s", "max_new_tokens=4", *FILES)
    assert "Raise attention_cache_mb" in run("-s", "attention_cache_mb=0.04").err
    assert ["result" in record for record in records()] == [True, False]
    assert run().status == 0


def test_retries_that_were_interrupted_keep_their_work_wherever_the_journal_ends(run, toy):
    toy.SCRIPT |= {row: [InputError("Bad.")] for row in "bdfh"}
    run()
    before = OUTPUT.read_bytes()
    toy.SCRIPT["h"] = [KeyboardInterrupt()]
    assert run("--retry-failed").status == 130
    assert OUTPUT.read_bytes() == before

    journal, chance = JOURNAL.read_bytes(), random.Random(0)
    for cut in [len(journal), len(journal) - 1, *chance.sample(range(len(journal)), 15)]:
        OUTPUT.write_bytes(before)
        JOURNAL.write_bytes(journal[:cut] + chance.choice([b"", bytes(9)]))
        toy.RUNS.clear()
        assert run("--retry-failed").status == 0
        assert (answered(), toy.RUNS) == (ROWS, list("bdfh")[journal[:cut].count(b"\n") :])


def test_a_new_run_takes_nothing_from_an_old_journal(run):
    JOURNAL.write_text('{"index":0,"line":1,"input":"a","result":{"echo":"stale"}}\n')
    run()
    assert answered() == ROWS


@pytest.mark.parametrize("seed", range(8))
def test_after_any_faults_and_stops_every_good_row_is_there_once(run, toy, seed):
    chance = random.Random(seed)
    faults = [MemoryError(), MachineError("Died."), KeyboardInterrupt()]
    toy.SCRIPT |= {row: chance.choices(faults, k=chance.randrange(4)) for row in ROWS}
    toy.SCRIPT["e"] += [InputError("Bad.")] * 99
    for _ in range(30):
        run(*chance.choice([[], ["--retry-failed"]]))
    assert answered() == [None if row == "e" else row for row in ROWS]
    assert [record["index"] for record in records()] == list(range(len(ROWS)))
    assert records()[4] == {"index": 4, "line": 5, "input": "e", "error": "Bad."}


@pytest.mark.parametrize("row", ["c", "h"])
@pytest.mark.parametrize(
    "change",
    [OUTPUT.unlink, partial(OUTPUT.rename, "moved"), partial(OUTPUT.write_text, "")],
    ids=["deleted", "moved", "emptied"],
)
def test_an_output_that_is_lost_during_the_run_is_an_error(run, toy, change, row):
    toy.SCRIPT[row] = [change]
    status, _, err = run()
    assert (status, "succeeded" in err) == (1, False)
    assert "deleted, moved or changed during the run" in err
    assert run().status == 0
    assert answered() == ROWS


def test_an_output_that_is_deleted_while_the_model_loads_is_not_filled_with_zeros(run, monkeypatch):
    run()
    monkeypatch.setattr(batch, "_identity", lambda config, real=batch._identity: OUTPUT.unlink(True) or real(config))
    assert "deleted, moved or changed" in run().err
    assert not OUTPUT.exists()
