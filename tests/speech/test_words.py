import functools

import numpy as np
import pytest

from modelyard.pipelines.tasks.speech.segments import Spoken, cheapest_path, median_filter, split_words


@pytest.mark.parametrize(
    ("pieces", "spaced", "expected"),
    [
        ([b" Hel", b"lo", b",", b' "', b"it", b"'s", b" me", b'."'], True, ["Hello,", "\"it's", 'me."']),
        ([b" caf", b"\xc3", b"\xa9", b" 3", b".", b"5"], True, ["café", "3.5"]),
        ([b"\xe4\xbd", b"\xa0", "好".encode(), "。".encode(), "世界".encode()], False, ["你", "好。", "世界"]),
        ([b" ", b"...", b" "], True, ["..."]),
    ],
)
def test_words_are_whole_and_keep_their_punctuation(pieces, spaced, expected):
    def decode(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    assert [word.text.strip() for word in split_words(range(len(pieces)), decode, 0, spaced=spaced)] == expected


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 3), (6, 20), (15, 15)])
@pytest.mark.parametrize("seed", range(3))
def test_the_path_is_that_of_plain_dynamic_time_warping(shape, seed):
    cost = np.random.default_rng(seed).normal(size=shape)

    @functools.cache
    def best(row, column):
        steps = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        total, path = min((best(*step) for step in steps if min(step) >= 0), default=(0, ()))
        return total + cost[row, column], (*path, (row, column))

    _, path = best(shape[0] - 1, shape[1] - 1)
    assert cheapest_path(cost) == [min(column for on, column in path if on == row) for row in range(shape[0])]


@pytest.mark.parametrize("half", range(4))
def test_the_median_filter_is_numpys(half):
    rows = np.random.default_rng(half).integers(0, 9, (3, 40)).astype(np.float32)
    spans = np.lib.stride_tricks.sliding_window_view(np.pad(rows, [(0, 0), (half, half)], "reflect"), 2 * half + 1, 1)
    np.testing.assert_array_equal(median_filter(rows, half), np.median(spans, axis=-1))


@pytest.mark.parametrize(
    ("times", "expected"),
    [((90, 220), (200, 220)), ((60, 205), (60, 100)), ((170, 190), (170, 190)), ((9, 50), (9, 50))],
)
def test_a_word_keeps_to_one_side_of_a_pause(times, expected):
    word = Spoken("word", range(1), *times)
    word.leave_out([range(100, 200)])
    assert (word.start, word.end) == expected
