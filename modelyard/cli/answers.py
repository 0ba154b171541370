"""Answers inputs one at a time, streaming each answer to stdout."""

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from modelyard.cli.arguments import as_chat
from modelyard.cli.console import Status, emit, note, to_json
from modelyard.cli.lines import Row
from modelyard.errors import InputError, ModelyardError, StorageError, warn
from modelyard.tasks import OutputKeys

if TYPE_CHECKING:
    from modelyard.pipelines import Pipeline

PROMPT = ">>> "


def answer_all(pipe: "Pipeline", rows: Iterable[Row], *, chat: bool, as_json: bool) -> Status:
    """Answer every row. One that fails is reported, and the rest go on."""
    status = Status.OK
    for row in rows:
        try:
            _answer(pipe, row, as_chat(row.value) if chat else row.value, as_json)
        except StorageError:
            raise
        except ModelyardError as error:
            note(f"Error in input {row.line}: {error}")
            if as_json:
                emit(to_json({"error": str(error)}))  # so that the lines out still pair with the inputs
            status = Status.INPUTS_FAILED
    return status


def converse(pipe: "Pipeline", rows: Iterable[Row], *, chat: bool, as_json: bool) -> None:
    """Prompt for inputs until the user ends them. With `chat`, each one continues the conversation."""
    conversation: list[dict[str, Any]] = []
    note("Type an input and press Enter. Ctrl-C quits.", PROMPT, end="")
    for row in rows:
        messages = [*conversation, {"role": "user", "content": row.value}]
        try:
            result = _answer(pipe, row, messages if chat else row.value, as_json)
        except ModelyardError as error:
            note(f"Error: {error}")
        else:
            if chat:
                conversation = [
                    *messages,
                    {"role": "assistant", "content": result.get("answer", result.get(OutputKeys.TEXT, ""))},
                ]
        note(PROMPT, end="")
    note("")


def _answer(pipe: "Pipeline", row: Row, value: Any, as_json: bool) -> Mapping[str, Any]:
    """Print one input's answer. Return its fields, of which a result that is not a mapping has none."""
    if row.error:
        raise InputError(row.error)
    if as_json:
        whole = pipe(value)
        emit(to_json(whole))
        return _fields(whole)

    result = _fields(_stream(pipe.stream_generate(value)))
    if result.get(OutputKeys.TRUNCATED):
        warn(f"Input {row.line} was too long for the model, and was cut.")
    if result.get(OutputKeys.FINISH_REASON) == "length" and sys.stdout.isatty():
        note("(stopped at the length limit: see --set max_new_tokens=N)")
    return result


def _fields(result: object) -> Mapping[str, Any]:
    return result if isinstance(result, Mapping) else {}


def _stream(chunks: Iterable[Any]) -> object:
    """Print deltas as they come or, for a task that has none, the last chunk as JSON. Return that chunk."""
    chunk = None
    streamed = False
    try:
        for chunk in chunks:
            if OutputKeys.DELTA in _fields(chunk):
                emit(chunk[OutputKeys.DELTA], end="")
                streamed = True
    finally:
        if streamed:
            emit("")
    if not streamed:
        emit(to_json(chunk))
    return chunk
