"""What is put off while connections pour in."""

import asyncio

import pytest

from modelyard import Pipeline
from modelyard.server import rush
from tests.server.harness import Hold, eventually, refusal, serving


def done_by_turn(turns):
    """Each turn says whether a connection comes, and how many tasks ask for a lull. Gives those that have had one."""

    async def main():
        door, tasks, done, history = rush.Rush(), [], [], []

        async def wait(number):
            await door.lull()
            done.append(number)

        for connects, joining in turns:
            if connects:
                door.note_connection()
            tasks += [asyncio.create_task(wait(len(tasks) + n)) for n in range(joining)]
            await asyncio.sleep(0)
            history.append(done.copy())
        return history

    return asyncio.run(main())


def test_nothing_waits_without_a_rush():
    assert done_by_turn([(False, 3)]) == [[0, 1, 2]]


def test_work_waits_for_the_end_of_a_rush_and_then_starts_one_at_a_time(monkeypatch):
    monkeypatch.setattr(rush, "MOST_SECONDS", 600)
    history = done_by_turn([(True, 1)] * 20 + [(True, 0)] * 3 + [(False, 0)] * 25)
    assert (history[22], history[-1], set(map(len, history))) == ([], list(range(20)), set(range(21)))


@pytest.mark.parametrize("connects", [True, False])
def test_the_line_cannot_grow_for_ever(monkeypatch, connects):
    monkeypatch.setattr(rush, "MOST_SECONDS", -1 if connects else 600)
    assert len(done_by_turn([(True, 5)] + [(connects, 5)] * 99)[-1]) >= 500 - 15


def test_a_refusal_is_answered_at_once_and_its_record_and_the_admitted_wait(monkeypatch):
    held = []

    async def lull(self):
        held.append((asyncio.get_running_loop(), over := asyncio.Event()))
        await over.wait()

    monkeypatch.setattr(rush.Rush, "lull", lull)
    pipe = Pipeline()
    with serving(pipe, queue=1) as running, Hold(pipe, "forward") as hold:
        with running.connect("pipelines/Pipeline", {"input": 1}) as admitted:
            eventually(lambda: held)
            refused = [running.post("pipelines/Pipeline", input=2) for _ in range(2)]
            assert all(refusal(each, 429)["code"] == "queue_full" and each.headers["retry-after"] for each in refused)
            assert len({each.headers["x-request-id"] for each in refused}) == 2
            eventually(lambda: len(held) == 3)
            assert (hold.seen, running.metric("requests_total", status="429")) == ([], 0)
            hold.released.set()
            for loop, over in held:
                loop.call_soon_threadsafe(over.set)
            assert admitted.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: running.metric("requests_total", status="429") == 2)
