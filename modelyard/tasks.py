"""The names of tasks and of result keys, and what each built-in task promises."""

from typing import Final, NamedTuple


class Tasks:
    """Names of the built-in tasks. Any other string names a task of your own."""

    text_generation: Final = "text-generation"
    text2text_generation: Final = "text2text-generation"
    feature_extraction: Final = "feature-extraction"
    sentence_embedding: Final = "sentence-embedding"
    auto_speech_recognition: Final = "auto-speech-recognition"
    onnx_base: Final = "onnx-base"


class OutputKeys:
    """Keys of the built-in tasks' results."""

    TEXT: Final = "text"
    DELTA: Final = "delta"
    TOKEN_IDS: Final = "token_ids"
    FINISH_REASON: Final = "finish_reason"
    USAGE: Final = "usage"
    TRUNCATED: Final = "truncated"
    SEQUENCES: Final = "sequences"
    TEXT_EMBEDDING: Final = "text_embedding"
    SCORES: Final = "scores"
    LANGUAGE: Final = "language"
    SEGMENTS: Final = "segments"


class TaskSpec(NamedTuple):
    field: str  # the group of its preprocessors
    result_keys: tuple[str, ...]
    default_model: str | None


_ALIASES = {"automatic-speech-recognition": Tasks.auto_speech_recognition}

_GENERATED = (OutputKeys.TEXT, OutputKeys.TOKEN_IDS, OutputKeys.FINISH_REASON, OutputKeys.USAGE)

SPECS: Final = {
    Tasks.text_generation: TaskSpec("nlp", _GENERATED, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    Tasks.text2text_generation: TaskSpec("nlp", _GENERATED, "google/flan-t5-base"),
    Tasks.sentence_embedding: TaskSpec("nlp", (OutputKeys.TEXT_EMBEDDING,), "sentence-transformers/all-MiniLM-L6-v2"),
    Tasks.feature_extraction: TaskSpec("nlp", (OutputKeys.TEXT_EMBEDDING,), "google-t5/t5-small"),
    Tasks.auto_speech_recognition: TaskSpec(
        "audio", (OutputKeys.TEXT, OutputKeys.LANGUAGE, OutputKeys.SEGMENTS), "openai/whisper-base"
    ),
    Tasks.onnx_base: TaskSpec("default", (), None),
}


def spec_of(task: str | None) -> TaskSpec:
    """What a task promises. A plugin's task promises nothing here."""
    return SPECS.get(task or "", TaskSpec("default", (), None))


def canonical(task: str | None) -> str | None:
    """A task's own name, given that or an alias."""
    return _ALIASES.get(task or "", task)
