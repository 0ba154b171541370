"""Runs random batches and real text through a pipeline's model and through the reference."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.config import FolderConfig
from modelyard.errors import ConfigError
from modelyard.graphs.graph import Array
from modelyard.hub import open_repository
from modelyard.models import EncoderDecoderModel, EncoderModel, Model
from modelyard.models.backends.onnx.graph_generator import GeneratingModel
from modelyard.models.backends.pytorch.auto_models import (
    TransformersEncoder,
    TransformersGenerator,
    TransformersSeq2Seq,
)
from modelyard.pipelines import Pipeline
from modelyard.pipelines.tasks.sentence_embedding import SentenceEmbeddingPipeline
from modelyard.pipelines.tasks.speech.recognition import SpeechRecognitionPipeline
from modelyard.preprocessors import Preprocessor, TextPreprocessor
from modelyard.preprocessors.audio.preprocessor import AudioPreprocessor
from modelyard.preprocessors.base import steps_of
from modelyard.verification.references import Reference, Rows
from modelyard.verification.report import TOLERANCES, Check, Report, Tolerance, VerificationError
from modelyard.verification.speech import compare_speech, for_speech

TEXTS = (
    "The ferry leaves the harbour at dawn, and by noon the islands have sunk below the horizon.",
    "Please send me the report before Friday.",
    "Water boils at a lower temperature on a mountain, because the air above it presses down less. Cooks who live "
    "high up therefore leave their rice and beans on the stove for much longer than the packet says.",
    "translate English to German: The library is closed on Sundays, but the park stays open.",
    "Thanks!",
)
RANDOM_LENGTHS = (1, 7, 33, 140)  # the last is past the distances that T5 tells apart
_SENTENCE_OPTIONS = ("prompt", "prompt_name", "truncate_dim", "normalize_embeddings")

Encoder = EncoderModel | TransformersEncoder
Generator = GeneratingModel | TransformersGenerator
Seq2Seq = EncoderDecoderModel | TransformersSeq2Seq


def verify(
    pipe: Pipeline,
    *,
    reference: str | os.PathLike[str] | None = None,
    texts: Sequence[str] = TEXTS,
    audio: Sequence[Any] | None = None,
) -> Report:
    """Compare a pipeline with transformers, and raise `VerificationError` if it differs by more than its precision may.

    `reference` names the source model. It is needed only for an export whose source was a local folder. For speech,
    `audio` lists recordings whose first windows are used in the place of synthetic sound.
    """
    model, steps = pipe.model, steps_of(pipe.preprocessor)
    last, hears = steps[-1] if steps else None, isinstance(pipe, SpeechRecognitionPipeline)
    if not isinstance(model, Generator | Encoder) or not isinstance(last, TextPreprocessor | AudioPreprocessor):
        raise ConfigError(
            f"This {pipe.task} pipeline has no reference to be verified against. That takes a tokenizer or audio "
            "preprocessor, and a model that is built from weights and runs in one process: not a ready ONNX file."
        )
    if isinstance(texts, str) or not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ConfigError("texts is a list of one or more texts, none of them blank.")
    if audio is not None and not (hears and isinstance(audio, list | tuple) and 0 < len(audio) <= len(RANDOM_LENGTHS)):
        raise ConfigError(f"audio is a list of 1 to {len(RANDOM_LENGTHS)} recordings, for speech recognition alone.")
    pipe._check_open()
    theirs = Reference(_source_folder(model, last, reference))
    eight_bits = isinstance(model, Encoder) and (model.device, model.precision) == ("cpu", "int4")
    tolerance = TOLERANCES["int8" if eight_bits else model.precision]

    if isinstance(last, TextPreprocessor):
        real = [last.encode(text) for text in texts]
    else:  # the special tokens of a transcript come from its prompt
        real = [last.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    checks = [Check("token ids", real == theirs.token_ids(texts, add_special_tokens=not hears))]
    random = np.random.default_rng(0)
    limit = min(getattr(model, name) for name in ("max_input_tokens", "max_positions") if hasattr(model, name))
    batches = {
        "random padded batch": [
            random.integers(model.vocabulary_size, size=n).tolist()[:limit] for n in RANDOM_LENGTHS
        ],
        "real text": [row[:limit] for row in real if row],
    }
    if isinstance(pipe, SpeechRecognitionPipeline):
        tolerance = for_speech(tolerance)
        checks += compare_speech(pipe, theirs, audio, batches, tolerance)
    else:
        checks += _compare_graphs(model, theirs, batches, tolerance)
    if isinstance(pipe, SentenceEmbeddingPipeline) and len(steps) == 1:
        checks.append(_compare_vectors(pipe, theirs, list(texts), tolerance))

    report = Report(model.repository.source, model.precision, model.device, tolerance, tuple(checks))
    if not report.passed:
        raise VerificationError(report)
    return report


def _compare_graphs(
    model: Generator | Encoder, theirs: Reference, batches: dict[str, list[list[int]]], tolerance: Tolerance
) -> Iterator[Check]:
    if isinstance(model, Encoder):
        encoder = theirs.load(TransformersEncoder.auto_class(model.checkpoint_config) or "AutoModel")
        for name, rows in batches.items():
            yield Check.measure(name, partial(model, rows), theirs.hidden_states(encoder, rows), tolerance)
        return

    generator = theirs.load("AutoModelForSeq2SeqLM" if isinstance(model, Seq2Seq) else "AutoModelForCausalLM")
    for name, rows in batches.items():
        sources: Rows | None = None
        if isinstance(model, Seq2Seq):
            sources, rows = rows, [[model.start_token, *row[:-1]] for row in rows]
        ours = partial(model.batch_logits, rows, sources or [None] * len(rows))
        expected = theirs.logits(generator, rows, sources)
        yield Check.measure(name, ours, expected, tolerance, logits=True)


def _compare_vectors(pipe: Pipeline, theirs: Reference, texts: list[str], tolerance: Tolerance) -> Check:
    def ours() -> list[Array]:
        results = pipe(texts, truncation=True, max_input_tokens=None, on_error="raise")
        return [result["text_embedding"] for result in results]

    options = {key: value for key, value in pipe.config["pipeline"].items() if key in _SENTENCE_OPTIONS}
    return Check.measure("sentence vectors", ours, theirs.sentence_vectors(texts, **options), tolerance)


def _source_folder(model: Model, preprocessor: Preprocessor, named: str | os.PathLike[str] | None) -> Path:
    export = FolderConfig.read(Path(model.model_dir)).export
    if named is not None:
        repository = open_repository(named)
    elif export is None:
        return Path(model.model_dir)
    elif export.source:
        repository = open_repository(export.source, revision=export.revision)
    else:
        raise ConfigError(f"{model.model_dir} was exported from a local folder. Name that folder as the reference.")
    repository.fetch([*model.files(repository), *preprocessor.files(repository)])
    return repository.folder
