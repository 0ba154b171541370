"""Recordings that change language. The scripted model speaks English below 100, German below 200, and then French."""

import itertools
import warnings
from collections import Counter

import numpy as np
import pytest

from modelyard.errors import ModelyardWarning
from modelyard.pipelines.tasks.speech.switches import likeliest_path
from tests.single_file.whispers import ID
from tests.speech.scripted import Hearing, beeps, words
from tests.speech.sounds import assert_in_order, silence

CODES = ["en", "de", "fr"]


def numbers_in(samples):
    return [int(text) for *_, text in Hearing(samples, []).beeps]


def shares(samples):
    counts = Counter(CODES[number // 100] for number in numbers_in(samples)) or Counter(["en"])
    return {code: count / counts.total() for code, count in counts.items()}


@pytest.fixture(autouse=True)
def polyglot(script):
    script.language = shares


def talk(*turns):
    return np.concatenate([part for turn in turns for part in (beeps(turn), silence(0.5))])


@pytest.mark.parametrize(
    "turns",
    [
        [range(8), range(100, 109), range(200, 208)],
        [range(12), range(100, 104), range(12, 20)],
        [range(100, 140), range(5), range(200, 233), range(140, 146)],
    ],
    ids=["three in a window", "an aside", "over several windows"],
)
@pytest.mark.parametrize("translate", [False, True])
def test_each_word_is_heard_once_in_its_own_language(scripted, script, turns, translate):
    result, numbers = scripted(talk(*turns), multilingual=True, translate=translate), list(itertools.chain(*turns))
    assert result["text"] == words(numbers)
    assert [segment["language"] for segment in result["segments"]] == [CODES[number // 100] for number in numbers]
    assert all({hearing.prompt[1]} == {ID[code] for code in shares(hearing.samples)} for hearing in script.hearings)
    assert result["language"] == Counter(CODES[number // 100] for number in numbers).most_common(1)[0][0]
    assert_in_order(result)


def test_unclear_words_go_with_the_speech_that_no_pause_parts_them_from(scripted, script):
    script.language = lambda samples: {"en": 0.6, "de": 0.4} if numbers_in(samples) == [100, 101] else shares(samples)
    german = [beeps([100, 101], every=0.7), silence(0.1), beeps(range(102, 107), every=0.7)]
    result = scripted(np.concatenate([talk(range(8)), silence(0.5), *german]), multilingual=True)
    assert [segment["language"] for segment in result["segments"]] == ["en"] * 8 + ["de"] * 7


def test_one_language_is_cut_as_without_the_option(scripted):
    assert scripted(talk(range(100, 170)), multilingual=True) == scripted(talk(range(100, 170)))


def test_a_stream_and_a_list_give_the_same_result(scripted):
    audio = talk(range(25), range(100, 125))
    result = scripted(audio, multilingual=True)
    *_, last = scripted.stream_generate(audio, multilingual=True)
    assert last["segments"] == result["segments"]
    assert scripted([talk(range(200, 205)), audio], multilingual=True)[1] == result


def test_words_of_no_clear_language_keep_the_one_before(scripted, script):
    script.language = lambda samples: "de" if len(numbers_in(samples)) > 1 else {"en": 0.6, "de": 0.4}
    result = scripted(np.concatenate([beeps(range(5)), silence(40), beeps([5])]), multilingual=True)
    assert [segment["language"] for segment in result["segments"]] == ["de"] * 6


def test_the_text_before_a_change_is_not_carried_over_it(scripted, script):
    scripted(talk(range(40), range(100, 110)), multilingual=True, condition_on_prev_tokens=True)
    assert [ID["startofprev"] in hearing.prompt for hearing in script.hearings] == [False, True, False]


@pytest.mark.parametrize(
    ("turns", "options"),
    [
        ([range(10), range(100, 108)], {}),
        ([range(29), range(100, 160), range(200, 260), range(60)], {}),
        ([range(29), range(100, 160)], {"language": "en"}),
    ],
    ids=["within a window", "again and again", "with a language"],
)
def test_without_the_option_a_change_gives_one_warning(scripted, turns, options):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = scripted(talk(*turns), **options)
    [warning] = seen
    assert warning.category is ModelyardWarning
    assert all(part in str(warning.message) for part in ("English at 0 s", "German at", "multilingual=True"))
    assert {segment["language"] for segment in result["segments"]} == {"en"}


def test_a_borrowed_word_gives_no_warning(scripted, recwarn):
    scripted(talk(range(10), [100], range(10, 20)))
    assert not recwarn


@pytest.mark.parametrize("seed", range(10))
def test_the_path_is_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    evidence, costs = random.normal(0, 2, (1 + seed % 6, 3)), random.uniform(0, 3, seed % 6)

    def total(path):
        return evidence[range(len(path)), path].sum() - costs[np.diff(path) != 0].sum()

    assert tuple(likeliest_path(evidence, costs)) == max(itertools.product(range(3), repeat=len(evidence)), key=total)
