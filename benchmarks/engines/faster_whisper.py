"""faster-whisper, set to decode as modelyard does by default: greedily, with timestamps, and carrying no text."""

from pathlib import Path

from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel

from benchmarks.engines.checkpoints import converted

SETTINGS = {"language": "en", "beam_size": 1, "without_timestamps": False, "condition_on_previous_text": False}


def _folder(model: str) -> str:
    def convert(folder: Path) -> None:
        converter = TransformersConverter(model, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(str(folder), quantization="float32")

    return str(converted(model, "ctranslate2", "float32", convert))


class Transcriber:
    """The batched mode finds its windows with a voice detector, takes eight at a time, and never tries one again."""

    def __init__(self, model: str, threads: int, precision: str, batched: bool = False) -> None:
        whisper = WhisperModel(_folder(model), device="cpu", compute_type=precision, cpu_threads=threads)
        self._transcribe = (BatchedInferencePipeline(whisper) if batched else whisper).transcribe

    def transcribe(self, paths: list[str], settings: dict[str, object] | None = None) -> list[str]:
        settings = SETTINGS | (settings or {})
        return ["".join(segment.text for segment in self._transcribe(path, **settings)[0]) for path in paths]
