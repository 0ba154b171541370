"""OpenAI's routes through OpenAI's client, with direct calls as the reference."""

import base64
import typing

import numpy as np
import openai
import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams, audio, chat, responses

from modelyard import build_pipeline
from modelyard.errors import ConfigError
from modelyard.server import create_app
from modelyard.server.audio import TranscriptionRequest, TranslationRequest
from modelyard.server.chat_requests import ChatRequest
from modelyard.server.completions import CompletionRequest
from modelyard.server.embeddings import EmbeddingRequest
from modelyard.server.response_requests import ResponseRequest
from tests.server.harness import HELLO, events, named, refusal, serving

WRITER = "tiny/writer"
BODIES = {
    "completions": {"model": WRITER, "prompt": "fox"},
    "chat/completions": {"model": WRITER, "messages": HELLO},
    "embeddings": {"model": "embedder", "input": "fox"},
}


def test_models_are_listed_and_found(server):
    assert [model.id for model in server.openai.models.list()] == [WRITER, "embedder", "translator"]
    assert server.openai.models.retrieve(WRITER).task == "text-generation"
    with pytest.raises(openai.NotFoundError, match="Did you mean 'embedder'") as raised:
        server.openai.embeddings.create(model="embeder", input="fox")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_a_model_without_a_name_goes_by_its_source(tiny_llama):
    with build_pipeline("text-generation", tiny_llama) as pipe, serving(pipe, new_tokens=5) as running:
        [model] = running.openai.models.list()
        assert model.id == str(tiny_llama)
        assert running.openai.completions.create(model=model.id, prompt="fox").usage.completion_tokens == 5
        with pytest.raises(ConfigError, match="Two pipelines are called"):
            create_app([pipe, pipe])


def test_a_chat_with_no_length_may_pass_256_tokens(writer):
    with build_pipeline(model=writer.model) as pipe, serving(pipe, new_tokens=300) as running:
        [model] = running.openai.models.list()
        assert running.openai.chat.completions.create(model=model.id, messages=HELLO).usage.completion_tokens == 300


def test_a_cut_prompt_is_reported_and_a_chat_never_echoes(tiny_llama):
    pipe = named("cuts", "text-generation", tiny_llama, truncation=True, return_full_text=True, max_new_tokens=2)
    with pipe, serving(pipe) as running:
        assert running.post("completions", model="cuts", prompt="z" * 300).json()["truncated"]
        assert events(running.post("completions", model="cuts", prompt="z" * 300, stream=True))[-1]["truncated"]
        answer = running.openai.chat.completions.create(model="cuts", messages=HELLO)
        assert answer.choices[0].message.content == pipe(HELLO, return_full_text=False)["text"]
        assert not answer.truncated


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ({}, {}),
        ({"max_tokens": 3, "echo": True}, {"max_new_tokens": 3, "return_full_text": True}),
        ({"temperature": 1.5, "top_p": 0.9, "seed": 7}, {"temperature": 1.5, "top_p": 0.9, "seed": 7}),
        ({"temperature": 1, "seed": -2}, {"temperature": 1, "seed": 2**64 - 2}),
        ({"temperature": 2, "seed": 3, "extra_body": {"top_k": -1}}, {"temperature": 2, "seed": 3, "top_k": 0}),
        ({"extra_body": {"top_k": -1}}, {}),
        ({"frequency_penalty": -2, "presence_penalty": -1}, {"frequency_penalty": -2, "presence_penalty": -1}),
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
        ({"temperature": 0, "top_p": 1, "frequency_penalty": 0.0, "logit_bias": {}, "stop": None, "user": "a"}, {}),
        ({"seed": 1, "extra_body": {"top_k": 3, "min_p": 0.1}}, {"seed": 1, "top_k": 3, "min_p": 0.1}),
    ],
)
def test_a_completion_is_the_direct_call(server, writer, parameters, options):
    expected, asked = writer("The fox", **options), {"model": WRITER, "prompt": "The fox", **parameters}
    answer = server.openai.completions.create(**asked)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected["text"], "length")
    assert answer.usage.to_dict() == expected["usage"]

    # The client's type for a chunk wrongly demands a finish reason, so the chunks are read without it.
    asked |= asked.pop("extra_body", {})
    *chunks, last = events(server.post("completions", **asked, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected["text"]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last["choices"], last["usage"], chunks[0]["usage"]) == ([], expected["usage"], None)


def test_the_client_streams_a_completion_up_to_a_stop_string(server, writer):
    stop = writer("The fox")["text"][4:6]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    with client, client.completions.create(model=WRITER, prompt="The fox", stop=[stop], stream=True) as stream:
        choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.text for choice in choices) == writer("The fox", stop=stop)["text"]
    assert choices[-1].finish_reason == "stop"


