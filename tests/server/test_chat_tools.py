"""Schemas, tools and thoughts on /v1/chat/completions."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.actors import CITY, OSLO, ROME, WEATHER, Actor, call, thinking
from tests.server.harness import HELLO, events, named, refusal, serving

ASKED = {"model": "actor", "messages": HELLO}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "time"}}]
TIME = {"type": "function", "function": {"name": "time"}}
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


def in_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def answered(stage, **asked):
    """The one choice, which the client must also make of its stream."""

    def gist(choice):
        message = choice.message
        calls = [(each.id, each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        return choice.finish_reason, message.content or None, getattr(message, "reasoning", None), calls

    [choice] = stage.openai.chat.completions.create(**ASKED | asked).choices
    state = ChatCompletionStreamState()
    for chunk in stage.openai.chat.completions.create(**ASKED | asked, stream=True):
        state.handle_chunk(chunk)
    assert gist(state.current_completion_snapshot.choices[0]) == gist(choice)
    return choice


def calls_of(choice):
    return [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]


def test_a_response_format_binds_the_answer(stage, actor):
    actor.says('{"city": "Paris"}')
    assert answered(stage, **in_schema(CITY)).message.content in (OSLO, ROME)
    assert json.loads(answered(stage, response_format={"type": "json_object"}).message.content) == {"city": "Paris"}
    actor.says("Dry.")
    assert answered(stage, response_format={"type": "text"}).message.content == "Dry."


def test_calls_come_apart_from_the_text(stage, actor):
    actor.says(f"Let me see.\n{call(OSLO)}\n{call(ROME)}")
    choice = answered(stage, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert calls_of(choice) == [("weather", OSLO), ("weather", ROME)]
    assert calls_of(answered(stage, tools=TOOLS, parallel_tool_calls=False)) == [("weather", OSLO)]


def test_a_streamed_call_is_named_once_and_then_grows(stage, actor):
    actor.says(call(OSLO))
    chunks = events(stage.post("chat/completions", **ASKED, tools=TOOLS, stream=True))
    first, *rest = [each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert first == {
        "index": 0,
        "id": first["id"],
        "type": "function",
        "function": {"name": "weather", "arguments": ""},
    }
    assert all(each.keys() == {"index", "function"} for each in rest)
    assert "".join(each["function"]["arguments"] for each in rest) == OSLO


@pytest.mark.parametrize(
    ("choice", "line", "expected"),
    [
        ("auto", "Dry.", []),
        ("none", call(OSLO), []),
        ("required", call(OSLO), [("weather", OSLO)]),
        (TIME, call(OSLO), [("time", "{}")]),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TIME]}},
            call(OSLO),
            [("time", "{}")],
        ),
    ],
)
def test_tool_choice_is_obeyed(stage, actor, choice, line, expected):
    actor.says(line)
    found = answered(stage, tools=TOOLS, tool_choice=choice)
    assert calls_of(found) == expected
    assert (found.finish_reason, found.message.content) == (("tool_calls", None) if expected else ("stop", line))


def test_a_call_that_was_cut_is_not_offered_to_be_run(stage, actor):
    actor.says(call(OSLO))
    cut = len(actor.pipe.tokenizer.encode_literally(call(OSLO).partition("slo")[0]))
    for limit, reason in (({"max_tokens": cut}, "length"), ({"stop": "slo"}, "stop")):
        choice = answered(stage, tools=TOOLS, **limit)
        [(_, arguments)] = calls_of(choice)
        assert (choice.finish_reason, OSLO.startswith(arguments), arguments == OSLO) == (reason, True, False)


def test_thoughts_calls_and_results_go_back_to_the_model(stage, actor):
    actor.says(thinking("Look it up.") + call(OSLO))
    message = answered(stage, tools=TOOLS).message
    assert message.reasoning == message.reasoning_content == "Look it up."
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "Wet"}]}
    with stage.openai.chat.completions.stream(**ASKED, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0].message

    actor.says("It is wet.")
    sent = message.model_dump()
    echoes = [message, streamed.model_dump(), sent | {"reasoning": None}, sent | {"reasoning_content": None}]
    echoes.append(sent | {"provider_specific_fields": {"refusal": None}, "annotations": [], "parsed": {"a": 1}})
    for earlier in echoes:
        assert answered(stage, messages=[*HELLO, earlier, result], tools=TOOLS).message.content == "It is wet."
    [prompt] = set(actor.prompts)
    assert f"(Look it up.) {call(OSLO)}\nuser: <tool_response>\nWet\n" in prompt


def test_an_effort_of_none_turns_thoughts_off_or_says_that_it_cannot(stage, actor, tmp_path):
    actor.says("Dry.")
    assert answered(stage, reasoning_effort="none").message.content == "Dry."
    assert actor.prompts[0].endswith("<think></think>")

    stubborn = Actor(tmp_path, template="{{ messages[0].content }}<think>")
    stubborn.says("Hm.</think>Dry.")
    with stubborn.pipe, serving(stubborn.pipe) as running:
        assert (
            refusal(running.post("chat/completions", **ASKED, reasoning_effort="none"))["param"] == "reasoning_effort"
        )


def test_an_empty_value_undoes_the_configs(tiny_llama, writer):
    steered = {"choices": ["Yes"], "tools": TOOLS, "logit_bias": {70: 100}, "frequency_penalty": -2}
    undone = {"response_format": {"type": "text"}, "tools": [], "logit_bias": {}, "frequency_penalty": 0}
    with named("actor", "text-generation", tiny_llama, max_new_tokens=8, **steered) as pipe, serving(pipe) as running:
        assert answered(running, tool_choice="none").message.content == "Yes"
        plain = pipe(HELLO, choices=None, tools=(), logit_bias={}, frequency_penalty=0)["text"]
        assert answered(running, **undone).message.content == plain != "Yes"


def calling(arguments):
    calls = [{"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}]
    return {"role": "assistant", "tool_calls": calls}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        (in_schema(UNIQUE), "response_format.json_schema.schema", "uniqueItems"),
        (in_schema(UNIQUE) | {"tools": TOOLS}, "response_format.json_schema.schema", "uniqueItems"),
        (in_schema({"const": "a" * 250_000}), "response_format.json_schema.schema", "the limit is 200,000"),
        (
            {"tools": [TIME, {"type": "function", "function": WEATHER | {"parameters": UNIQUE}}]} | in_schema(CITY),
            "tools[1].function.parameters",
            "uniqueItems",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "missing"),
        ({"response_format": {"type": "text", "json_schema": {}}}, "response_format.json_schema", "needs the type"),
        ({"tools": [TIME, TIME]}, "tools", "same name"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "'custom'"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name", "pattern"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice", "'required'"),
        ({"tool_choice": {"type": "custom"}, "tools": TOOLS}, "tool_choice", "'allowed_tools'"),
        ({"tool_choice": TIME, "tools": TOOLS[:1]}, "tool_choice", "not a tool"),
        ({"messages": [calling("{")]}, "messages", "not JSON"),
        ({"messages": [calling("{}") | HELLO[0]]}, "messages[0].tool_calls", "'assistant'"),
        ({"functions": [WEATHER]}, "functions", "not supported"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "'none'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(stage, change, param, words, stream):
    error = refusal(stage.post("chat/completions", **ASKED | change, stream=stream))
    assert error["param"] == param
    assert words in error["message"]


def test_tools_schemas_calls_and_thoughts_count_against_the_limits(actor):
    def tool(size):
        return {"tools": [{"type": "function", "function": {"name": "f", "description": "a" * size}}]}

    cases = [
        (tool(500), "tools"),
        (in_schema({"properties": {"a" * 500: {}}}), "response_format.json_schema.schema"),
        (tool(250) | in_schema({"title": "a" * 250}), "messages"),
        ({"messages": [calling(json.dumps({"a": "a" * 500}))]}, "messages"),
        ({"messages": [{"role": "assistant", "reasoning": "a" * 501}]}, "messages"),
        ({"messages": [calling("{}")] * 2}, "messages"),
    ]
    with serving(actor.pipe, characters=500, texts=3) as running:
        for change, param in cases:
            error = refusal(running.post("chat/completions", **ASKED | change))
            assert (error["param"], error["code"]) == (param, "limit_exceeded")
