"""auto-speech-recognition, on a model that was exported as a single file."""

import os
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelyard.errors import DeviceError, InputError
from modelyard.models.choice import ONNX_TYPE
from modelyard.models.onnx_file import OnnxModel
from modelyard.pipelines import Pipeline
from modelyard.pipelines.tasks.speech.attempts import check_language
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.single_file.manifest import (
    DETECT_AND_TELL,
    Manifest,
    check_honoured,
)
from modelyard.preprocessors.audio import FRAME, RATE, Samples, Window, open_audio
from modelyard.registry import MODELS, PIPELINES, known_keys
from modelyard.runtime.devices import parse_device
from modelyard.tasks import Tasks

_LANGUAGE = re.compile(r"<\|([a-z]+)\|>")
_TIME = re.compile(r"<\|(\d+\.\d\d)\|>")


@MODELS.register_module(Tasks.auto_speech_recognition, module_name=ONNX_TYPE)
class SpeechFile(OnnxModel):
    described_as = "a model that `modelyard export --single-file` wrote"

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        if (asked := parse_device(device)) and asked.kind != "cpu":
            raise DeviceError(f"A single file runs on a CPU. For {device}, name the source checkpoint instead.")
        super().__init__(model_dir, device="cpu", **options)


@PIPELINES.register_module(Tasks.auto_speech_recognition, module_name=ONNX_TYPE)
class SpeechFilePipeline(Pipeline):
    """The audio is decoded here and handed on as WAV, so that it may have any form that the task takes."""

    Options = SpeechOptions
    model_protocol = SpeechFile

    def take_model(self) -> None:
        self.manifest = Manifest.read(self.model.metadata, self.model.path.name)
        self._plan({})

    def preprocess(self, inputs: Any, options: SpeechOptions) -> Samples:
        recording = open_audio(inputs if self.preprocessor is None else self.preprocessor(inputs), options)
        limit = min(self.manifest.seconds, options.max_duration or np.inf)
        if len(samples := recording.head(int(limit * RATE) + 1)) > limit * RATE:
            advice = "" if limit == options.max_duration else " A single file hears no more: use the source checkpoint."
            raise InputError(f"{recording.name} is longer than the limit of {limit:g} seconds.{advice}")
        return samples

    def forward(self, inputs: Samples, options: SpeechOptions) -> dict[str, Any]:
        language = options.language if self.manifest.languages else "en"
        rest, segments = Window(options.offset, inputs), []
        while len(rest.samples) >= FRAME and (sounding := rest.sounding()).any():
            text = self._recognise(rest.samples, language, options)
            if language is None and (told := _LANGUAGE.match(text)):
                language, text = told[1], text[told.end() :]
            spans = list(_spans(text, len(rest.samples)))
            segments += [
                (rest.part(start, end), words)
                for start, end, words in spans
                if words.strip() and sounding[start // FRAME : -(-end // FRAME)].any()
            ]
            # By opening a segment and leaving it empty, the model says that there is more.
            reached, _, last = spans[-1]
            if last or not text.endswith("|>") or spans[-2][2] or not RATE <= reached <= len(rest.samples) - RATE // 2:
                break
            rest = rest.part(reached)
        return {
            "text": "".join(words.rstrip() for _, words in segments).strip(),
            "language": language,
            "duration": (options.offset + len(inputs)) / RATE,
            "segments": [
                {"start": part.start, "end": part.end, "text": words.strip(), "language": language}
                for part, words in segments
            ],
        }

    def stream(self, inputs: Samples, options: SpeechOptions) -> Iterator[dict[str, Any]]:
        result = self.forward(inputs, options)
        yield {**result, "delta": result["text"], "position": result["duration"]}

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.manifest.options

    def _check_options(self, options: Any) -> None:
        check_honoured(options.model_dump(exclude_unset=True))
        check_language(self.manifest.languages, options)

    def _recognise(self, samples: Samples, language: str | None, options: SpeechOptions) -> str:
        feeds = {
            "audio_stream": np.frombuffer(_wav(samples), np.uint8)[None],
            "decoder_input_ids": [self.manifest.prompt(language, translate=options.translate, unknown=DETECT_AND_TELL)],
            "num_beams": [options.num_beams],
            "repetition_penalty": [options.repetition_penalty],
            "logits_processor": [int(options.timestamps)],
        }
        return str(self.model(feeds)["text"][0])


def _spans(text: str, size: int) -> Iterator[tuple[int, int, str]]:
    """What stands before, between and after the timestamps, with its start and end in samples."""
    parts = _TIME.split(text)
    times = [min(round(float(time) * RATE), size) for time in parts[1::2]]
    return zip([0, *times], [*times, size], parts[::2], strict=True)


def _wav(samples: Samples) -> bytes:
    """Mono 32-bit floats, so that nothing is rounded."""
    data = samples.astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, RATE, 4 * RATE, 4, 32)
    return b"RIFF" + struct.pack("<I", 36 + len(data)) + b"WAVE" + form + b"data" + struct.pack("<I", len(data)) + data
