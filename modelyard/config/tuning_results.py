"""ONNX Runtime's tuning results: which kernel was fastest for each operator and shape, on one kind of machine."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from modelyard.config.formats import unique_keys
from modelyard.config.records import describe_problem
from modelyard.errors import ConfigError, os_errors_as

MAX_BYTES = 64 << 20


@with_config({"extra": "forbid", "strict": True})
class TuningResults(TypedDict):
    ep: Annotated[str, Field(min_length=1)]  # the execution provider
    validators: dict[str, str]  # the versions and the device that the results hold for
    results: dict[str, dict[str, Annotated[int, Field(ge=-(2**31), lt=2**31)]]]  # operator, parameters, kernel


def read_results(path: Path) -> list[TuningResults]:
    with os_errors_as(ConfigError, f"Cannot read {path}"), path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{path} is not a file of tuning results: it is larger than {MAX_BYTES >> 20} MiB.")
    return parse_results(text, str(path))


def parse_results(text: str | bytes, origin: str) -> list[TuningResults]:
    try:
        tree: Any = json.loads(text, object_pairs_hook=unique_keys)
        json.dumps(tree, ensure_ascii=False).encode()  # half a surrogate pair would stop a model from loading
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid JSON: {error}.") from error
    if not isinstance(tree, list):
        raise ConfigError(f"{origin} should hold a list of objects, each with 'ep', 'validators' and 'results'.")
    try:
        return TypeAdapter(list[TuningResults]).validate_python(tree)
    except ValidationError as invalid:
        problem = describe_problem(invalid.errors()[0], "")
        raise ConfigError(f"{origin} does not hold tuning results: {problem}") from None
