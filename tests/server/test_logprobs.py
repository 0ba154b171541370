"""Log-probabilities over HTTP, with direct calls as the reference."""

import pytest

from tests.server.harness import HELLO, events, refusal, serving

WRITER = "tiny/writer"
PROMPT = "The fox 海 jumps"


def completed(server, **asked):
    """The one choice of a completion, which its stream must add up to."""
    [choice] = server.post("completions", model=WRITER, **asked).json()["choices"]
    pieces = [each["choices"][0] for each in events(server.post("completions", model=WRITER, stream=True, **asked))]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    for key in ("tokens", "token_logprobs", "text_offset"):
        streamed = [each for piece in pieces for each in piece["logprobs"][key]]
        assert streamed == pytest.approx(choice["logprobs"][key], abs=1e-4)
    return choice


def test_a_chat_has_the_direct_calls_scores(server, writer):
    expected = writer(HELLO, logprobs=3)["logprobs"]
    asked = {"model": WRITER, "messages": HELLO, "logprobs": True, "top_logprobs": 3}
    whole = server.openai.chat.completions.create(**asked).choices[0].logprobs.content
    with server.openai.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    for found in (whole, streamed):
        assert [each.token for each in found] == [each["token"] for each in expected]
        assert [each.logprob for each in found] == pytest.approx([each["logprob"] for each in expected], abs=1e-4)
        assert [[top.token for top in each.top_logprobs] for each in found] == [
            [top["token"] for top in each["top"]] for each in expected
        ]
    assert refusal(server.post("chat/completions", **asked | {"logprobs": False}))["param"] == "top_logprobs"


def test_a_part_of_a_character_has_no_bytes(server, writer):
    whole, part = writer.tokenizer.encode_literally("a")[-1], writer.tokenizer.encode_literally("海")[-1]
    for id, expected in ((whole, list(writer.tokenizer.spell_after_text(whole).encode())), (part, None)):
        answer = server.openai.chat.completions.create(
            model=WRITER, messages=HELLO, logprobs=True, logit_bias={id: 100}, max_tokens=1
        )
        assert [(each.bytes, each.top_logprobs) for each in answer.choices[0].logprobs.content] == [(expected, [])]


@pytest.mark.parametrize("count", [0, 3])
def test_an_echo_scores_the_prompt(server, writer, count):
    direct = writer(PROMPT, max_new_tokens=3, logprobs=2, prompt_logprobs=2, return_full_text=True)
    expected = direct["prompt_logprobs"] + direct["logprobs"][:count]
    choice = completed(server, prompt=PROMPT, echo=True, logprobs=2, max_tokens=count)
    scores = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == (direct["text"] if count else PROMPT, "length")
    assert scores["tokens"] == [each["token"] for each in expected]
    assert scores["token_logprobs"] == pytest.approx([each["logprob"] for each in expected], abs=1e-4)
    assert scores["top_logprobs"][0] is None
    for top, entry in zip(scores["top_logprobs"][1:], expected[1:], strict=True):
        assert top.keys() == {each["token"] for each in (entry, *entry["top"])}
        assert max(top.values()) == pytest.approx(entry["top"][0]["logprob"], abs=1e-4)


def test_offsets_point_into_the_prompt_and_its_continuation(server, writer):
    letter = writer.tokenizer.encode_literally("a")[-1]
    asked = {"prompt": PROMPT, "logprobs": 0, "max_tokens": 2, "logit_bias": {letter: 100}}
    choice = completed(server, **asked, echo=True)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    placed = [pair for pair in zip(tokens, offsets, strict=True) if pair[0] not in writer.tokenizer.special_ids]
    assert {PROMPT[offset] for token, offset in placed if token == "\ufffd"} == {"海"}
    assert all(choice["text"].startswith(token, offset) for token, offset in placed if "\ufffd" not in token)
    assert completed(server, **asked)["logprobs"]["text_offset"] == offsets[-2:]
    assert offsets[-2] == len(PROMPT)


def test_a_harness_gets_one_score_after_the_prompts_even_for_an_end_token(stage, actor):
    actor.says("")
    answer = stage.post("completions", model="actor", prompt=PROMPT, echo=True, logprobs=1, max_tokens=1).json()
    [choice] = answer["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"][answer["usage"]["prompt_tokens"] :]) == (PROMPT, ["</s>"])


def test_no_tokens_are_written_or_counted_when_none_are_asked_for(server):
    answer = server.openai.completions.create(model=WRITER, prompt=["fox", "sea"], max_tokens=0)
    assert ([choice.text for choice in answer.choices], answer.usage.completion_tokens) == (["", ""], 0)


def test_token_ids_stand_for_their_text(server, writer):
    texts = [PROMPT, "sea shells"]
    ids = [writer.preprocessor(text)["input_ids"][0].tolist() for text in texts]
    asked = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    by_text, by_ids = (server.post("completions", model=WRITER, prompt=each, **asked).json() for each in (texts, ids))
    assert by_ids["usage"]["prompt_tokens"] == sum(map(len, ids))
    for ours, theirs in zip(by_ids["choices"], by_text["choices"], strict=True):
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=1e-4)
    assert (
        completed(server, prompt=ids[0], **asked)["logprobs"]["tokens"] == by_text["choices"][0]["logprobs"]["tokens"]
    )


def test_ids_that_their_text_would_not_give_are_read_as_they_are(server, writer):
    ids = [writer.tokenizer.id_of_piece(letter) for letter in "fox"]
    assert ids != writer.tokenizer.encode("fox")
    choice = completed(server, prompt=ids, echo=True, logprobs=0, max_tokens=0)
    scores = choice["logprobs"]
    assert (choice["text"], scores["tokens"], scores["text_offset"]) == ("fox", list("fox"), [0, 1, 2])
    assert refusal(server.post("completions", model=WRITER, prompt=[10**6]))["param"] == "prompt"
    with serving(writer, characters=2) as running:
        assert refusal(running.post("completions", model=WRITER, prompt=ids))["code"] == "limit_exceeded"


def test_an_encoder_decoder_scores_what_it_writes(server, translator):
    expected = translator("The fox", logprobs=0)["logprobs"]
    scores = server.openai.completions.create(model="translator", prompt="The fox", logprobs=0).choices[0].logprobs
    assert scores.token_logprobs == pytest.approx([each["logprob"] for each in expected], abs=1e-4)
    assert scores.text_offset[0] == 0
