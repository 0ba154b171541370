"""/v1/responses, through OpenAI's client, which holds each answer and event to its types."""

import itertools
import json

import openai
import pytest

from modelyard.pipelines.replies import Reply
from tests.server.actors import CITY, OSLO, ROME, WEATHER, call, thinking
from tests.server.harness import HELLO, refusal

ASKED = {"model": "actor", "input": "Rain?"}
TOOLS = [{"type": "function", **WEATHER}, {"type": "function", "name": "time"}]
TIME = {"type": "function", "name": "time"}
UNIQUE = {"type": "array", "uniqueItems": True}


def gist(response):
    texts = [each.arguments if each.type == "function_call" else each.content[0].text for each in response.output]
    return [(each.type, text) for each, text in zip(response.output, texts, strict=True)]


def responded(running, **asked):
    """The response, which its stream's deltas and its last event must both add up to."""
    response = running.openai.responses.create(**ASKED | asked)
    events = list(running.openai.responses.create(**ASKED | asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    last, grown = events[-1].response, [""] * len(response.output)
    assert (events[-1].type, gist(last), last.usage) == (f"response.{response.status}", gist(response), response.usage)
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    for event in (event for event in events if event.type.endswith(".delta")):
        assert event.item_id == last.output[event.output_index].id
        grown[event.output_index] += event.delta
    assert grown == [text for _, text in gist(response)]
    return response


def test_a_response_is_the_direct_call(server, writer):
    expected = writer([{"role": "system", "content": "Be brief."}, *HELLO], temperature=1.5, seed=3, max_new_tokens=12)
    asked = {"model": "tiny/writer", "max_output_tokens": 12, "temperature": 1.5, "extra_body": {"seed": 3}}
    parts = [{"type": "input_text", "text": "Be "}, {"type": "input_text", "text": "brief."}]
    for given in (
        {"instructions": "Be brief.", "input": HELLO[0]["content"]},
        {"input": [{"type": "message", "role": "developer", "content": parts}, *HELLO]},
    ):
        response = responded(server, **asked, **given)
        assert (response.output_text, response.usage.output_tokens) == (expected["text"], 12)
        assert response.usage.input_tokens == expected["usage"]["prompt_tokens"]
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert (response.incomplete_details.reason, response.max_output_tokens) == ("max_output_tokens", 12)


def test_events_are_named_and_come_in_openais_order(stage, actor):
    actor.says(f"{thinking('Look it up.')}Let me see.\n{call(OSLO)}")
    blocks = stage.post("responses", **ASKED, tools=TOOLS, stream=True).text.removesuffix("\n\n").split("\n\n")
    names, data = zip(*(block.removeprefix("event: ").split("\ndata: ") for block in blocks), strict=True)
    assert list(names) == [json.loads(each)["type"] for each in data]

    def item(*steps):
        return ["output_item.added", *steps, "output_item.done"]

    assert [name.removeprefix("response.") for name, _ in itertools.groupby(names)] == [
        "created",
        "in_progress",
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    assert json.loads(data[0])["response"]["output"] == json.loads(data[2])["item"]["content"] == []


def test_a_turns_items_go_back_as_one_message(stage, actor):
    actor.says(f"{thinking('Look it up.')}Let me see.\n{call(OSLO)}\n{call(ROME)}")
    first = responded(stage, tools=TOOLS)
    calls = [("function_call", OSLO), ("function_call", ROME)]
    assert gist(first) == [("reasoning", "Look it up."), ("message", "Let me see."), *calls]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Wet"} for each in first.output[2:]]

    actor.says("It is wet.")
    for earlier in (first.output, [each.model_dump() for each in first.output]):
        assert responded(stage, input=[*HELLO, *earlier, *results], tools=TOOLS).output_text == "It is wet."
    [prompt] = set(actor.prompts)
    assert f"assistant: (Look it up.) Let me see.\n{call(OSLO)}\n{call(ROME)}\nuser: <tool_response>\nWet" in prompt


@pytest.mark.parametrize("choice", [TIME, {"type": "allowed_tools", "mode": "required", "tools": [TIME]}])
def test_tool_choice_is_obeyed(stage, actor, choice):
    actor.says(call(OSLO))
    response = responded(stage, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert [(each.name, each.arguments) for each in response.output] == [("time", "{}")]
    assert (response.tool_choice.to_dict(), response.parallel_tool_calls) == (choice, False)


def test_a_format_binds_only_the_answer(stage, actor):
    actor.says(thinking("North.") + '{"city": "Oulu"}')
    response = responded(stage, text={"format": {"type": "json_schema", "name": "place", "schema": CITY}})
    assert gist(response) == [("reasoning", "North."), ("message", OSLO)]


def test_an_empty_answer_is_a_message(stage, actor):
    actor.says("")
    assert gist(responded(stage)) == [("message", "")]


def test_values_that_ask_for_nothing_are_accepted(stage, actor):
    actor.says("Dry.")
    idle = {"background": False, "previous_response_id": None, "tools": [], "tool_choice": "auto", "top_logprobs": 0}
    idle |= {"include": ["reasoning.encrypted_content"], "reasoning": {"effort": "none", "summary": "auto"}}
    response = responded(stage, **idle, store=True, truncation="disabled", text={"verbosity": "medium"})
    assert (response.output_text, response.store) == ("Dry.", False)


def test_truncation_cuts_a_prompt_and_says_so(server):
    asked = {"model": "tiny/writer", "input": "z" * 5000}
    assert refusal(server.post("responses", **asked, truncation="disabled"))["param"] == "input"
    assert server.openai.responses.create(**asked, truncation="auto").truncated


def test_a_failure_within_a_stream_ends_it(stage, actor, monkeypatch):
    def parts(reply, text, *, whole):
        if whole:
            raise RuntimeError("a secret")
        return {"answer": text}

    actor.says("It is dry in Oslo, and in Rome too. " * 5)
    monkeypatch.setattr(Reply, "parts", parts)
    text = stage.post("responses", **ASKED, stream=True).text
    error, failed = (json.loads(block.partition("data: ")[2]) for block in text.split("\n\n")[-3:-1])
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert "secret" not in text
    with pytest.raises(openai.APIError, match="Its log has the cause"):
        list(stage.openai.responses.create(**ASKED, stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stored state"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stored state"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stored state"),
        ({"background": True}, "background", "stored state"),
        ({"input": [*HELLO, {"type": "item_reference", "id": "a"}]}, "input[1]", "item_reference needs stored state"),
        ({"input": [{"id": "a"}]}, "input[0]", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "only the types"),
        ({"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "input[0].encrypted_content", "not supported"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id", "missing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content", "'input_text'"),
        ({"input": HELLO * 2049}, "input", "--limit texts"),
        ({"instructions": "a" * 400_000}, "input", "--limit characters"),
        ({"max_output_tokens": 4097}, "max_output_tokens", "--limit new_tokens"),
        ({"tools": [{"search_context_size": "low", "type": "web_search"}]}, "tools[0].type", "'web_search'"),
        ({"tools": [TIME | {"parameters": {"properties": {"a": UNIQUE}}}]}, "tools[0].parameters", "uniqueItems"),
        ({"text": {"format": {"type": "json_schema", "schema": UNIQUE}}}, "text.format.schema", "uniqueItems"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "missing"),
        ({"include": ["message.output_text.logprobs"]}, "include", "not supported"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "'none'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(stage, change, param, words, stream):
    error = refusal(stage.post("responses", **ASKED | change, stream=stream))
    assert error["param"] == param
    assert words in error["message"]


def test_a_response_cannot_be_fetched_again(stage):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        stage.openai.responses.retrieve("resp_1")
