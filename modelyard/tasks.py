"""The names of tasks, of result keys and of kinds of input. Each task's own file declares the rest."""

from typing import Final, NamedTuple


class Tasks:
    """Names of the built-in tasks. Any other string names a task of your own."""

    text_generation: Final = "text-generation"
    text2text_generation: Final = "text2text-generation"
    feature_extraction: Final = "feature-extraction"
    sentence_embedding: Final = "sentence-embedding"
    text_classification: Final = "text-classification"
    token_classification: Final = "token-classification"
    text_ranking: Final = "text-ranking"
    fill_mask: Final = "fill-mask"
    zero_shot_classification: Final = "zero-shot-classification"
    question_answering: Final = "question-answering"
    text_summarization: Final = "text-summarization"
    translation: Final = "translation"
    image_classification: Final = "image-classification"
    image_feature_extraction: Final = "image-feature-extraction"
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
    LABELS: Final = "labels"
    OUTPUT: Final = "output"
    CANDIDATES: Final = "candidates"
    TRANSLATION: Final = "translation"
    IMG_EMBEDDING: Final = "img_embedding"
    LANGUAGE: Final = "language"
    SEGMENTS: Final = "segments"


class InputKind(NamedTuple):
    """What a task reads. The command line and the server treat its inputs accordingly."""

    field: str  # the group of its preprocessors
    suffixes: frozenset[str] = frozenset()
    """If it has any, an input is a file. These are looked for in a folder, and the server takes bytes, never a path."""

    over_http: str = 'A file comes as {"base64": "..."}.'


_AUDIO = "aac ac3 aif aifc aiff amr ape au caf flac m4a m4b mka mp2 mp3 mpga oga ogg opus sph w64 wav weba wma wv"
_VIDEO = "3gp avi flv m4v mkv mov mp4 mpeg mpg ogv webm wmv"
_IMAGES = "avif bmp gif heic heif j2k jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tif tiff webp"


class Inputs:
    """The kinds of input that the built-in tasks read."""

    TEXT: Final = InputKind("nlp")
    ARRAYS: Final = InputKind("arrays")
    AUDIO: Final = InputKind(
        "audio",
        frozenset(f".{suffix}" for suffix in f"{_AUDIO} {_VIDEO}".split()),
        'Audio comes as {"base64": "..."}, or as {"array": [...], "sampling_rate": N}.',
    )
    IMAGE: Final = InputKind(
        "cv",
        frozenset(f".{suffix}" for suffix in _IMAGES.split()),
        'An image comes as {"base64": "..."}, never as a path or a URL.',
    )
    UNDECLARED: Final = InputKind("default")
