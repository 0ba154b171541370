import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from modelyard.preprocessors.text.detokenizer import Detokenizer, stop_check
from tests.checkpoints import VOCABULARY_SIZE, tiny_tokenizer
from tests.generation.helpers import sentencepiece_backend

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
PIECES = st.sampled_from(["a", "b", " ", " the", "sea", "\n", ".", "é", "你", "好", "😸"])
TEXTS = st.lists(PIECES, max_size=12).map("".join)
STOPS = st.lists(st.lists(PIECES, min_size=1, max_size=3).map("".join), max_size=3)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def backend(request):
    return tiny_tokenizer().backend_tokenizer if request.param == "byte-level" else sentencepiece_backend()


def deltas(backend, prompt, tokens, stops=(), *, cut=False):
    detokenizer = Detokenizer(backend.decode, prompt, stops)
    return [*(detokenizer.push([token]) for token in tokens), detokenizer.finish(cut=cut)]


def split(backend, before, text):
    """The tokens of a prompt and of its continuation. A bar between them keeps a token from spanning both."""
    prompt = backend.encode(f"{before}|").ids
    return prompt, backend.encode(f"{before}|{text}").ids[len(prompt) :]


@quick
@given(before=TEXTS, text=TEXTS, special=st.integers(0, 30))
def test_deltas_join_to_the_text_whatever_special_tokens_lie_between(backend, before, text, special):
    prompt, tokens = split(backend, before, text)
    tokens.insert(special, 1)
    assert "".join(deltas(backend, [*prompt, 1], tokens)) == text


@quick
@given(text=TEXTS, count=st.integers(0, 20))
def test_a_limit_inside_a_character_drops_its_bytes_and_no_more(backend, text, count):
    prompt, tokens = split(backend, "你", text)
    kept = "".join(deltas(backend, prompt, tokens[:count], cut=True))
    whole_characters = [backend.decode(prompt + tokens[:n]) for n in range(count + 1)]
    assert "你|" + kept == [each for each in whole_characters if "\ufffd" not in each][-1]


@quick
@given(text=TEXTS, stops=STOPS)
def test_text_ends_before_the_first_stop_string_to_be_completed(backend, text, stops):
    prompt, tokens = split(backend, "".join(stops), text)
    check = stop_check(backend.decode, prompt, stops)
    end = next((n for n in range(len(tokens) + 1) if check(prompt + tokens[:n])), None)
    assert (end is not None) == any(stop in text for stop in stops)

    said = "".join(deltas(backend, prompt, tokens[:end], cut=True))
    starts = [said.find(stop) for stop in stops if stop in said]
    assert "".join(deltas(backend, prompt, tokens[:end], stops)) == text[: min(starts, default=None)]


@quick
@given(tokens=st.lists(st.integers(0, VOCABULARY_SIZE + 5), max_size=20), stops=STOPS, cut=st.booleans())
def test_any_tokens_give_the_same_text_singly_and_at_once(backend, tokens, stops, cut):
    prompt = backend.encode("Hi 你").ids
    whole = Detokenizer(backend.decode, prompt, stops)
    text = "".join(deltas(backend, prompt, tokens, stops, cut=cut))
    assert text == whole.push(tokens) + whole.finish(cut=cut)
    assert not any(stop in text for stop in stops)


def test_text_is_held_only_while_it_may_begin_a_stop_string(backend):
    assert deltas(backend, *split(backend, "", "1213"), stops=["124", "34"]) == ["", "", "12", "1", "3"]


@settings(quick, max_examples=40, phases=[Phase.generate])
@given(pieces=st.lists(PIECES, min_size=60, max_size=90), start=st.integers(30, 59), length=st.integers(1, 30))
def test_a_stop_string_far_into_a_text_is_found_at_its_last_token(backend, pieces, start, length):
    stop = "<" + "".join(pieces[start : start + length]) + pieces[0]
    prompt, tokens = split(backend, "", "".join(pieces[:start]) + stop + "".join(pieces))
    tokens[len(tokens) // 3 : len(tokens) // 3] = [1] * 40  # special tokens, which have no text
    check, counts = stop_check(backend.decode, prompt, ["never", stop]), range(len(tokens))
    expected = next(n for n in counts if stop in backend.decode(prompt + tokens[:n]))
    assert next(n for n in counts if check(prompt + tokens[:n])) == expected


def test_the_work_for_a_token_does_not_grow_with_the_text(backend):
    decoded, tokens = [], backend.encode("The sea, 你好. " * 1000).ids
    check = stop_check(lambda ids: decoded.append(len(ids)) or backend.decode(ids), [], [f"no {n}" for n in range(256)])
    assert not any(check(tokens[:count]) for count in range(len(tokens) - 30, len(tokens)))
    assert sum(decoded) < 30 * 200 < len(tokens)
