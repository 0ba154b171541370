"""The arguments that name a pipeline, shared by the commands that build one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import modelyard

if TYPE_CHECKING:
    from modelyard.pipelines import Pipeline

Target = Annotated[
    str, typer.Argument(metavar="TASK_OR_CONFIG", help="A task, a config file, or a saved model's folder.")
]
ModelName = Annotated[
    str | None, typer.Option("--model", "-m", metavar="MODEL", help="A hub id, modelscope://owner/name, or a folder.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", "-s", metavar="KEY=VALUE", help="A keyword of build_pipeline. VALUE is JSON, or else text."),
]


def open_pipeline(target: str, model: str | None, settings: list[str] | None) -> "Pipeline":
    return modelyard.build_pipeline(**pipeline_keywords(target, model, settings))


def pipeline_keywords(target: str, model: str | None, settings: list[str] | None) -> dict[str, Any]:
    """What `build_pipeline` is called with."""
    keywords = parse_settings(settings or [])

    from modelyard.config import SUFFIXES
    from modelyard.hub.onnx_files import is_onnx
    from modelyard.registry import PIPELINES

    if Path(target).suffix.lower() in SUFFIXES:
        return {"config": target, "model": model, **keywords}
    if target in PIPELINES.modules or not ("/" in target or is_onnx(target) or Path(target).is_dir()):
        return {"task": target, "model": model, **keywords}
    if model is not None:
        raise typer.BadParameter(f"{target} names a model already. Put a task in its place.", param_hint="--model")
    return {"model": target, **keywords}


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    from pydantic_core import from_json

    keywords: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not key or not equals:
            raise typer.BadParameter(f"{setting!r} should look like max_new_tokens=32.", param_hint="--set")
        if key in ("task", "config", "model"):
            raise typer.BadParameter(f"give the {key} as TASK_OR_CONFIG or with --model.", param_hint="--set")
        try:
            keywords[key] = from_json(os.fsencode(text), allow_inf_nan=False)
        except ValueError:
            keywords[key] = text
    return keywords


def as_chat(value: object) -> object:
    """Text as a user's message. Anything else, such as a conversation, stays as it is."""
    return [{"role": "user", "content": value}] if isinstance(value, str) else value
