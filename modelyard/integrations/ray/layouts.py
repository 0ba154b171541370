"""How inputs and outcomes lie in the Arrow tables of a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowPythonObjectArray

from modelyard.errors import ConfigError, ModelyardError, suggest

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@dataclass
class Columns:
    """A user's table, which gains two columns of Arrow's own types, fit for Parquet."""

    input: str
    output: str
    error: str
    _output_type: Any = None  # the last one seen, for a batch with no result to take it from

    def check(self, names: Sequence[str]) -> None:
        if self.input not in names:
            raise ConfigError(f"The data set has no column {self.input!r}. {suggest(self.input, names)}")
        for option, name, taken in (("output", self.output, names), ("error", self.error, [*names, self.output])):
            if name in taken:
                raise ConfigError(f"There is a column {name!r} already. Give {option}_column another name.")

    def read(self, batch: Any, *, arrays: bool = True) -> list[Any]:
        """`arrays` says whether Arrow's lists of numbers become arrays."""
        self.check(batch.column_names)
        column = batch[self.input]
        return [_with_arrays(value, column.type) if arrays else value for value in column.to_pylist()]

    def write(self, batch: Any, outcomes: list[Any]) -> Any:
        errors = [str(outcome) if isinstance(outcome, ModelyardError) else None for outcome in outcomes]
        results = [None if isinstance(outcome, ModelyardError) else outcome for outcome in outcomes]
        batch = batch.append_column(self.output, self._results(results))
        return batch.append_column(self.error, pa.array(errors, pa.string()))

    def _results(self, results: list[Any]) -> Any:
        if all(result is None for result in results):
            return pa.nulls(len(results), self._output_type)
        try:
            column = pa.array(list(map(_in_rows, results)))
        except (pa.ArrowException, OverflowError):  # a plugin may return anything
            return ArrowPythonObjectArray.from_objects(results)
        self._output_type = column.type
        return column


def _with_arrays(value: Any, kind: Any) -> Any:
    """Lists of numbers, such as audio samples, become arrays of the column's type."""
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {field.name: _with_arrays(value[field.name], field.type) for field in kind}
    if not (isinstance(value, list) and isinstance(kind, _LISTS)):
        return value
    while isinstance(kind, _LISTS):
        kind = kind.value_type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return value
    try:
        return np.array(value, kind.to_pandas_dtype())
    except (TypeError, ValueError):  # it is ragged or has nulls, which is for the pipeline to judge
        return value


def _in_rows(value: Any) -> Any:
    """Arrow takes arrays of one axis, and keeps their type. One with more axes becomes a list of those."""
    if isinstance(value, Mapping):
        return {key: _in_rows(part) for key, part in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return list(map(_in_rows, value))
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value