def test_several_prompts_with_several_choices_come_in_order(server, writer):
    asked = {"model": WRITER, "prompt": ["fox", "sea shells"], "n": 2, "temperature": 2, "seed": 5}
    expected = [writer(prompt, temperature=2, seed=seed) for prompt in asked["prompt"] for seed in (5, 6)]
    answer, streamed = server.openai.completions.create(**asked), [""] * 4
    for chunk in events(server.post("completions", **asked, stream=True)):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert [choice.text for choice in answer.choices] == streamed == [result["text"] for result in expected]
    assert answer.usage.prompt_tokens == sum(result["usage"]["prompt_tokens"] for result in expected[::2])
    assert answer.usage.completion_tokens == 32


def test_a_seed_of_minus_one_is_no_seed(server):
    asked = {"model": WRITER, "prompt": "fox", "temperature": 2, "seed": -1}
    assert len({server.openai.completions.create(**asked).choices[0].text for _ in range(3)}) > 1


def test_an_encoder_decoder_completes(server, translator):
    answer = server.openai.completions.create(model="translator", prompt="The fox")
    assert answer.choices[0].text == translator("The fox")["text"]


def test_a_chat_is_the_direct_call(server, writer):
    expected = writer([{"role": "system", "content": "Be brief."}, *HELLO], max_new_tokens=12)
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    asked = {"model": WRITER, "messages": [{"role": "developer", "content": parts}, *HELLO]}
    answer = server.openai.chat.completions.create(**asked, max_completion_tokens=12)
    assert (answer.choices[0].message.content, answer.usage.to_dict()) == (expected["text"], expected["usage"])

    usage = {"include_usage": True}
    first, *_, end, last = chunks = list(
        server.openai.chat.completions.create(**asked, max_tokens=12, stream=True, stream_options=usage)
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-2]) == expected["text"]
    assert (first.choices[0].delta.role, end.choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.to_dict() == expected["usage"]
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_reply_can_be_sent_back_as_it_came(server, writer):
    with server.openai.chat.completions.stream(model=WRITER, messages=HELLO) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    reply = server.openai.chat.completions.create(model=WRITER, messages=HELLO).choices[0].message
    expected = writer([*HELLO, {"role": "assistant", "content": reply.content}, *HELLO])["text"]
    for earlier in (reply, reply.model_dump(), streamed.model_dump()):
        answer = server.openai.chat.completions.create(model=WRITER, messages=[*HELLO, earlier, *HELLO])
        assert answer.choices[0].message.content == expected


def test_template_variables_reach_the_template(server, writer):
    variables = {"chat_template_kwargs": {"add_generation_prompt": False}}
    answer = server.openai.chat.completions.create(model=WRITER, messages=HELLO, extra_body=variables)
    assert answer.usage.to_dict() == writer(HELLO, **variables)["usage"] != writer(HELLO)["usage"]


def test_embeddings_are_the_direct_call_in_both_encodings(server, embedder):
    texts = ["fox", "the sea " * 20, *(["quick brown"] * 100)]
    expected = np.stack([result["text_embedding"] for result in embedder(texts)])
    answer = server.openai.embeddings.create(model="embedder", input=texts, encoding_format="float")
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
    assert [each.truncated for each in answer.data[:3]] == [False, True, False]
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == 3 + 16 + 400

    [packed] = server.post("embeddings", model="embedder", input="fox", encoding_format="base64").json()["data"]
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed["embedding"]), "<f4"), expected[0], atol=1e-5)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:  # it asks for base64 by itself
        [short] = client.embeddings.create(model="embedder", input="fox", dimensions=8).data
    np.testing.assert_allclose(short.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)


