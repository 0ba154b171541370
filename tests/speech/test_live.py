"""Live recognition, with a model that hears beeps as words, and with whisper-tiny."""

import asyncio
import itertools
import os
import random
import threading

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, InputError, ModelyardWarning
from modelyard.pipelines.tasks.speech.live import Hearer
from modelyard.pipelines.tasks.speech.sentences import Heard
from modelyard.preprocessors.audio import backlog, open_audio
from tests.speech.feeding import assert_final, in_step, uneven
from tests.speech.scripted import Hearing, beeps, words
from tests.speech.sounds import FORMS, RATE, babble, decoded, encoded, noise, silence, speech
from tests.speech.test_whisper_real import MODEL, SAID, plain


class Beeps(Hearer):
    """It mishears a word that is cut off, as a real model does, and never twice in the same way."""

    size, context = 30 * RATE, 5.0

    def __init__(self):
        self.sizes, self.most_words = [], None

    def words_after(self, window, final):
        self.sizes.append(len(window.samples))
        found = []
        for first, stop, text in Hearing(window.samples, []).beeps:
            start, end = window.start + first / 50, window.start + stop / 50
            if not final or start + end > 2 * final[-1].end:
                found.append(Heard(text if end - start > 0.55 else f" cut{len(self.sizes)}", [0], start, end, 1, 0, 0))
        return found[: self.most_words]

    def has_room(self, final):
        return len(final) < 15


@pytest.fixture
def hearer():
    return Beeps()


@pytest.fixture
def live(full_length, hearer, monkeypatch):
    monkeypatch.setattr(full_length, "_hearer", lambda *_: hearer)
    return lambda blocks, **options: full_length.stream_generate(blocks, live=True, **options)


def talk(seed, count=40):
    rng = random.Random(seed)
    parts = [(beeps([n], rng.choice([0.7, 0.8, 1.1])), silence(rng.choice([0, 0, 0, 0, 2, 9]))) for n in range(count)]
    return np.concatenate([silence(rng.random() * 3), *itertools.chain(*parts)])


@pytest.mark.parametrize(("seed", "seconds"), list(enumerate([1, 1, 1.37, 4.1, 13, 29])))
def test_every_word_comes_once_however_the_audio_arrives(live, seed, seconds):
    samples = talk(seed)
    chunks = in_step(live, samples, seconds)
    assert chunks[-1]["text"] == words(range(40))
    assert chunks[-1]["duration"] == len(samples) / RATE
    assert_final(chunks)


def test_a_word_is_pending_and_then_final_within_seconds(live):
    chunks = in_step(live, beeps(range(12)))
    assert [(chunk["delta"], chunk["pending"]) for chunk in chunks[:3]] == [("", "0"), ("0", " 1"), (" 1", " 2")]


def test_the_work_of_a_step_does_not_grow(live, hearer):
    assert in_step(live, beeps(range(200), 0.8))[-1]["text"] == words(range(200))
    assert max(hearer.sizes) <= 8 * RATE


@pytest.mark.parametrize(("most_words", "count"), [(1, 8), (3, 10), (7, 8), (7, 10), (20, 21)])
@pytest.mark.parametrize("breaks", [False, True])
def test_the_last_word_is_heard_wherever_the_model_stops(live, hearer, most_words, count, breaks):
    hearer.most_words, hearer.breaks_after = most_words, lambda word: breaks
    assert in_step(live, beeps(range(count), every=0.8), 30)[-1]["text"] == words(range(count))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_short_sound_at_the_end_is_not_heard_by_itself(live, hearer, monkeypatch, breaks):
    """Given a cough and no words before it, a real model invents some."""
    hearer.breaks_after = lambda word: breaks
    hear, invented = hearer.words_after, [Heard(" Bye.", [0], 5, 5.3, 1, 0, 0)]
    monkeypatch.setattr(hearer, "words_after", lambda window, final: hear(window, final) or invented * (not final))
    samples = np.concatenate([beeps(range(5)), noise(0.3, 0.04), silence(0.5)])
    assert in_step(live, samples, 30)[-1]["text"] == words(range(5))
    assert len(hearer.sizes) == 2


