"""/v1/completions."""

import asyncio
import functools
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BaseModel, Discriminator, Field, NonNegativeInt, Tag

from modelyard.generation.options import MAX_LOGPROBS
from modelyard.preprocessors.base import steps_of
from modelyard.server import bounds
from modelyard.server.bodies import Texts, json_response, new_router
from modelyard.server.choices import Answer, Choices, Result
from modelyard.server.errors import ApiError, naming
from modelyard.server.events import ALSO_STREAMS, EventStream
from modelyard.server.generation import Generation
from modelyard.server.growth import new_text
from modelyard.server.logprobs import CompletionLogprobs, CompletionScores
from modelyard.server.served import Served, TheService
from modelyard.server.visits import VISIT

router = new_router("OpenAI")

_Ids = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, fail_fast=True)]


def _kind_of_prompt(prompt: Any) -> str:
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    return "<ids>" if isinstance(first, int) else "<lists>" if isinstance(first, list) else "<texts>"


class CompletionRequest(Generation):
    neutral = {"best_of": (1,), "suffix": ("",)}

    prompt: Annotated[
        Annotated[Texts, Tag("<texts>")]
        | Annotated[_Ids, Tag("<ids>")]
        | Annotated[list[_Ids], Field(min_length=1, fail_fast=True), Tag("<lists>")],
        Discriminator(_kind_of_prompt),
    ]
    max_tokens: NonNegativeInt | None = None
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS, description="How many alternatives each token gets.")


class CompletionChoice(BaseModel):
    index: int
    text: str
    finish_reason: Literal["stop", "length"]
    logprobs: CompletionLogprobs | None


class Completion(Answer):
    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


@router.post("/completions", response_model=Completion, responses=ALSO_STREAMS)
async def create_completion(request: CompletionRequest, service: TheService) -> Response:
    """Continue one prompt, or several."""
    served, limits = service.find(request.model, "completions"), service.limits
    prompts: list[Any] = [request.prompt] if isinstance(request.prompt[0], int) else request.prompt
    bounds.check_sequences(len(prompts) * request.choices, limits, "n" if request.n else "prompt")
    VISIT.get().reserve(len(prompts) * request.choices)
    inputs = prompts
    if not isinstance(prompts[0], str):
        inputs = [{"input_ids": ids} for ids in prompts]
        bounds.check_ids(prompts, limits, "prompt")
        with naming("prompt"):
            prompts = await served.run(functools.partial(_spelled, served, prompts))
    bounds.check_texts(prompts, limits, "prompt")

    options = {**served.default_length(limits), **request.options(served, limits, "max_tokens")}
    continues = served.takes("return_full_text")
    if continues and request.echo is not None:
        options["return_full_text"] = request.echo
    elif request.echo:
        raise ApiError("'echo' does not apply to an encoder-decoder, whose text does not continue the prompt.", "echo")
    echo = bool(options.get("return_full_text", served.defaults.get("return_full_text")))
    if request.logprobs is not None:
        if served.tokenizer is None:
            raise ApiError("This model's pipeline gives no log-probabilities.", "logprobs")
        options |= dict.fromkeys(("logprobs", "prompt_logprobs") if echo else ("logprobs",), request.logprobs)
        if echo and request.max_tokens == 1:  # harnesses drop the last score unseen, and an end token would have none
            options["eos_token_id"] = ()
    if only_reads := request.max_tokens == 0:
        options["max_new_tokens"] = 1  # the least that a pipeline writes

    def revise(index: int, result: Result) -> Result:
        return _unwritten(result, prompts[index // request.choices] * echo) if only_reads else result

    @functools.cache
    def scores(index: int) -> CompletionScores | None:
        if request.logprobs is None or served.tokenizer is None:
            return None
        return CompletionScores(served.tokenizer, prompts[index // request.choices] * continues)

    def piece(index: int, chunk: Result) -> list[dict[str, Any]]:
        logprobs = score(chunk) if (score := scores(index)) else None
        return [{"text": new_text(chunk), "finish_reason": chunk.get("finish_reason"), "logprobs": logprobs}]

    def answer(results: list[Result]) -> Response:
        each = [CompletionChoice(index=index, **piece(index, result)[0]) for index, result in enumerate(results)]
        return json_response(Completion(**heading, choices=each, **choices.totals))

    choices = Choices(served, request, inputs, options, "prompt", revise=revise)
    heading = choices.heading("cmpl-")
    if request.stream:
        events = choices.events({**heading, "object": "text_completion"}, piece, whole=only_reads)
        return await EventStream.start(events)
    results = await choices.results()
    return answer(results) if request.logprobs is None else await asyncio.to_thread(answer, results)


def _unwritten(result: Result, text: str) -> Result:
    """The result without the one token that it generated."""
    usage = {**result["usage"], "completion_tokens": 0}
    return {**result, "text": text, "finish_reason": "length", "logprobs": [], "usage": usage}


def _spelled(served: Served, prompts: list[list[int]]) -> list[str]:
    """The text of each, which an echo repeats and offsets count in. The model reads the ids themselves."""
    steps, tokenizer = steps_of(served.pipe.preprocessor), served.tokenizer
    if tokenizer is None or len(steps) != 1 or served.confinement.applies or not served.takes("return_full_text"):
        raise ApiError("This model's pipeline takes no token ids. Send text.", "prompt")
    special = set(tokenizer.special_ids.values())
    return [tokenizer.decode(ids, keep=special) for ids in prompts]
