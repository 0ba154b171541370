"""One recording on its way to text, with several of its windows under way at once."""

from collections.abc import Iterator
from typing import TypedDict

from modelyard.errors import InputError
from modelyard.generation import Engine
from modelyard.pipelines.batching import Job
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


class Transcript(Job):
    """Cuts the recording into windows, has the listener recognise each, and joins their text in order."""

    def __init__(
        self, recording: Recording, listener: Listener, engine: Engine, size: int, options: SpeechOptions
    ) -> None:
        # Trimming keeps times right, but changes what the model writes. Without times, a clip gives the exact tokens.
        pieces = windows(_limited(recording, options.max_duration), size, whole_clips=not options.timestamps)
        super().__init__(engine, self._recognise, pieces)
        self._recording, self._listener = recording, listener
        self.text = ""
        self.segments: list[Segment] = []
        self.position = 0.0  # in seconds: everything before it is in the text

    @property
    def can_start(self) -> bool:
        return super().can_start and not (self.requests and self._listener.needs_order)

    async def _recognise(self, window: Window) -> tuple[list[Segment], float]:
        return await self._listener.recognise(window), window.end

    def take(self, value: tuple[list[Segment], float]) -> None:
        segments, self.position = value
        for segment in segments:
            self.text += segment["text"].rstrip() if self.text else segment["text"].strip()
            self.segments.append({**segment, "text": segment["text"].strip()})

    def outputs(self) -> Transcribed:
        language = self._listener.language
        return {"text": self.text, "language": language, "duration": self.position, "segments": self.segments}

    def close(self) -> None:
        super().close()
        self._recording.blocks.close()


def _limited(recording: Recording, seconds: float | None) -> Iterator[Samples]:
    """A stated length is refused at once. A file may also state none, or a false one."""
    count, stated = 0, 0 if recording.guessed else recording.duration or 0
    for block in recording.blocks:
        count += len(block)
        if seconds and max(stated, count / RATE) > seconds:
            raise InputError(f"{recording.name} is longer than the limit of {seconds:,g} seconds.")
        yield block
