"""/v1/pipelines/{name}: any task, with its own inputs, options and result."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Response
from pydantic import Field

from modelyard.errors import ModelyardError
from modelyard.generation import GenerationOptions
from modelyard.pipelines.items import is_one_input
from modelyard.preprocessors.text.preprocessor import is_conversation
from modelyard.registry.tasks import task_named
from modelyard.server import bounds
from modelyard.server.bodies import Parameters, json_response, new_router, strings
from modelyard.server.bounds import Limits
from modelyard.server.errors import ApiError, explain, naming, over_limit
from modelyard.server.events import ALSO_STREAMS, EventStream
from modelyard.server.served import Served, TheService, only
from modelyard.server.visits import VISIT
from modelyard.tasks import Inputs

router = new_router("Any pipeline")

_WIDTH_OPTIONS = ("num_beams", "num_return_sequences", "best_of")


class PipelineRequest(Parameters):
    input: Any = Field(description='One input, or a list of them. {"base64": "..."} stands for bytes.')
    options: dict[str, Any] | None = Field(None, description="The keywords of a call to the pipeline.")
    stream: bool | None = None
    deltas: bool | None = Field(None, description="Whether a stream leaves out the text that it has already sent.")


@router.post("/pipelines/{name:path}", response_model=Any, responses=ALSO_STREAMS)
async def run_pipeline(name: str, request: PipelineRequest, service: TheService) -> Response:
    """Call a pipeline by its model's id, or by its task if no other has the same. The body is the call's result."""
    task = task_named(name)
    implied = {} if name in service.served else task.options_in(name)
    of_task = [served for served in service.served.values() if served.pipe.task == task.name]
    of_task = [served for served in of_task if implied.items() <= served.defaults.items()] or of_task
    request = request.model_copy(update={"options": implied | (request.options or {})})
    served = service.find(of_task[0].name if len(of_task) == 1 and name not in service.served else name)
    if request.deltas and not request.stream:
        raise ApiError("'deltas' needs 'stream' to be true.", "deltas")
    inputs, options = await asyncio.to_thread(_checked, served, request, service.limits)
    with naming("input", "options"):
        if request.stream:
            chunks = served.stream(inputs, options)
            return await EventStream.start(_deltas(chunks) if request.deltas else chunks)
        result = await only(served.call(inputs, options))
    result = list(map(_or_error, result)) if isinstance(result, list) else _or_error(result)
    return await asyncio.to_thread(json_response, result)


async def _deltas(chunks: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
    """A chunk with a `delta` loses its `text`, and keeps only what is new of its other texts. Calls come at the end."""
    sent = {"reasoning": 0, "answer": 0}
    async with aclosing(chunks):
        async for chunk in chunks:
            if isinstance(chunk, Mapping) and "delta" in chunk:
                repeated = ("text",) if "finish_reason" in chunk else ("text", "tool_calls")
                chunk = {key: value for key, value in chunk.items() if key not in repeated}
                for key in sent.keys() & chunk.keys():
                    chunk[key], sent[key] = chunk[key][sent[key] :], len(chunk[key])
            yield chunk


def _or_error(result: Any) -> Any:
    """With `on_error="return"`, an error takes its input's place."""
    return explain(result).body if isinstance(result, ModelyardError) else result


def _checked(served: Served, request: PipelineRequest, limits: Limits) -> tuple[Any, dict[str, Any]]:
    bounds.check_size(request.options, "options")
    bounds.check_characters(strings(request.options), limits, "options")
    inputs, options = _with_bytes(request.input), dict(request.options or {})
    bounds.check_texts(strings(inputs), limits, "input")
    if reserved := options.keys() & {"self", "inputs"}:  # Python would take them for the call's own arguments
        raise ApiError(f"There is no option {min(reserved)!r}.", "options")

    listed = [inputs] if is_one_input(inputs) else inputs
    sequences = len(listed) * max(1, *(_count(options, key) for key in _WIDTH_OPTIONS))
    bounds.check_sequences(sequences, limits, "input")
    _check_repeats(listed, options, limits)
    if served.pipe.requests_at_once:
        VISIT.get().reserve(sequences)
    if issubclass(served.pipe.Options, GenerationOptions):
        for key in bounds.LENGTH_OPTIONS:
            bounds.check_new_tokens(_count(options, key), limits, f"options.{key}")
        if not (options.get("max_new_tokens") or options.get("max_length")):
            options = {key: value for key, value in options.items() if key not in ("max_new_tokens", "max_length")}
            options |= served.default_length(limits)
    if (kind := served.task.input).suffixes and strings(inputs):  # to the pipeline, a string is a path
        raise ApiError(kind.over_http, "input")
    if kind == Inputs.AUDIO and served.takes("max_duration"):
        options |= _duration(served, options, limits)
    return inputs, options


def _check_repeats(inputs: list[Any], options: dict[str, Any], limits: Limits) -> None:
    """A model reads each text with the options' texts, and once for each label."""
    times = sum(1 if is_conversation(each) else len(strings(each)) for each in inputs)
    labels = options.get("candidate_labels")
    if isinstance(labels := labels.split(",") if isinstance(labels, str) else labels, list):
        bounds.check_count(times := times * len(labels), limits, "input")
        options = {**options, "candidate_labels": labels}
    bounds.check_repeats(strings(options), times, limits, "options")


def _count(options: dict[str, Any], key: str) -> int:
    """A pipeline would also take "99999" for a number, which must not slip past a limit."""
    value = options.get(key)
    if value is not None and not (isinstance(value, int) and value >= 0):
        raise ApiError(f"'options.{key}' must be a whole number, and not negative.", f"options.{key}")
    return value or 0


def _duration(served: Served, options: dict[str, Any], limits: Limits) -> dict[str, Any]:
    longest = served.longest_audio(limits)
    asked = options.get("max_duration") or longest
    if not isinstance(asked, int | float) or asked > longest:
        raise over_limit("'options.max_duration' must be seconds", longest, "audio_seconds", "options.max_duration")
    return {"max_duration": asked}


def _with_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_bytes(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"base64"}:
        return {key: _with_bytes(item) for key, item in value.items()}
    try:
        return base64.b64decode("".join(value["base64"].split()), validate=True)
    except (AttributeError, ValueError) as error:
        raise ApiError("A 'base64' value is not valid base64.", "input") from error
