"""auto-speech-recognition: audio of any length, to text with its times.

A recording goes on through `listener` (its windows, and what counts in each) and `attempts` (the requests).
`switches` finds where its language changes. Live audio goes through `live` and `continuing`, and wav2vec2 has `ctc`.
"""

import contextlib
import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any, cast

from modelyard.errors import ModelError, warn
from modelyard.models.protocols import SpeechGenerator
from modelyard.pipelines import Check, Reference
from modelyard.pipelines.batching import moves
from modelyard.pipelines.tasks.speech.attempts import Controls, Writer, check_language
from modelyard.pipelines.tasks.speech.base import SpeechPipeline
from modelyard.pipelines.tasks.speech.continuing import WhisperHearer
from modelyard.pipelines.tasks.speech.listener import Context, Listener, Transcript
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.verifying import compare_speech
from modelyard.pipelines.waits import Wait, waiting
from modelyard.preprocessors.audio import RATE, AudioPreprocessor, Recording
from modelyard.preprocessors.base import steps_of
from modelyard.registry import register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

WINDOWS_AT_ONCE = 8


@register_task(
    Tasks.auto_speech_recognition,
    aliases=("automatic-speech-recognition",),
    default_model="openai/whisper-base",
    input=Inputs.AUDIO,
    result_keys=(OutputKeys.TEXT, OutputKeys.LANGUAGE, OutputKeys.SEGMENTS),
    routes=("audio",),
    priority=3,
    keywords=("asr", "speech-to-text", "transcri", "whisper", "stt", "subtitle"),
)
class SpeechRecognitionPipeline(SpeechPipeline):
    default_preprocessor = AudioPreprocessor
    model_protocol = SpeechGenerator
    requests_at_once = WINDOWS_AT_ONCE

    def take_model(self) -> None:
        self.audio = cast(AudioPreprocessor, steps_of(self.preprocessor)[-1])
        self.tokenizer = self.audio.tokenizer
        log_mel, settings = self.audio.log_mel, self.model.settings
        self.controls = Controls(self.tokenizer, self.model.generation_config, settings.max_source_positions)
        if (log_mel.feature_size, log_mel.chunk_length * 50) != (settings.num_mel_bins, settings.max_source_positions):
            raise ModelError(f"In {self.model.model_dir}, the audio settings do not match config.json.")

    def forward(self, inputs: Recording, options: SpeechOptions, defer: bool = False) -> Any:
        """The result. With `defer`, the job that makes it, so that its windows can run beside other recordings'."""
        transcript = self._transcript(inputs, options)
        return transcript if defer else transcript.finish(WINDOWS_AT_ONCE)

    def stream(
        self, inputs: Recording, options: SpeechOptions, batch_size: int = WINDOWS_AT_ONCE, defer: bool = False
    ) -> Iterator[Any]:
        """The chunks. With `defer`, a `Wait` comes wherever it would wait for the engine."""
        chunks = self._stream(inputs, options, batch_size)
        return chunks if defer else waiting(chunks)

    def _stream(self, inputs: Recording, options: SpeechOptions, batch_size: int) -> Generator[Any]:
        text, count, position, ahead = "", 0, 0.0, 1

        def at_once() -> int:
            """The first text should come soon. A source of unknown length may be live, and is never read ahead."""
            return ahead if inputs.duration else 1

        with contextlib.closing(moves([self._transcript(inputs, options)], at_once)) as progress:
            for now in progress:
                self._check_open()
                if isinstance(now, Wait):
                    yield now
                    continue
                chunk = {"delta": now.text[len(text) :], "text": now.text, "position": now.position}
                if now.done:
                    yield {**chunk, **now.result()}
                elif now.position > position:
                    yield {**chunk, "segments": now.segments[count:], "duration": inputs.duration}
                    text, count, position = now.text, len(now.segments), now.position
                    ahead = min(2 * ahead, batch_size)

    def _hearer(self, options: SpeechOptions, name: str) -> WhisperHearer:
        return WhisperHearer(Writer(self.model, self.tokenizer, self.controls, options), self.audio.log_mel, name)

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        return compare_speech(self, reference)

    def export(self, folder: str | os.PathLike[str], *, single_file: bool = False, **options: Any) -> None:
        """With `single_file`, write one .onnx file that goes from an audio file's bytes to text."""
        if not single_file:
            return super().export(folder, **options)
        from modelyard.pipelines.tasks.speech.single_file.export import export_single_file

        return export_single_file(self, folder, options)

    def _check_options(self, options: Any) -> None:
        check_language(self.controls.languages, options)
        context = Context(Writer(self.model, self.tokenizer, self.controls, options))
        if len(context.prompt) > context.room:
            warn(f"initial_prompt has {len(context.prompt):,} tokens, and only the last {context.room} fit.")

    def _transcript(self, recording: Recording, options: SpeechOptions) -> Transcript:
        writer = Writer(self.model, self.tokenizer, self.controls, options)
        listener = Listener(writer, self.audio.log_mel, recording.name)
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
