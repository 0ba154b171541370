"""modelyard's live recognition, fed from a 16 kHz WAV file as a microphone would feed it."""

import queue
import time
import wave
from collections.abc import Iterator

import numpy as np

from benchmarks.engines import Final
from benchmarks.harness import log
from benchmarks.recordings import RATE
from benchmarks.worker import peak_megabytes
from modelyard import build_pipeline
from modelyard.pipelines.tasks.speech.live import STEP

BLOCK = RATE // 10


class Listener:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._pipe = build_pipeline(
            "auto-speech-recognition", model, device="cpu", threads=threads, precision=precision, language="en", seed=0
        )

    def transcribe(self, paths: list[str]) -> list[str]:
        return [self._pipe(path)["text"] for path in paths]

    def listen(self, path: str, pace: float) -> tuple[list[Final], float]:
        """What became final, and the seconds of CPU time. `pace` is the seconds between two seconds of audio."""
        start, used = time.perf_counter(), time.process_time()

        def blocks(file: wave.Wave_read) -> Iterator[np.ndarray]:
            while len(block := _read(file, BLOCK)):
                time.sleep(max(start + pace * file.tell() / RATE - time.perf_counter(), 0))
                yield block

        with wave.open(path) as file:
            chunks = self._pipe.stream_generate(blocks(file), live=True)
            finals = [Final(chunk["delta"], time.perf_counter() - start) for chunk in chunks]
        return finals, time.process_time() - used

    def simulate(self, path: str, repeats: int) -> list[Final]:
        """The file over and over, on a clock that moves by the CPU time used, and skips the waits for audio."""
        arrived: queue.Queue[np.ndarray | None] = queue.Queue()

        def blocks() -> Iterator[np.ndarray]:
            while (block := arrived.get()) is not None:
                yield block
                arrived.task_done()
            arrived.task_done()

        chunks, finals = self._pipe.stream_generate(blocks(), live=True), list[Final]()
        now, heard, sent = 0.0, 0.0, 0
        with wave.open(path) as file:
            length = file.getnframes()
            while True:
                now = max(now, heard + STEP)
                while sent < (due := min(round(now * RATE), repeats * length)):
                    file.setpos(sent % length)
                    arrived.put(block := _read(file, due - sent))
                    if (sent := sent + len(block)) == repeats * length:
                        arrived.put(None)
                if finals:  # its reader starts with the first chunk
                    arrived.join()
                used = time.process_time()
                chunk = next(chunks)
                if chunk["position"] // 60 > heard // 60:
                    log(f"heard {chunk['position'] / 60:.0f} minutes, in {peak_megabytes():.0f} MB")
                now, heard = now + time.process_time() - used, chunk["position"]
                finals.append(Final(chunk["delta"], now, peak_megabytes()))
                if chunk["duration"] is not None:
                    return finals


def _read(file: wave.Wave_read, count: int) -> np.ndarray:
    return np.frombuffer(file.readframes(count), np.int16)
