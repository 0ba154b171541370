"""Live audio that arrives in step with its chunks, so that a test does not depend on the machine's speed."""

import threading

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