@pytest.mark.parametrize(
    ("route", "change", "param"),
    [
        ("completions", {"logprobs": 21}, "logprobs"),
        ("completions", {"frequency_penalty": 2.5}, "frequency_penalty"),
        ("completions", {"logit_bias": {"99999": 5}}, "logit_bias"),
        ("completions", {"logit_bias": {"fox": 5}}, "logit_bias.fox"),
        ("completions", {"best_of": 2}, "best_of"),
        ("completions", {"suffix": "."}, "suffix"),
        ("completions", {"prompt": [70, 99999]}, "prompt"),
        ("completions", {"prompt": [[70], [-1]]}, "prompt[1][0]"),
        ("completions", {"model": "translator", "prompt": [70]}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": "fox " * 5000, "stream": True}, "prompt"),
        ("completions", {"prompt": ["fox", "fox " * 5000]}, "prompt"),
        ("completions", {"max_token": 5}, "max_token"),
        ("completions", {"max_tokens": "5"}, "max_tokens"),
        ("completions", {"max_tokens": 4097}, "max_tokens"),
        ("completions", {"min_tokens": 4097}, "min_tokens"),
        ("completions", {"n": 10**12}, "n"),
        ("completions", {"temperature": -1}, "temperature"),
        ("completions", {"stop": [""]}, "stop[0]"),
        ("completions", {"stop": 5}, "stop"),
        ("completions", {"stream_options": {"include_usage": True}}, "stream_options"),
        ("completions", {"model": "translator", "echo": True}, "echo"),
        ("completions", {"model": "embedder"}, "model"),
        ("chat/completions", {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ("chat/completions", {"max_completion_tokens": 4097}, "max_completion_tokens"),
        ("chat/completions", {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].tool_call_id"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "messages[0].content"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
        ("chat/completions", {"messages": HELLO * 2049}, "messages"),
        ("chat/completions", {"chat_template_kwargs": {"a": [0] * 5000}}, "chat_template_kwargs"),
        ("chat/completions", {"continue_final_message": True}, "continue_final_message"),
        ("embeddings", {"input": [[1, 2]]}, "input"),
        ("embeddings", {"input": ["a"] * 2049}, "input"),
        ("embeddings", {"dimensions": 33}, "dimensions"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, change, param):
    error = refusal(server.post(route, **BODIES[route] | change))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_continuing_a_final_message_is_refused(server):
    body = BODIES["chat/completions"] | {"chat_template_kwargs": {"continue_final_message": True}}
    assert "continue_final_message is not supported" in refusal(server.post("chat/completions", **body))["message"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (CompletionRequest, CompletionCreateParams),
        (ChatRequest, chat.CompletionCreateParams),
        (ResponseRequest, responses.ResponseCreateParams),
        (EmbeddingRequest, EmbeddingCreateParams),
        (TranscriptionRequest, audio.TranscriptionCreateParams),
        (TranslationRequest, audio.TranslationCreateParams),
    ],
)
def test_each_of_openais_parameters_has_been_decided_on(ours, theirs):
    decided = [*(field.alias or name for name, field in ours.model_fields.items()), *ours.neutral]
    published = {name for form in typing.get_args(theirs) or [theirs] for name in form.__annotations__}
    assert "model" in published
    assert published <= {name.removesuffix("[]") for name in decided}
