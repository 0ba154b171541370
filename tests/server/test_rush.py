"""What is put off while connections pour in."""

import asyncio

from modelyard import Pipeline
from modelyard.server import rush
from tests.server.harness import eventually, refusal, serving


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


def test_the_line_keeps_up_with_open_connections(monkeypatch):
    monkeypatch.setattr(rush, "MOST_SECONDS", 600)
    assert len(done_by_turn([(True, 5)] + [(False, 5)] * 99)[-1]) >= 500 - 15


def test_a_flood_does_not_keep_putting_work_off(monkeypatch):
    """Even if it lets up now and then."""
    monkeypatch.setattr(rush, "MOST_SECONDS", -1)
    monkeypatch.setattr(rush, "FLOOD_SECONDS", 600)
    counts = list(map(len, done_by_turn(([(True, 5)] * 9 + [(False, 5)]) * 5)))
    assert (counts[0], counts[5:]) == (0, list(range(30, 255, 5)))


def test_the_admitted_keep_their_places_through_a_rush_while_the_rest_are_refused(monkeypatch):
    held = []

    async def lull(self):
        held.append((asyncio.get_running_loop(), over := asyncio.Event()))
        await over.wait()

    monkeypatch.setattr(rush.Rush, "lull", lull)
    with serving(Pipeline(), queue=1) as running, running.connect("pipelines/Pipeline", {"input": 1}) as admitted:
        eventually(lambda: held)
        refused = [running.post("pipelines/Pipeline", input=2) for _ in range(2)]
        assert all(refusal(each, 429)["code"] == "queue_full" and each.headers["retry-after"] for each in refused)
        assert len({each.headers["x-request-id"] for each in refused}) == 2
        [(loop, over)] = held
        loop.call_soon_threadsafe(over.set)
        assert admitted.recv(12) == b"HTTP/1.1 200"
