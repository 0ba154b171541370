"""Live audio whose arrival a test decides, so that no result depends on the machine's speed or on a race of threads."""

import itertools
import random
from unittest import mock

import numpy as np

from modelyard.pipelines.tasks.speech import live
from tests.speech.sounds import RATE, assert_in_order


class Arrivals:
    """A backlog to which the next of `steps`, in seconds, has come by each hearing."""

    error = None

    def __init__(self, blocks, steps):
        self._samples, self._steps, self._come = np.concatenate(list(blocks)), steps, 0

    def take(self, least, most):
        self._come = max(self._come + round(next(self._steps) * RATE), least)
        taken, self._samples = np.split(self._samples, [min(self._come, most)])
        self._come -= len(taken)
        return taken, self._come > 0 and not len(self._samples)

    def close(self):
        pass


def in_step(stream, samples, seconds=1):
    """The chunks of `stream(blocks)`. `seconds` is the audio that comes for each hearing, or an iterator of those."""
    steps = itertools.repeat(seconds) if isinstance(seconds, int | float) else seconds
    with mock.patch.object(live, "Backlog", lambda blocks: Arrivals(blocks, steps)):
        return list(stream([samples]))


def uneven(seed):
    """Steps of a machine that now keeps up, and now falls far behind."""
    rng = random.Random(seed)
    while True:
        yield rng.choice([0, 1, 5, 40]) * rng.random()


def assert_final(chunks):
    """Text and segments only ever grow, and the last chunk has all of both."""
    text, last = "", chunks[-1]
    for chunk in chunks:
        assert chunk["text"] == (text := text + chunk["delta"])
    early = [segment for chunk in chunks[:-1] for segment in chunk["segments"]]
    assert last["segments"][: len(early)] == early
    assert "".join("".join(segment["text"] for segment in last["segments"]).split()) == "".join(text.split())
    assert (last["pending"], last["position"]) == ("", last["duration"])
    assert_in_order(last)
