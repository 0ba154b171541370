"""Live audio that arrives in step with its chunks, so that a test does not depend on the machine's speed."""

import random
import threading

import numpy as np

from tests.speech.sounds import RATE, assert_in_order


def in_step(stream, samples, seconds=1.0):
    """The chunks of `stream(blocks)`, where a block comes only once the one before has given its chunk."""
    asked, size = threading.Semaphore(), round(seconds * RATE)

    def blocks():
        for start in range(0, len(samples) + 1, size):
            assert asked.acquire(timeout=120)
            yield samples[start : start + size]

    chunks = []
    for chunk in stream(blocks()):
        chunks.append(chunk)
        asked.release()
    return chunks


class Arrivals:
    """A backlog in which a seed, and not a race of threads, decides how much has come by each hearing."""

    error = None

    def __init__(self, blocks, seed):
        self._samples, self._rng, self._come = np.concatenate(list(blocks)), random.Random(seed), 0

    def take(self, least, most):
        self._come = max(self._come + round(self._rng.choice([0, 1, 5, 40]) * self._rng.random() * RATE), least)
        taken, self._samples = np.split(self._samples, [min(self._come, most)])
        self._come -= len(taken)
        return taken, self._come > 0 and not len(self._samples)

    def close(self):
        pass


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
