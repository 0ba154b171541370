"""Agent frameworks, unchanged but for the address. Each test imports its own, since they are slow to load.

Each runs against a tiny model that is told what to want, and against a real one that is not. That one is too weak to
choose a call, so a call is required in the framework's own way.
"""

import asyncio
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.server.actors import OSLO, call
from tests.server.harness import PATIENCE, named, serving

MODEL = "actor"
FACT = "Ada is 36 years old. Give her name and age as JSON."
QUESTION = "What is the weather in Oslo?"
ADA = '{"name": "Ada", "age": 36}'
SKY = '{"sky": "sunny"}'
REPORT = "It is sunny in Oslo."


class Person(BaseModel):
    """Somebody's name and age."""

    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)


class Place(BaseModel):
    """Look up the weather in a city."""

    city: Literal["Oslo", "Rome"]


class Forecast(BaseModel):
    sky: Literal["sunny", "rainy"]


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.real)], ids=["tiny", "real"])
def real(request):
    return request.param


@pytest.fixture
def is_ada(real):
    """The real model's answer must have the type. Its values are often wrong."""
    return lambda answer: isinstance(answer, Person) and (real or (answer.name, answer.age) == ("Ada", 36))


@pytest.fixture(scope="module")
def address(real, actor):
    """The keywords that lead a client to the server."""
    pipe = named(MODEL, "text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct") if real else actor.pipe
    with serving(pipe, new_tokens=200) as running:
        yield {"base_url": f"{running.url}/v1", "api_key": "unused", "max_retries": 0, "timeout": PATIENCE}
    if real:
        pipe.close()


@pytest.fixture
def client(address):
    with openai.OpenAI(**address) as made:
        yield made


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(asked):
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """Look up the weather in a city."""
        asked.append(city)
        return f"It is sunny in {city}."

    return weather


def user(text):
    return [{"role": "user", "content": text}]


def test_openai_parses_a_chat(client, actor):
    actor.says(ADA)
    keywords = {"model": MODEL, "messages": user(FACT), "response_format": Person}
    with client.chat.completions.stream(**keywords) as stream:
        streamed = stream.get_final_completion()
    for answer in (client.chat.completions.parse(**keywords), streamed):
        assert answer.choices[0].message.parsed == Person(name="Ada", age=36)


def test_openai_streams_a_call_and_sends_it_back(client, actor, weather):
    actor.says(call(OSLO, "Place"), SKY)
    keywords = {"model": MODEL, "tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False}
    with client.chat.completions.stream(**keywords, messages=user(QUESTION), tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    [called] = message.tool_calls
    assert called.function.parsed_arguments == Place(city="Oslo")
    messages = [*user(QUESTION), message, {"role": "tool", "tool_call_id": called.id, "content": weather("Oslo")}]
    answer = client.chat.completions.parse(**keywords, messages=messages, tool_choice="none", response_format=Forecast)
    assert answer.choices[0].message.parsed == Forecast(sky="sunny")


def test_openai_parses_responses_around_a_call(client, actor, weather):
    actor.says(call(OSLO, "Place"), SKY)
    keywords = {"model": MODEL, "tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False}
    [called] = client.responses.parse(**keywords, input=QUESTION, tool_choice="required").output
    assert called.parsed_arguments == Place(city="Oslo")
    items = [
        *user(QUESTION),
        called,
        {"type": "function_call_output", "call_id": called.call_id, "output": weather("Oslo")},
    ]
    with client.responses.stream(**keywords, input=items, tool_choice="none", text_format=Forecast) as stream:
        assert stream.get_final_response().output_parsed == Forecast(sky="sunny")


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gives_a_typed_answer(address, actor, is_ada, method, responses):
    from langchain_openai import ChatOpenAI

    actor.says(ADA if method == "json_schema" else call(ADA, "Person"))
    model = ChatOpenAI(model=MODEL, use_responses_api=responses, **address)
    assert is_ada(model.with_structured_output(Person, method=method).invoke(FACT))


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_runs_a_tool(address, actor, weather, asked, responses):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    actor.says(call(OSLO), REPORT)
    model, lookup = ChatOpenAI(model=MODEL, use_responses_api=responses, **address), tool(weather)
    first, *rest = model.bind_tools([lookup], tool_choice="any", parallel_tool_calls=False).stream(QUESTION)
    message = sum(rest, first)
    answer = model.bind_tools([lookup]).invoke([*user(QUESTION), message, *map(lookup.invoke, message.tool_calls)])
    assert asked == ["Oslo"]
    assert "sunny" in answer.text


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor_gives_a_typed_answer(client, actor, is_ada, mode):
    import instructor

    actor.says(ADA if mode == "JSON_SCHEMA" else call(ADA, "Person"))
    typed = instructor.from_openai(client, mode=instructor.Mode[mode])
    assert is_ada(typed.create(model=MODEL, messages=user(FACT), response_model=Person, max_retries=0))


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_gives_typed_answers_and_runs_a_tool(address, actor, weather, asked, is_ada, api):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(context):
        return {"parallel_tool_calls": False, "tool_choice": "none" if asked else ["weather"]}

    async def run():
        async with openai.AsyncOpenAI(**address) as client:
            model = getattr(models, api)(MODEL, provider=OpenAIProvider(openai_client=client))
            actor.says(call(ADA, "final_result"))
            by_tool = await Agent(model, output_type=Person, model_settings={"parallel_tool_calls": False}).run(FACT)
            assert is_ada(by_tool.output)
            actor.says(ADA)
            async with Agent(model, output_type=NativeOutput(Person)).run_stream(FACT) as stream:
                assert is_ada(await stream.get_output())
            actor.says(call(OSLO), call(SKY, "final_result"))
            return await Agent(model, output_type=Forecast, tools=[weather], model_settings=settings).run(QUESTION)

    assert (asyncio.run(run()).output, asked) == (Forecast(sky="sunny"), ["Oslo"])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_runs_a_tool_and_gives_a_typed_answer(address, actor, weather, asked, api, streams):
    import agents

    async def run():
        async with openai.AsyncOpenAI(**address) as client:
            agent = agents.Agent(
                name="Forecaster",
                model=getattr(agents, api)(MODEL, client),
                tools=[agents.function_tool(weather, is_enabled=lambda context, agent: not asked)],
                output_type=Forecast,
                model_settings=agents.ModelSettings(tool_choice="required", parallel_tool_calls=False),
            )
            if not streams:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    actor.says(call(OSLO), SKY)
    assert (asyncio.run(run()).final_output, asked) == (Forecast(sky="sunny"), ["Oslo"])
