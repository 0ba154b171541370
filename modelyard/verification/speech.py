"""Runs sound through Whisper's features, encoder and decoder, here and in the reference."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modelyard.graphs.graph import Array
from modelyard.pipelines.tasks.speech.recognition import SpeechRecognitionPipeline
from modelyard.preprocessors.audio.log_mel import RATE, Samples
from modelyard.preprocessors.audio.signals import Recording
from modelyard.verification.references import Reference
from modelyard.verification.report import TOLERANCES, Check, Tolerance

LEAST_DIFFERENCE = 1e-3  # logarithms of faint bands, and the encoder's huge activations, magnify fp32's rounding


def for_speech(tolerance: Tolerance) -> Tolerance:
    return tolerance._replace(difference=max(tolerance.difference, LEAST_DIFFERENCE))


def compare_speech(
    pipe: SpeechRecognitionPipeline,
    theirs: Reference,
    audio: Sequence[Any] | None,
    batches: dict[str, list[list[int]]],
    tolerance: Tolerance,
) -> Iterator[Check]:
    """Each side works from the same samples. The decoder gets each row of a batch after a prompt, as a transcript."""
    model, log_mel = pipe.model, pipe.audio.log_mel
    size = log_mel.chunk_length * RATE
    clips = [_first_window(pipe.preprocessor(each), size) for each in audio] if audio else [_hum(size), _hum(size // 7)]
    features, their_features = [log_mel(clip) for clip in clips], theirs.audio_features(clips)
    yield Check.compare("log-mel features", features, their_features, for_speech(TOLERANCES["fp32"]))

    @functools.cache
    def encoded() -> list[Array]:
        return [model.hidden_states(each) for each in features]

    def logits(rows: list[list[int]], heard: list[int]) -> list[Array]:
        return list(model.batch_logits(rows, [encoded()[clip] for clip in heard]))

    reference = theirs.load("AutoModelForSpeechSeq2Seq")
    their_states = theirs.audio_states(reference, their_features)
    # A few frames gather attention, and any rounding moves which ones. Then the logits speak for the encoder too.
    if model.precision in ("fp32", "fp16"):
        yield Check.measure("encoder states", encoded, their_states, tolerance)
    prompt = pipe.controls.prompt("en", translate=False, timestamps=False)
    for name, batch in batches.items():
        rows = [[*prompt, *pipe.controls.text_of(row)][: model.max_positions] for row in batch]
        heard = [place % len(clips) for place in range(len(rows))]
        expected = theirs.audio_logits(reference, rows, [their_states[clip] for clip in heard])
        yield Check.measure(name, functools.partial(logits, rows, heard), expected, tolerance, logits=True)


def _first_window(recording: Recording, size: int) -> Samples:
    samples = np.zeros(0, np.float32)
    with contextlib.closing(recording.blocks) as blocks:
        while len(samples) < size and (block := next(blocks, None)) is not None:
            samples = np.concatenate([samples, block])
    return samples[:size]


def _hum(size: int) -> Samples:
    """The harmonics of a wavering voice, in syllables, over noise that reaches every band."""
    seconds = np.arange(size) / RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2 * seconds)) / RATE
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 25)) * np.sin(9 * seconds) ** 2
    samples: Samples = (0.1 * voice + np.random.default_rng(0).normal(0, 0.01, size)).astype(np.float32)
    return samples
