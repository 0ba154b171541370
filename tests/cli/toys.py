"""Tiny pipelines for the command line's tests. The `imports` of a config file loads a copy of this module."""

import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from modelyard.errors import InputError, warn
from modelyard.pipelines import Pipeline
from modelyard.registry import PIPELINES

SCRIPT: dict[str, list[Any]] = {}  # for an input: what to raise, or to call, in each of its next runs
RUNS: list[Any] = []


class Toy(Pipeline):
    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, options, {}

    def preprocess(self, inputs: Any) -> Any:
        return {"value": inputs}


@PIPELINES.register_module("echo", "echo")
class Echo(Toy):
    def forward(self, inputs: Any, **options: Any) -> Any:
        value = inputs["value"]
        RUNS.append(str(value)[:20])
        if steps := SCRIPT.get(str(value)):
            if isinstance(step := steps.pop(0), BaseException):
                raise step
            step()
        if value == "fail":
            raise InputError("[red]No[/] good.")
        if value == "warn":
            warn("Take [b]care.")
        if value == os.environ.get("TOY_HANGS_AT"):
            time.sleep(60)
        if value == "bare":
            return np.arange(2)
        special = {"array": np.array([[1.5, np.nan]], np.float32), "object": object()}
        return {"echo": special.get(str(value), value), **options}


@PIPELINES.register_module("words", "words")
class Words(Toy):
    """Streams the words of a text, or of all the messages of a conversation."""

    def forward(self, inputs: Any) -> Any:
        return {"text": list(self.stream(inputs))[-1]["text"]}

    def stream(self, inputs: Any) -> Iterator[Any]:
        value = inputs["value"]
        text = ""
        for word in value.split() if isinstance(value, str) else [f"{m['role']}:{m['content']}" for m in value]:
            if word == os.environ.get("TOY_HANGS_AT"):
                time.sleep(60)
            text += f"<{word}>"
            yield {"delta": f"<{word}>", "text": text}
