import functools

import numpy as np
import pytest

from modelyard.pipelines.tasks.speech.segments import cheapest_path, split_words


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