@pytest.mark.parametrize("most_words", [None, 7, 3])
@pytest.mark.parametrize("seed", range(8))
def test_no_word_is_lost_whenever_the_machine_falls_behind(live, hearer, most_words, seed):
    hearer.most_words = most_words
    chunks = in_step(live, beeps(range(40)), uneven(seed))
    assert chunks[-1]["text"] == words(range(40))
    assert_final(chunks)


def test_a_machine_that_is_behind_takes_long_steps(live):
    assert len(in_step(live, beeps(range(200)), 200)) <= 10


def test_a_hearing_takes_all_that_has_come_and_fits():
    read = threading.Event()

    def blocks():
        yield from np.array_split(silence(40), 9)
        read.set()

    waiting = backlog.Backlog(blocks())
    assert read.wait(60)
    assert [len(waiting.take(RATE, 30 * RATE)[0]) / RATE for _ in range(2)] == [30, 10]


@pytest.mark.parametrize("most_words", [None, 7])
def test_nothing_is_lost_past_the_backlog_s_limit(live, hearer, monkeypatch, most_words):
    monkeypatch.setattr(backlog, "MOST_SECONDS", 60)
    hearer.most_words = most_words
    chunks = list(live(np.array_split(beeps(range(200)), 333)))
    assert chunks[-1]["text"] == words(range(200))
    assert_final(chunks)


def test_the_source_is_read_while_the_caller_is_busy(live):
    drained = threading.Event()

    def blocks():
        yield from np.array_split(beeps(range(100)), 1000)
        drained.set()

    next(chunks := live(blocks()))
    assert drained.wait(60)
    chunks.close()


def test_silence_never_reaches_the_model(live, hearer):
    chunks = in_step(live, silence(90), 3)
    assert (chunks[-1]["text"], chunks[-1]["duration"], hearer.sizes) == ("", 90, [])
    assert [(chunk["text"], chunk["duration"]) for chunk in live([])] == [("", 0)]


def test_a_source_that_fails_first_gives_its_text(live):
    def blocks():
        yield beeps(range(5))
        raise OSError("unplugged")

    chunks = []
    with pytest.raises(OSError, match="unplugged"):
        chunks.extend(live(blocks()))
    assert chunks[-1]["text"] == words(range(5))


def test_a_range_keeps_the_clock_and_ends_an_endless_source(live):
    *_, last = live((beeps([n % 400]) for n in itertools.count()), start=3, end=6, timestamps="word")
    found = [(word["word"], word["start"]) for segment in last["segments"] for word in segment["words"]]
    assert (found, last["duration"]) == ([("3", 3), ("4", 4), ("5", 5)], 6)


def test_max_duration_ends_an_endless_source(live):
    with pytest.raises(InputError, match="limit of 20 seconds"):
        list(live(itertools.repeat(silence(1)), max_duration=20))


