"""auto-speech-recognition: audio of any length, to text with its times."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, cast

from modelyard.errors import ConfigError, ModelError, warn
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.calls import Call
from modelyard.pipelines.items import Failure, attempt, unwrap
from modelyard.pipelines.tasks.speech.attempts import Writer
from modelyard.pipelines.tasks.speech.context import Context
from modelyard.pipelines.tasks.speech.controls import Controls
from modelyard.pipelines.tasks.speech.listener import Listener
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.transcript import Transcribed, Transcript
from modelyard.preprocessors.audio.log_mel import RATE
from modelyard.preprocessors.audio.preprocessor import AudioPreprocessor
from modelyard.preprocessors.audio.signals import Recording
from modelyard.preprocessors.base import steps_of
from modelyard.registry import PIPELINES
from modelyard.runtime import cancellation
from modelyard.tasks import Tasks

DEFAULT_BATCH_SIZE = 8  # windows
BATCHES_AHEAD = 4  # how far finished transcripts may pile up behind a slow one


@PIPELINES.register_module(Tasks.auto_speech_recognition, module_name=Tasks.auto_speech_recognition)
class SpeechRecognitionPipeline(Pipeline):
    Options = SpeechOptions
    default_preprocessor = AudioPreprocessor

    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        super().__init__(model, preprocessor, device, **options)
        if not hasattr(self.model, "hidden_states"):
            raise ConfigError(f"{self.task} needs a Whisper model, not {type(self.model).__name__}.")
        self.audio = cast(AudioPreprocessor, steps_of(self.preprocessor)[-1])
        self.tokenizer = self.audio.tokenizer
        self.controls = Controls(self.tokenizer, self.model.generation_config, self.model.vocabulary_size)
        log_mel, settings = self.audio.log_mel, self.model.settings
        if (log_mel.feature_size, log_mel.chunk_length * 50) != (settings.num_mel_bins, settings.max_source_positions):
            raise ModelError(f"In {self.model.model_dir}, the audio settings do not match config.json.")

    def forward(self, inputs: Recording, options: SpeechOptions) -> Transcribed:
        with contextlib.closing(self._transcribe([inputs], options, lambda: DEFAULT_BATCH_SIZE)) as progress:
            result: Transcribed = unwrap(deque(progress, maxlen=1)[0]).result()
        return result

    def stream(
        self, inputs: Recording, options: SpeechOptions, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Generator[Mapping[str, Any], None, None]:
        text, count, position, ahead = "", 0, 0.0, 1

        def at_once() -> int:
            """The first text should come soon. A source of unknown length may be live, and is never read ahead."""
            return ahead if inputs.duration else 1

        with contextlib.closing(self._transcribe([inputs], options, at_once)) as progress:
            for transcript in map(unwrap, progress):
                chunk = {
                    "delta": transcript.text[len(text) :],
                    "text": transcript.text,
                    "position": transcript.position,
                }
                if transcript.done:
                    yield {**chunk, **transcript.result()}
                elif transcript.position > position:
                    yield {**chunk, "segments": transcript.segments[count:], "duration": inputs.duration}
                    text, count, position = transcript.text, len(transcript.segments), transcript.position
                    ahead = min(2 * ahead, batch_size)

    def export(self, folder: str | os.PathLike[str], *, single_file: bool = False, **options: Any) -> None:
        """With `single_file`, write one .onnx file that goes from an audio file's bytes to text."""
        if not single_file:
            return super().export(folder, **options)
        from modelyard.pipelines.tasks.speech.single_file.export import export_single_file

        return export_single_file(self, folder, options)

    def _plan(self, given: Mapping[str, Any]) -> Call:
        """What this model cannot do is refused once for the call, and not for each recording."""
        call = super()._plan(given)
        if options := call.forward.get("options"):
            self.controls.check(options.language, translate=options.translate)
        if call.handling.batch_size and not self._overrides("stream", SpeechRecognitionPipeline):
            return call._replace(stream={**call.stream, "batch_size": call.handling.batch_size})
        return call

    def _forward_all(self, items: Iterable[Any], call: Call) -> Generator[Any, None, None]:
        if self._overrides("forward", SpeechRecognitionPipeline) or "options" not in call.forward:
            yield from (attempt(self._forward_one, item, options=call.forward) for item in items)
            return
        batch_size = call.handling.batch_size or DEFAULT_BATCH_SIZE
        with contextlib.closing(self._transcribe(items, call.forward["options"], lambda: batch_size)) as progress:
            for first in progress:
                if isinstance(first, Failure) or first.done:
                    yield attempt(Transcript.result, first)

    def _transcribe(
        self, recordings: Iterable[Any], options: SpeechOptions, batch_size: Callable[[], int]
    ) -> Generator[Transcript | Failure, None, None]:
        """Keep `batch_size` windows under way, of one file or of several. Yields the earliest file after each move."""
        context = Context(self._writer(options))
        if len(context.prompt) > context.room:
            warn(f"initial_prompt has {len(context.prompt):,} tokens, and only the last {context.room} fit.")
        queue: deque[Transcript | Failure] = deque()
        recordings = iter(recordings)
        try:
            while True:
                self._check_open()
                cancellation.check()  # hours of silence never reach the engine, which checks too
                transcripts = [each for each in queue if isinstance(each, Transcript)]
                for transcript in transcripts:
                    transcript.advance()
                if queue:
                    yield (first := queue[0])
                    if isinstance(first, Failure) or first.done:
                        queue.popleft()
                        continue
                requests = [request for transcript in transcripts for request in transcript.requests]
                room = len(requests) < batch_size()
                if room and (ready := next((each for each in transcripts if each.can_start), None)):
                    ready.start_window()
                elif room and len(queue) < batch_size() * BATCHES_AHEAD and (item := next(recordings, None)):
                    queue.append(attempt(self._transcript, item, options=options))
                elif queue:
                    self.model.engine.wait(lambda: any(request.done for request in requests))  # noqa: B023
                else:
                    return
        finally:
            for each in queue:
                if isinstance(each, Transcript):
                    each.close()

    def _writer(self, options: SpeechOptions) -> Writer:
        return Writer(self.model, self.tokenizer, self.controls, options)

    def _transcript(self, recording: Recording, options: SpeechOptions) -> Transcript:
        listener = Listener(self._writer(options), self.audio.log_mel)
        size = self.audio.log_mel.chunk_length * RATE
        return Transcript(recording, listener, self.model.engine, size, options)

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A fine-tuned checkpoint may be set to its language and task, by name or as forced tokens."""
        settings, controls = self.model.generation_config, self.controls
        shared = ("num_beams", "repetition_penalty", "no_repeat_ngram_size")
        defaults = {key: value for key, value in self.model.generation_defaults.items() if key in shared}
        if controls.languages:
            forced = [token for _, token in settings.get("forced_decoder_ids") or ()]
            languages = [code for code, token in controls.languages.items() if token in forced]
            defaults["language"] = settings.get("language") or next(iter(languages), None)
            defaults["translate"] = settings.get("task") == "translate" or controls.translate in forced
        return defaults
