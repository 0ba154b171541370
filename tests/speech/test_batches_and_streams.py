import collections
import io
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from modelyard.errors import InputError, ModelyardWarning
from tests.speech.scripted import beeps, words
from tests.speech.sounds import FORMS, RATE, Pipe, encoded, silence

WAV = FORMS["16-bit.wav"]
FILES = [range(70), range(100, 102), range(200, 240), range(300, 301), range(400, 405)]


@pytest.fixture(scope="module")
def five_minutes():
    return encoded(beeps(range(300)), WAV)


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_windows_of_different_files_share_batches(scripted, script, batch_size):
    results = scripted([beeps(numbers) for numbers in FILES], language="en", batch_size=batch_size)
    assert [result["text"] for result in results] == [words(numbers) for numbers in FILES]
    assert script.most_windows == batch_size


def test_each_file_has_its_own_language(scripted, script):
    script.language = lambda samples: "de" if len(samples) > 1.5 * RATE else "es"
    assert [result["language"] for result in scripted([beeps([0]), beeps([0, 1]), silence(1)])] == ["es", "de", None]


def test_threads_get_their_own_results(scripted):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(scripted, map(beeps, FILES * 2)))
    assert [result["text"] for result in results] == [words(numbers) for numbers in FILES * 2]


def test_an_iterator_is_read_as_it_is_needed(scripted):
    numbers = itertools.count()
    results = scripted((beeps([number]) for number in numbers), batch_size=2)
    assert [result["text"] for result in itertools.islice(results, 3)] == ["0", "1", "2"]
    assert next(numbers) < 12


def test_one_bad_file_does_not_stop_the_rest(scripted):
    inputs = [beeps([1]), b"not audio", np.append(beeps(range(70)), np.nan), beeps([2])]
    first, unopened, broken, last = scripted(inputs, on_error="return", language="en")
    assert (first["text"], last["text"]) == ("1", "2")
    assert [(type(error), error.index) for error in (unopened, broken)] == [(InputError, 1), (InputError, 2)]
    with pytest.raises(InputError, match="Input 1: "):
        scripted(inputs)
    assert scripted.model.engine.active == 0


def test_a_file_that_is_cut_short_gives_its_text_and_a_warning(scripted, tmp_path, five_minutes):
    (path := tmp_path / "half.wav").write_bytes(five_minutes[: 2 * 40 * RATE])
    with pytest.warns(ModelyardWarning, match=r"half\.wav .* cut short"):
        assert scripted(path)["text"] == words(range(40))


def test_max_duration_holds_whether_or_not_a_length_is_stated(scripted, script, five_minutes):
    with pytest.raises(InputError, match="longer than the limit of 100 seconds"):
        scripted(five_minutes, max_duration=100)
    assert script.hearings == []
    with pytest.raises(InputError, match="longer than the limit of 100 seconds"):
        scripted(Pipe(five_minutes), max_duration=100)
    assert scripted(beeps([7]), max_duration=1)["text"] == "7"


@pytest.mark.parametrize("piped", [False, True], ids=["file", "pipe"])
def test_a_stream_yields_text_before_the_file_is_read(scripted, script, five_minutes, piped):
    source = Pipe(five_minutes) if piped else io.BytesIO(five_minutes)
    stream = scripted.stream_generate(source, batch_size=3)
    chunks = [next(stream)]
    assert (chunks[0]["text"], chunks[0]["duration"]) == (words(range(30)), None if piped else 300)
    assert (source.content if piped else source).tell() < len(five_minutes) / 8

    *chunks, last = [*chunks, *stream]
    assert script.most_windows == (1 if piped else 3)
    plain = scripted(five_minutes)
    assert {key: last[key] for key in plain} == plain
    assert list(itertools.accumulate(chunk["delta"] for chunk in [*chunks, last])) == [
        chunk["text"] for chunk in [*chunks, last]
    ]
    assert all(before["position"] < after["position"] for before, after in itertools.pairwise(chunks))
    streamed = [segment for chunk in chunks for segment in chunk["segments"]]
    assert streamed == plain["segments"][: len(streamed)]
    assert len(streamed) >= 210


def test_a_stream_of_no_samples_has_its_last_chunk(scripted):
    [chunk] = scripted.stream_generate(silence(0))
    assert (chunk["delta"], chunk["text"], chunk["segments"]) == ("", "", [])


def test_a_dropped_stream_frees_its_slots(scripted, script):
    audio = np.concatenate([beeps(range(30)), beeps(range(30, 33), every=10), beeps(range(33, 150))])
    stream = scripted.stream_generate(audio)
    while not scripted.model.engine.active:
        next(stream)
    del stream
    assert scripted.model.engine.active == 0
    assert scripted(beeps([5]))["text"] == "5"


def test_the_models_error_reaches_the_reader_and_the_next_call_works(scripted, script):
    script.say = lambda hearing: hearing.write(hearing.beeps) if len(hearing.beeps) != 10 else 1 / 0
    stream = scripted.stream_generate(beeps(range(40)))
    assert next(stream)["text"] == words(range(30))
    with pytest.raises(ZeroDivisionError):
        collections.deque(stream)
    assert scripted(beeps([5]))["text"] == "5"


def test_memory_stays_flat_however_long_the_file(scripted, script, tmp_path):
    script.hearings = collections.deque(maxlen=0)
    script.say = lambda hearing: hearing.write([(0, 10, " a")])
    header, mark, rest = encoded(beeps(range(60)), WAV, live=True).partition(b"data")
    peaks = []
    for minutes in (6, 24):
        with (path := tmp_path / "long.wav").open("wb") as file:
            file.writelines([header, mark, rest[:4], *[rest[4:]] * minutes])
        tracemalloc.start()
        try:
            assert scripted(path, timestamps=False, language="en")["duration"] == 60 * minutes
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
            path.unlink()
    assert peaks[1] < 1.1 * peaks[0]
