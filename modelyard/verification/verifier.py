"""Checks a pipeline's model by its protocol, and then runs the checks that its task declares."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.config import FolderConfig
from modelyard.errors import ConfigError
from modelyard.graphs.graph import Array
from modelyard.models import Encoder, Generator, Model, Seq2Seq, TextEncoder
from modelyard.models.adapted import merged_copy
from modelyard.models.backends.pytorch.auto_models import TransformersEncoder, torch_twin
from modelyard.models.backends.pytorch.placement import import_torch
from modelyard.models.source import open_source
from modelyard.pipelines import Check, Pipeline, Reference
from modelyard.pipelines.checks import Tolerance
from modelyard.pipelines.reference import logits_of
from modelyard.preprocessors import Preprocessor, TextPreprocessor, Tokenizer
from modelyard.preprocessors.base import steps_of
from modelyard.registry.tasks import task_named
from modelyard.tasks import Inputs
from modelyard.verification.report import TOLERANCES, Report, VerificationError

TEXTS = (
    "The ferry leaves the harbour at dawn, and by noon the islands have sunk below the horizon.",
    "Please send me the report before Friday.",
    "Water boils at a lower temperature on a mountain, because the air above it presses down less. Cooks who live "
    "high up therefore leave their rice and beans on the stove for much longer than the packet says.",
    "translate English to German: The library is closed on Sundays, but the park stays open.",
    "Thanks!",
)
MAX_RECORDINGS = 4
MAX_IMAGES = 64
_NEAR_MISS = 1e-3  # of the largest value

Outputs = Callable[[], Sequence[Array]]


def verify(
    pipe: Pipeline,
    *,
    reference: str | os.PathLike[str] | None = None,
    texts: Sequence[str] = TEXTS,
    audio: Sequence[Any] | None = None,
    images: Sequence[Any] | None = None,
) -> Report:
    """Compare a pipeline with transformers, and raise `VerificationError` if it differs by more than its precision may.

    `reference` names the source model. It is needed only for an export whose source was a local folder. For speech,
    `audio` lists recordings whose first windows are used in the place of synthetic sound. `images` does the
    same for pictures.
    """
    model, last = pipe.model, next(reversed(steps_of(pipe.preprocessor)), None)
    by_protocol = isinstance(model, Generator | TextEncoder) and isinstance(last, TextPreprocessor)
    if (
        not isinstance(model, Model)
        or model.backend_kind == "file"
        or not (by_protocol or pipe._overrides("reference_checks"))
    ):
        raise ConfigError(
            f"This {pipe.task} pipeline has no reference to be verified against. That takes a model that is built "
            "from weights, not a ready ONNX file, and a tokenizer or a task with `reference_checks`."
        )
    if isinstance(texts, str) or not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ConfigError("texts is a list of one or more texts, none of them blank.")
    hears = task_named(pipe.task).input == Inputs.AUDIO
    if audio is not None and not (hears and isinstance(audio, list | tuple) and 0 < len(audio) <= MAX_RECORDINGS):
        raise ConfigError(f"audio is a list of 1 to {MAX_RECORDINGS} recordings, for a task that reads audio.")
    sees = task_named(pipe.task).input == Inputs.IMAGE
    if images is not None and not (sees and isinstance(images, list | tuple) and 0 < len(images) <= MAX_IMAGES):
        raise ConfigError(f"images is a list of 1 to {MAX_IMAGES} images, for a task that reads images.")
    pipe._check_open()

    precision = getattr(model, "precision", "fp32")
    eight_bits = isinstance(model, Encoder) and (model.device, precision) == ("cpu", "int4")
    with merged_copy(_source_folder(model, pipe._all_steps(), reference)) as folder:
        theirs = Reference(folder, TOLERANCES["int8" if eight_bits else precision], texts, audio or images or ())
        checks = (*(_model_checks(model, last, theirs) if by_protocol else ()), *pipe.reference_checks(theirs))
    report = Report(model.repository.source, precision, model.device, theirs.tolerance, checks)
    if not report.passed:
        raise VerificationError(report)
    return report


def _model_checks(model: Any, text: Any, theirs: Reference) -> Iterator[Check]:
    real, tokenizer = [text.encode(each) for each in theirs.texts], theirs.tokenizer
    yield Check("token ids", real == tokenizer(list(theirs.texts))["input_ids"])
    if isinstance(model, TextEncoder) and model.head_suffix:
        yield from _head_checks(model, text.tokenizer, theirs)
        return
    if isinstance(model, TextEncoder):
        encoder = theirs.load(TransformersEncoder.auto_class(model.checkpoint_config) or "AutoModel")
        encoder = encoder.get_encoder() if encoder.config.is_encoder_decoder else encoder
        for name, rows in theirs.token_batches(real, model.vocabulary_size, model.max_input_tokens).items():
            expected = partial(theirs.per_token, encoder, "last_hidden_state", rows)
            yield _compare(name, partial(model, rows), expected, encoder, theirs.tolerance)
        return

    limit = min(model.max_positions, model.max_input_tokens) if isinstance(model, Seq2Seq) else model.max_positions
    for name, rows in theirs.token_batches(real, model.vocabulary_size, limit).items():
        sources: Sequence[Any] = [None] * len(rows)
        if isinstance(model, Seq2Seq):
            sources, rows = rows, [[model.start_token, *row[:-1]] for row in rows]
            module = theirs.load("AutoModelForSeq2SeqLM")
            expected = partial(theirs.per_token, module, "logits", rows, "decoder_", sources=sources)
        else:
            module = theirs.load("AutoModelForCausalLM")
            expected = partial(theirs.per_token, module, "logits", rows)
        ours = partial(logits_of, model, name, rows, sources)
        yield _compare(name, ours, expected, module, theirs.tolerance, logits=True)


def _head_checks(model: TextEncoder, tokenizer: Tokenizer, theirs: Reference) -> Iterator[Check]:
    """A head may look for the special tokens, so each row has those that belong around a text, and no others."""
    twin, (before, after) = torch_twin(model), tokenizer.frame
    headed = theirs.load(twin.auto_class(model.checkpoint_config) or "")
    real, special = [tokenizer.split(text).ids for text in theirs.texts], set(tokenizer.special_ids.values())
    room = model.max_input_tokens - len(before + after)

    def read(rows: Sequence[list[int]]) -> list[Array]:
        with theirs.running():
            return [twin.read(headed(import_torch().tensor([row])))[0].numpy() for row in rows]

    for name, batch in theirs.token_batches(real, model.vocabulary_size, room).items():
        rows = [[*before, *(token for token in row if token not in special), *after] for row in batch]
        yield _compare(name, partial(model, rows), partial(read, rows), headed, theirs.tolerance)


def _compare(
    name: str, ours: Outputs, theirs: Outputs, module: Any, tolerance: Tolerance, *, logits: bool = False
) -> Check:
    """Some models magnify rounding. After a near miss, the reference's own distance from fp64 is allowed for."""
    expected = theirs()
    check = Check.measure(name, ours, expected, tolerance, logits=logits)
    scale = max(1.0, *(float(np.abs(each).max(initial=0)) for each in expected))
    if check.passed or not 0 < (check.difference or 0) < _NEAR_MISS * scale:
        return check
    module.double()
    own = Check.compare(name, expected, theirs(), tolerance, logits=logits)
    module.float()
    difference, kl = tolerance.difference + 2 * (own.difference or 0) / scale, tolerance.kl + 4 * (own.kl or 0)
    return Check.measure(name, ours, expected, tolerance._replace(difference=difference, kl=kl), logits=logits)


def _source_folder(model: Model, steps: Sequence[Any], named: str | os.PathLike[str] | None) -> Path:
    export = FolderConfig.read(Path(model.model_dir)).export
    if named is not None:
        repository = open_source({"source": named}).repository
    elif export is None:
        return Path(model.model_dir)
    elif export.source:
        repository = open_source(export.model_dump(include={"source", "revision", "adapter"})).repository
    else:
        raise ConfigError(f"{model.model_dir} was exported from a local folder. Name that folder as the reference.")
    for part in (model, *steps):
        if isinstance(part, Model | Preprocessor):
            repository.fetch(part.files(repository))
    return repository.folder
