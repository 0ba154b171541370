"""The graph's first and last parts, each by itself."""

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from modelyard.pipelines.tasks.speech.single_file.audio import features_of, samples_of
from modelyard.pipelines.tasks.speech.single_file.script import Script
from modelyard.pipelines.tasks.speech.single_file.text import byte_alphabet, texts_of
from modelyard.preprocessors.audio.log_mel import LogMel
from tests.single_file.whispers import encoded, session_of, sound, wav


def through(part, array, dtype, rank):
    s = Script("part")
    s.model.ir_version = 10
    s.use("", 21)
    s.use("ai.onnx.contrib", 1)
    s.output("y", part(s.input("x", array.dtype, array.shape)), dtype, [f"axis{axis}" for axis in range(rank)])
    return session_of(s.model.SerializeToString()).run(None, {"x": array})[0]


@pytest.mark.parametrize(("bins", "seconds"), [(80, 30), (128, 1.3)])
def test_the_features_are_the_preprocessors(bins, seconds):
    log_mel, samples = LogMel(feature_size=bins), sound(3, seconds).astype(np.float32) / 32768
    features = through(lambda x: features_of(x, log_mel), samples[None], np.float32, 3)
    np.testing.assert_allclose(features[0], log_mel(samples), atol=2e-3)


def decoded(data):
    return through(samples_of, np.frombuffer(data, np.uint8)[None], np.float32, 2)[0]


def test_lossless_files_give_their_samples():
    samples = sound()
    for data in wav(samples), wav(samples, channels=2), encoded(samples, "flac", "flac"):
        np.testing.assert_array_equal(decoded(data), samples / 32768)


def test_a_tagged_mp3_is_decoded_and_resampled():
    tone = (np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000) * 9000).astype(np.int16)
    data = encoded(tone, "mp3", "mp3", rate=44_100, layout="stereo")
    assert data.startswith(b"ID3")
    samples = decoded(data)
    assert 16_000 <= len(samples) < 18_000
    assert np.abs(np.fft.rfft(samples[:16_000])).argmax() == 440


def test_any_bytes_become_the_text_that_python_reads_in_them():
    random = np.random.default_rng(0)
    edges = b"\0 \n\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf3\xf4\xf5\xff"
    spellings = [b"", *(bytes([byte]) for byte in edges), *(word.encode() for word in (" é", "語", "😀", "a b", "_"))]
    rows = np.vstack([np.zeros(12, np.int64), np.full(12, 2), random.integers(0, len(spellings), (1500, 12))])
    joined = [b"".join(spellings[token] for token in row) for row in rows]
    texts = through(lambda x: texts_of(x, spellings), rows, object, 1)
    assert texts.tolist() == [data.decode(errors="ignore").replace("\0", "").strip(" \n") for data in joined]


def test_the_alphabet_is_that_of_byte_level_tokenizers():
    text = "".join(map(chr, range(0x800)))
    [(spelt, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    alphabet = byte_alphabet()
    assert "".join(alphabet[byte] for byte in text.encode()) == spelt
    assert set(alphabet) == set(ByteLevel.alphabet())
