"""The file in a bare ONNX Runtime session, against transformers."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from transformers import GenerationMixin, WhisperFeatureExtractor, WhisperTimeStampLogitsProcessor

from tests.single_file.whispers import (
    CODES,
    END,
    ID,
    POSITIONS,
    SIZE,
    SUPPRESSED,
    SUPPRESSED_FIRST,
    encoded,
    run,
    sound,
    spell,
    wav,
)

START, NO_TIMES = ID["startoftranscript"], ID["notimestamps"]
GERMAN = [START, ID["de"], ID["transcribe"], NO_TIMES]


def features(model, samples):
    extractor = WhisperFeatureExtractor.from_pretrained(model.source)
    return extractor(samples / 32768, sampling_rate=16_000, return_tensors="pt").input_features


def expected(model, samples, decoder_input_ids, logits_processor=0, vocab_mask=(), prefix_vocab_mask=((),), **options):
    prompt = [token for token in decoder_input_ids[0] if not (logits_processor and token == NO_TIMES)]
    ids = SimpleNamespace(no_timestamps_token_id=NO_TIMES, eos_token_id=END, max_initial_timestamp_index=5)
    sequences = GenerationMixin.generate(
        model.reference,
        features(model, samples),
        decoder_input_ids=torch.tensor([prompt]),
        logits_processor=[WhisperTimeStampLogitsProcessor(ids, len(prompt))] * logits_processor,
        suppress_tokens=[*SUPPRESSED, *np.flatnonzero(np.equal(vocab_mask, 0)).tolist()],
        begin_suppress_tokens=[*SUPPRESSED_FIRST, *np.flatnonzero(np.equal(prefix_vocab_mask[0], 0)).tolist()],
        **{"max_length": POSITIONS, "early_stopping": options.get("num_beams", 1) > 1, **options},
    )
    return [spell(row[len(prompt) :], times=bool(logits_processor)) for row in sequences.tolist()]


def test_the_signature(multilingual):
    onnx.checker.check_model(multilingual.path)
    session = multilingual.session
    numbers = ["max_length", "min_length", "num_beams", "num_return_sequences", "logits_processor"]
    assert [(port.name, port.type, port.shape) for port in [*session.get_inputs(), *session.get_outputs()]] == [
        ("audio_stream", "tensor(uint8)", [1, "bytes"]),
        ("text", "tensor(string)", ["num_return_sequences"]),
    ]
    assert {port.name: (port.type, port.shape) for port in session.get_overridable_initializers()} == {
        **dict.fromkeys(numbers, ("tensor(int32)", [1])),
        **dict.fromkeys(["length_penalty", "repetition_penalty"], ("tensor(float)", [1])),
        "decoder_input_ids": ("tensor(int32)", [1, "length"]),
        "vocab_mask": ("tensor(int32)", [SIZE]),
        "prefix_vocab_mask": ("tensor(int32)", [1, SIZE]),
    }
    assert session.get_modelmeta().custom_metadata_map["modelyard.format_version"] == "1"


FEW = (np.arange(SIZE) % 7 == END % 7).astype(int)


@pytest.mark.parametrize(
    ("common", "changed"),
    [
        ({}, {"max_length": 6}),
        ({}, {"min_length": POSITIONS}),
        ({"min_length": 30}, {"num_beams": 4}),
        ({"num_beams": 4}, {"num_return_sequences": 3}),
        ({"num_beams": 4, "num_return_sequences": 4}, {"length_penalty": 3.0}),
        ({"min_length": 30}, {"repetition_penalty": 1.7}),
        ({"min_length": 30, "num_beams": 3}, {"repetition_penalty": 1.7}),
        ({}, {"decoder_input_ids": [[ID["startofprev"], 270, 280, START, ID["fr"], ID["translate"], NO_TIMES]]}),
        ({}, {"vocab_mask": FEW}),
        ({}, {"prefix_vocab_mask": [FEW]}),
        ({}, {"logits_processor": 1}),
        ({"num_beams": 3}, {"logits_processor": 1}),
    ],
    ids=lambda inputs: "+".join(inputs),
)
def test_each_input_changes_the_text_as_it_does_in_transformers(multilingual, common, changed):
    samples, common = sound(), {"decoder_input_ids": [GERMAN], **common}
    texts = run(multilingual.session, wav(samples), **common | changed)
    assert texts == expected(multilingual, samples, **common | changed)
    assert texts != run(multilingual.session, wav(samples), **common)


@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_inputs_gives_what_transformers_does(multilingual, english, seed):
    random = np.random.default_rng(seed)
    model, prompt = (multilingual, GERMAN) if seed % 2 else (english, [START, NO_TIMES])
    beams, longest = int(random.integers(1, 6)), int(random.integers(8, POSITIONS + 1))
    inputs = {
        "decoder_input_ids": [[ID["startofprev"], *random.integers(0, END, 2).tolist()] * (seed % 3 == 0) + prompt],
        "max_length": longest,
        "min_length": int(random.integers(0, longest)),
        "num_beams": beams,
        "num_return_sequences": int(random.integers(1, beams + 1)),
        "length_penalty": float(random.uniform(-1, 2)) if beams > 1 else 1.0,
        "repetition_penalty": float(random.uniform(0.8, 1.5)),
        "vocab_mask": (random.random(SIZE) < 0.9) | (np.arange(SIZE) >= END),
        "prefix_vocab_mask": [(random.random(SIZE) < 0.5) | (np.arange(SIZE) >= END)],
        "logits_processor": int(random.integers(2)),
    }
    samples = sound(seed, random.uniform(0.1, 2))
    assert run(model.session, wav(samples), **inputs) == expected(model, samples, **inputs)


@pytest.mark.parametrize("seed", range(3))
def test_the_language_is_detected(multilingual, seed):
    samples = sound(seed)
    logits = multilingual.reference(features(multilingual, samples), decoder_input_ids=torch.tensor([[START]])).logits
    code = max(CODES, key=lambda code: logits[0, 0, ID[code]])
    [text] = expected(multilingual, samples, [[START, ID[code], *GERMAN[2:]]])
    assert run(multilingual.session, wav(samples)) == [text]

    # Masks and penalties are for the text alone.
    inputs = {"vocab_mask": np.arange(SIZE) != ID[code], "num_beams": 2, "num_return_sequences": 2, "min_length": 9}
    texts = expected(multilingual, samples, [[START, ID[code], *GERMAN[2:]]], **inputs)
    told = run(multilingual.session, wav(samples), decoder_input_ids=[[START, -2, *GERMAN[2:]]], **inputs)
    assert [each.removeprefix(f"<|{code}|>").strip() for each in told] == texts


def test_an_english_model_has_no_language_in_its_prompt(english):
    assert run(english.session, wav(sound())) == expected(english, sound(), [[START, NO_TIMES]])
    with pytest.raises(Exception, match="Refused: decoder_input_ids must be from 0"):
        run(english.session, wav(sound()), decoder_input_ids=[[START, -1]])


@pytest.mark.parametrize("seconds", [0, 2])
def test_the_shortest_and_longest_audio(english, seconds):
    samples = sound(1, seconds)
    assert run(english.session, wav(samples)) == expected(english, samples, [[START, NO_TIMES]])


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ({"max_length": POSITIONS + 1}, "max_length must be from 2 to 40"),
        ({"max_length": 4}, "max_length leaves no room"),
        ({"max_length": 10, "min_length": 11}, "min_length is more"),
        ({"min_length": -1}, "min_length must"),
        ({"num_beams": 0}, "num_beams must"),
        ({"num_beams": 10**9}, "num_beams must"),
        ({"num_return_sequences": 2}, "num_return_sequences is more"),
        ({"length_penalty": np.nan}, "length_penalty must"),
        ({"repetition_penalty": 0}, "repetition_penalty must"),
        ({"logits_processor": 2}, "logits_processor must"),
        ({"decoder_input_ids": [[START, SIZE]]}, "decoder_input_ids must"),
        ({"decoder_input_ids": [[-3]]}, "decoder_input_ids must"),
        ({"decoder_input_ids": [[]]}, "decoder_input_ids is empty"),
        ({"vocab_mask": np.zeros(SIZE)}, "too few sequences"),
        ({"vocab_mask": np.arange(SIZE) == 70, "num_beams": 2, "num_return_sequences": 2}, "too few sequences"),
    ],
)
def test_a_wrong_input_is_named(multilingual, inputs, problem):
    with pytest.raises(Exception, match=f"Refused: {problem}"):
        run(multilingual.session, wav(sound()), **inputs)


@pytest.mark.parametrize(
    ("audio", "problem"),
    [
        (lambda: b"", "too short"),
        (lambda: b"RIF", "too short"),
        (lambda: b"ID3\4\0\0\x7f\x7f\x7f\x7f" + bytes(99), "too short"),
        (lambda: b"Not audio at all. " * 9, "Cannot detect audio stream format"),
        (lambda: wav(sound(0, 2 + 1 / 16_000)), "longer than 2 seconds"),
        (lambda: wav(sound(0, 0.2), channels=6), "more than two channels"),
        (lambda: encoded(sound(0, 0.2), "flac", "flac", layout="5.1"), "more than two channels"),
        (lambda: wav(sound(0, 0.2), rate=8000), "only down-sampling"),
    ],
)
def test_audio_that_would_be_misheard_is_refused(english, audio, problem):
    with pytest.raises(Exception, match=problem):
        run(english.session, audio())