def test_cancelling_does_not_wait_for_a_source_that_has_stalled(live, full_length):
    released = threading.Event()

    def blocks():
        yield beeps([1])
        released.wait(60)

    async def listen():
        chunks = full_length.astream_generate(blocks(), live=True)
        assert (await anext(chunks))["pending"] == "1"
        before = {thread for thread in threading.enumerate() if thread.name == "modelyard worker"}
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(chunks), 0.05)
        return before

    threads = asyncio.run(listen())
    assert threads
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
    released.set()


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([b"\0\0" * 100], "numpy.frombuffer"),
        (["a.wav"], "A block of live audio is .* not str"),
        ([0.1, 0.2], "not float"),
        ([np.full(100, np.nan)], "not finite"),
        ([{"array": np.zeros(100), "sampling_rate": 3}], "sampling_rate must be"),
        (b"\1\0" * 9000, "not audio or video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_block_is_explained(live, blocks, message):
    with pytest.raises(InputError, match=message):
        list(live(blocks))


def test_live_is_true_or_false(full_length):
    with pytest.raises(ConfigError, match="'live' is 'no'"):
        full_length.stream_generate(silence(1), live="no")


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_blocks_of_any_size_give_the_samples_of_the_whole(rate):
    """They share one buffer, as a sound card's do."""
    rng = np.random.default_rng(rate)
    samples = (np.stack([babble(3), babble(3) / 2], axis=1) * 2**14).astype(np.int16)
    cuts, buffer = np.sort([500, 500, 501, 503, *rng.integers(600, len(samples), 20)]), np.empty_like(samples)

    def blocks():
        for block in np.split(samples, cuts):
            buffer[: len(block)] = block
            yield {"array": buffer[: len(block)], "sampling_rate": rate}

    np.testing.assert_allclose(decoded(blocks()), decoded({"array": samples, "sampling_rate": rate}), atol=1e-6)


@pytest.mark.parametrize("name", ["16-bit.wav", "24-bit.wav", "float.wav", "a.au", "a.flac", "a.mp3", "a.opus"])
def test_a_pipe_gives_its_samples_without_waiting_for_more(name):
    content, (reading, writing) = encoded(babble(12), FORMS[name], live=True), os.pipe()
    heard = threading.Event()

    def write():
        with os.fdopen(writing, "wb") as file:
            file.write(content[: len(content) // 4])
            file.flush()
            waits.append(heard.wait(15))

    waits, count = [], 0
    (writer := threading.Thread(target=write)).start()
    with os.fdopen(reading, "rb") as file:
        blocks = open_audio(file).blocks
        while count < 1.9 * RATE:
            count += len(next(blocks))
        heard.set()
        file.read()
        writer.join()
        blocks.close()
    assert waits == [True]


@pytest.fixture(scope="module")
def pipe():
    with build_pipeline("auto-speech-recognition", MODEL, device="cpu", threads=1, seed=0) as built:
        yield built


@pytest.mark.real
class TestWhisper:
    def listen(self, pipe, samples, seconds=1, **options):
        chunks = in_step(lambda blocks: pipe.stream_generate(blocks, live=True, **options), samples, seconds)
        assert_final(chunks)
        return chunks

    def test_words_are_final_soon_and_keep_their_times(self, pipe):
        samples = np.concatenate([silence(3), speech(), noise(4, 0.001)])
        chunks = self.listen(pipe, samples, timestamps="word")
        assert (plain(chunks[-1]["text"]), chunks[-1]["language"]) == (SAID, "en")
        found, whole = (
            np.array([word["end"] for segment in result["segments"] for word in segment["words"]])
            for result in (chunks[-1], pipe(samples, timestamps="word"))
        )
        assert np.median(abs(found - whole)) < 0.1
        assert np.median([chunk["position"] for chunk in chunks for _ in chunk["delta"].split()] - whole) < 2.2

    def test_a_backlog_of_several_windows(self, pipe):
        *_, last = self.listen(pipe, np.tile(np.concatenate([speech(), silence(12)]), 3), 100)
        greetings = plain(last["text"]).split(SAID.removeprefix("hello "))  # which this model may mishear
        assert [0 < len(each.split()) <= 2 for each in greetings] == [True, True, True, False]
        assert not greetings[-1]
        assert set(SAID.split()[1:]).isdisjoint(" ".join(greetings).split())  # as a word doubled at a cut would be

    @pytest.mark.large
    def test_no_word_is_made_of_the_noise_at_the_end(self, test_data):
        samples = decoded(test_data / "speech/fleurs/fleurs-en-001.ogg")
        with build_pipeline("auto-speech-recognition", "openai/whisper-base", device="cpu", precision="int8") as pipe:
            assert self.listen(pipe, samples, 30, multilingual=True)[-1]["text"].endswith("of a sentence.")

    def test_a_change_of_language_is_followed_or_warned_of(self, pipe, test_data):
        samples = np.concatenate([speech(), decoded(test_data / "speech/fleurs/fleurs-de-001.ogg")])
        segments = self.listen(pipe, samples, 2, multilingual=True)[-1]["segments"]
        assert [code for code, _ in itertools.groupby(segment["language"] for segment in segments)] == ["en", "de"]
        assert plain(" ".join(each["text"] for each in segments if each["language"] == "en")) == SAID
        with pytest.warns(ModelyardWarning, match="German.*multilingual=True") as caught:
            self.listen(pipe, samples, 2, temperature=0)
        assert len(caught) == 1
