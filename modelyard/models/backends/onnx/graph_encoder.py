"""Runs an encoder graph on sequences of any lengths."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from modelyard.errors import InputError
from modelyard.models.protocols import WANTED, Row, check_finite
from modelyard.runtime import cancellation, cuda
from modelyard.runtime.session import Array, Session

# Of one run, in rows times the longest row. It bounds memory, and on a CPU it keeps activations in the cache.
RUN_PLACES = {"cpu": 512, "cuda": 16_384}


def run_encoder(session: Session, rows: Sequence[Row], names: Sequence[str]) -> list[dict[str, Array]]:
    """Each row's outputs of those names. One of [batch, length, width] loses its padding."""
    results: list[dict[str, Array]] = [{} for _ in rows]
    lengths = [len(row["input_ids"]) for row in rows]
    for run in runs_of_like_length(lengths, _places(session, max(lengths, default=0))):
        cancellation.check()
        feeds = {name: np.zeros((len(run), lengths[run[0]]), port.dtype) for name, port in session.inputs.items()}
        for name, padded in feeds.items():
            for place, index in enumerate(run):
                padded[place, : lengths[index]] = rows[index].get(name, name in ("attention_mask", WANTED))
        for name, output in zip(names, session.run(feeds, list(names)), strict=True):
            check_finite(output)
            shares = np.split(output, feeds[WANTED].sum(axis=1).cumsum()[:-1]) if WANTED in feeds else output
            for index, values in zip(run, shares, strict=True):
                results[index][name] = (values[: lengths[index]] if output.ndim == 3 else values).copy()
    return results


def _places(session: Session, longest: int) -> int:
    """On a GPU, attention's scores and biases, [rows, heads, length, length], must stay within a kernel's reach."""
    if session.device.kind == "cpu":
        return RUN_PLACES["cpu"]
    pairs = cuda.MOST_ELEMENTS // int(session.metadata.get("heads", 1))
    if longest**2 > pairs:
        raise InputError(
            f"An input has {longest:,} tokens, and on a GPU this model can attend over {math.isqrt(pairs):,}. "
            "Shorten it, or use device='cpu'."
        )
    widths = [size for port in session.outputs.values() for size in port.shape[-1:] if isinstance(size, int)]
    return min(RUN_PLACES["cuda"], pairs // max(1, longest), cuda.MOST_ELEMENTS // max([1, *widths]))


def runs_of_like_length(lengths: Sequence[int], places: int) -> Iterator[list[int]]:
    """Indices of sequences of like length, the longest first."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(1, places // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count
