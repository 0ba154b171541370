"""From a classifier's logits to scores, as transformers' pipelines compute them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from modelyard.errors import ModelError
from modelyard.generation.search import log_softmax
from modelyard.graphs.graph import Array

Function = Literal["softmax", "sigmoid", "none"]


class Labelled(TypedDict):
    labels: list[str]
    scores: list[float]


def usual_function(config: Mapping[str, Any], label_count: int) -> Function:
    if config.get("problem_type") == "regression":
        return "none"
    if config.get("problem_type") == "multi_label_classification" or label_count == 1:
        return "sigmoid"
    stated: Function = config.get("function_to_apply") or "softmax"
    return stated


def scores_of(logits: Array, function: Function) -> Array:
    """A softmax is over the last axis."""
    if function == "none":
        return logits
    scores: Array = np.exp(log_softmax(logits) if function == "softmax" else -np.logaddexp(0, -logits))
    return scores


def check_labels(labels: Sequence[str], logits: Array) -> None:
    if len(labels) != logits.shape[-1]:
        raise ModelError(f"config.json names {len(labels)} labels, and the model's head has {logits.shape[-1]}.")


def best_first(labels: Sequence[str], scores: Array, top_k: int | None = None) -> Labelled:
    check_labels(labels, scores)
    order = np.argsort(-scores, kind="stable")[:top_k]
    return {"labels": [labels[place] for place in order], "scores": scores[order].tolist()}
