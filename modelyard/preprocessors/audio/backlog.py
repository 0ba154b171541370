"""Reads live audio in a thread, so that its source is never kept waiting while a model runs."""

import contextlib
import contextvars
import threading
from collections.abc import Generator

import numpy as np

from modelyard.preprocessors.audio.log_mel import RATE, Samples
from modelyard.runtime import cancellation

MOST_SECONDS = 600  # past this, the source does wait

_SAMPLE = np.dtype(np.float32).itemsize
_PATIENCE = 0.1  # seconds between two checks for a caller that has gone


class Backlog:
    """The samples that have arrived and have not been taken. If the source fails, it ends there, with an `error`."""

    def __init__(self, blocks: Generator[Samples]) -> None:
        self.error: BaseException | None = None
        self._bytes = bytearray()
        self._changed = threading.Condition()
        self._ended = False
        # A read cannot be interrupted, so the thread must not keep the process alive.
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._read, blocks), name="modelyard-audio", daemon=True).start()

    def take(self, least: int, most: int) -> tuple[Samples, bool]:
        """Wait for `least` samples, and give all that there are, up to `most`. Also, whether they are the last."""
        with self._changed:
            cancellation.check()
            while not self._changed.wait_for(lambda: self._ended or len(self._bytes) >= least * _SAMPLE, _PATIENCE):
                cancellation.check()
            samples = np.frombuffer(self._bytes[: most * _SAMPLE], np.float32)
            del self._bytes[: most * _SAMPLE]
            self._changed.notify_all()
            return samples, self._ended and not self._bytes

    def close(self) -> None:
        """The thread ends once its current read returns."""
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _read(self, blocks: Generator[Samples]) -> None:
        try:
            with contextlib.closing(blocks):
                for block in blocks:
                    with self._changed:
                        self._bytes += np.asarray(block, np.float32).tobytes()
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._ended or len(self._bytes) < MOST_SECONDS * RATE * _SAMPLE)
                        if self._ended:
                            return
        except BaseException as error:
            self.error = error
        finally:
            self.close()
