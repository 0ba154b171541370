"""Runs sound through Whisper's features, encoder and decoder, here and in the reference."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from modelyard.graphs.graph import Array
from modelyard.models.backends.pytorch.placement import import_torch
from modelyard.pipelines import Check
from modelyard.pipelines.reference import Reference, logits_of
from modelyard.preprocessors.audio import RATE, Samples
from modelyard.preprocessors.base import steps_of

LEAST_DIFFERENCE = 1e-3  # logarithms of faint bands, and the encoder's huge activations, magnify fp32's rounding
_CLIP = 5 * RATE  # too short to be heard in parts
_PLAINLY = {
    "timestamps": False,
    "temperature": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "language": "en",
    "translate": False,
    "initial_prompt": None,
    "no_speech_threshold": None,
    "on_error": "raise",
}


def compare_speech(pipe: Any, reference: Reference) -> Iterator[Check]:
    """Each side works from the same samples. The decoder gets each row of a batch after a prompt, as a transcript."""
    model, log_mel, controls, torch = pipe.model, pipe.audio.log_mel, pipe.controls, import_torch()
    reference.tolerance = reference.tolerance._replace(difference=max(reference.tolerance.difference, LEAST_DIFFERENCE))
    real = [pipe.tokenizer.encode(text, add_special_tokens=False) for text in reference.texts]
    yield Check("token ids", real == reference.tokenizer(list(reference.texts), add_special_tokens=False)["input_ids"])

    size, whisper = log_mel.chunk_length * RATE, reference.load("AutoModelForSpeechSeq2Seq")
    clips = [pipe.preprocessor(each).head(size) for each in reference.files] or [hum(size)]
    clips.append(clips[0][:_CLIP])
    with reference.running():
        extract = reference.transformers.WhisperFeatureExtractor.from_pretrained(reference.folder)
        their_features = [extract(clip, sampling_rate=RATE)["input_features"][0] for clip in clips]
        their_states = [whisper.get_encoder()(torch.tensor(each[None]))[0][0].numpy() for each in their_features]
    features, exact = [log_mel(clip) for clip in clips], reference.tolerance._replace(difference=LEAST_DIFFERENCE)
    yield Check.compare("log-mel features", features, their_features, exact)

    @functools.cache
    def encoded() -> list[Array]:
        return [model.hidden_states(each) for each in features]

    def ours(name: str, rows: list[list[int]]) -> list[Array]:
        return logits_of(model, name, rows, [encoded()[place % len(clips)] for place in range(len(rows))])

    def theirs(rows: list[list[int]], first: int = 0) -> list[Array]:
        states = np.stack([their_states[(first + place) % len(clips)] for place in range(len(rows))])
        return reference.per_token(whisper, "logits", rows, "decoder_", encoder_outputs=(torch.from_numpy(states),))

    # A few frames gather attention, and any rounding moves which ones. Then the logits speak for the encoder too.
    if model.precision in ("fp32", "fp16"):
        yield reference.compare("encoder states", encoded, their_states)
    prompt = controls.prompt("en", translate=False, timestamps=False)
    for name, batch in reference.token_batches(real, model.vocabulary_size, model.max_positions).items():
        rows = [[*prompt, *controls.text_of(row)][: model.max_positions] for row in batch]
        yield reference.compare(name, functools.partial(ours, name, rows), theirs(rows), logits=True)

    def transcribes_alike() -> bool:
        """After the first, which has rules of its own, each token must be the reference's likeliest text."""
        tokens = [token for segment in pipe(clips[-1], **_PLAINLY)["segments"] for token in segment["token_ids"]][:32]
        logits = theirs([prompt + tokens], -1)[0][len(prompt) : -1]
        logits[:, list(model.generation_defaults.get("suppress_tokens", ()))] = -np.inf
        misses = (controls.only_text(logits.copy()).argmax(axis=1) != tokens[1:]).sum()
        return bool(misses <= 1 + (1 - reference.tolerance.agreement) * len(tokens))

    if len(steps_of(pipe.preprocessor)) == 1:
        yield Check.equal("transcript", transcribes_alike, True)


def hum(size: int) -> Samples:
    """The harmonics of a wavering voice, in syllables, over noise that reaches every band."""
    seconds = np.arange(size) / RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2 * seconds)) / RATE
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 25)) * np.sin(9 * seconds) ** 2
    samples: Samples = (0.1 * voice + np.random.default_rng(0).normal(0, 0.01, size)).astype(np.float32)
    return samples
