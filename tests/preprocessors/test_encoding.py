"""Pairs, cuts and windows, against transformers' tokenizer."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from modelyard.errors import InputError
from modelyard.preprocessors import Tokenizer
from tests.headed_checkpoints import CLASSIFY, save_headed

texts = st.lists(
    st.sampled_from(["fox", "The", "foxes", "é", "你好", ",", "[MASK]", "😀", " ", "\n"]), max_size=20
).map(" ".join)
seeded = settings(derandomize=True, deadline=None, max_examples=150)
STRATEGIES = {"longest": "longest_first", "first": "only_first", "second": "only_second"}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    from transformers import AutoTokenizer

    save_headed(folder := tmp_path_factory.mktemp("bert"), CLASSIFY)
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


def columns(each):
    return each.ids, each.type_ids, each.offsets, each.word_ids, each.sequence_ids


@seeded
@given(texts, st.none() | texts.filter(str.strip), st.integers(5, 30), st.sampled_from(list(STRATEGIES)))
def test_a_text_or_a_pair_is_cut_as_transformers_cuts_it(both, text, pair, limit, cut):
    ours, theirs = both
    assume(pair or cut != "second")
    try:
        expected = theirs([text], pair and [pair], truncation=STRATEGIES[cut], max_length=limit)[0]
    except Exception:
        with pytest.raises(InputError, match="no room"):
            ours.encoding(text, pair, max_tokens=limit, cut=cut)
        return
    found = ours.encoding(text, pair, max_tokens=limit, cut=cut)
    assert columns(found) == columns(expected)
    assert found.truncated == (len(ours.encoding(text, pair)) > limit)


@seeded
@given(texts.filter(str.strip), st.booleans(), st.integers(12, 20), st.integers(0, 5))
def test_windows_are_transformers_and_cover_the_text(both, text, paired, limit, overlap):
    ours, theirs = both
    inputs, strategy = (("fox", text), "only_second") if paired else ((text,), True)
    expected = theirs(*inputs, truncation=strategy, max_length=limit, stride=overlap, return_overflowing_tokens=True)
    found = ours.windows(*inputs, max_tokens=limit, overlap=overlap)
    assert list(map(columns, found)) == list(map(columns, expected.encodings))
    seen = {span for each in found for span, n in zip(each.offsets, each.sequence_ids, strict=True) if n == paired}
    assert seen == set(ours.split(text).offsets)


def test_an_overlap_that_hardly_moves_on_is_refused(both):
    with pytest.raises(InputError, match="too few for an overlap of 29"):
        both[0].windows("fox " * 99, max_tokens=32, overlap=29)
