"""text-summarization: a text, shortened by an encoder-decoder."""

from collections.abc import Collection, Mapping
from typing import Any

from modelyard.pipelines.generating import GENERATED_KEYS
from modelyard.pipelines.tasks.text2text_generation import SubTaskPipeline
from modelyard.registry import register_task
from modelyard.tasks import Inputs, Tasks

_SUB_TASK = "summarization"


def _only_summarizes(config: Mapping[str, Any], files: Collection[str]) -> bool:
    return list(config.get("task_specific_params") or ()) == [_SUB_TASK] and config.get("model_type") != "t5"


@register_task(
    Tasks.text_summarization,
    aliases=("summarization",),
    default_model="facebook/bart-large-cnn",
    input=Inputs.TEXT,
    result_keys=GENERATED_KEYS,
    routes=("completions",),
    recognises=_only_summarizes,
)
class TextSummarizationPipeline(SubTaskPipeline):
    default_sub_task = _SUB_TASK
