"""One recording on its way to text, with several of its windows under way at once."""

from collections import deque
from collections.abc import Iterator
from typing import TypedDict

from modelyard.errors import InputError
from modelyard.generation import Engine, Request
from modelyard.pipelines.tasks.speech.attempts import Work
from modelyard.pipelines.tasks.speech.listener import Listener
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.segments import Segment
from modelyard.preprocessors.audio.log_mel import RATE, Samples
from modelyard.preprocessors.audio.signals import Recording
from modelyard.preprocessors.audio.windows import Window, windows


class Transcribed(TypedDict):
    text: str
    language: str | None
    duration: float
    segments: list[Segment]


class _Job:
    """A window's coroutine, and the request that it waits for."""

    def __init__(self, work: Work[list[Segment]], end: float) -> None:
        self.work, self.end = work, end
        self.request: Request | None = None
        self.segments: list[Segment] | None = None


class Transcript:
    """Grows as its owner calls `start_window` and `advance`. Neither waits for the engine."""

    def __init__(
        self, recording: Recording, listener: Listener, engine: Engine, size: int, options: SpeechOptions
    ) -> None:
        self.recording = recording
        self.text = ""
        self.segments: list[Segment] = []
        self.position = 0.0  # in seconds: everything before it is in the text
        self.error: Exception | None = None
        self._listener, self._engine = listener, engine
        # Trimming keeps times right, but changes what the model writes. Without times, a clip gives the exact tokens.
        blocks = _limited(recording, options.max_duration)
        self._windows: Iterator[Window] | None = windows(blocks, size, whole_clips=not options.timestamps)
        self._jobs: deque[_Job] = deque()

    @property
    def requests(self) -> list[Request]:
        return [job.request for job in self._jobs if job.request]

    @property
    def can_start(self) -> bool:
        return self._windows is not None and not (self._jobs and self._listener.needs_order)

    @property
    def done(self) -> bool:
        return self._windows is None and not self._jobs

    def start_window(self) -> None:
        assert self._windows is not None
        try:
            if (window := next(self._windows, None)) is None:
                self._windows = None
            else:
                self._jobs.append(_Job(self._listener.recognise(window), window.end))
        except Exception as error:
            self._fail(error)

    def advance(self) -> None:
        """Let each window go on whose request is done, and take in those that have finished, in order."""
        try:
            for job in self._jobs:
                if job.segments is None and (job.request is None or job.request.done):
                    self._resume(job)
        except Exception as error:
            self._fail(error)
        while self._jobs and (segments := self._jobs[0].segments) is not None:
            self.position = self._jobs.popleft().end
            for segment in segments:
                self.text += segment["text"].rstrip() if self.text else segment["text"].strip()
                self.segments.append({**segment, "text": segment["text"].strip()})

    def result(self) -> Transcribed:
        if self.error is not None:
            raise self.error
        language = self._listener.language
        return {"text": self.text, "language": language, "duration": self.position, "segments": self.segments}

    def close(self) -> None:
        for request in self.requests:
            self._engine.cancel(request)
        self._jobs.clear()
        self._windows = None
        self.recording.blocks.close()

    def _resume(self, job: _Job) -> None:
        job.request = None
        try:
            job.request = next(job.work)
        except StopIteration as end:
            job.segments = end.value
        else:
            self._engine.submit(job.request)

    def _fail(self, error: Exception) -> None:
        self.error = error
        self.close()


def _limited(recording: Recording, seconds: float | None) -> Iterator[Samples]:
    """A stated length is refused at once. A file may also state none, or a false one."""
    count, stated = 0, 0 if recording.guessed else recording.duration or 0
    for block in recording.blocks:
        count += len(block)
        if seconds and max(stated, count / RATE) > seconds:
            raise InputError(f"{recording.name} is longer than the limit of {seconds:,g} seconds.")
        yield block
