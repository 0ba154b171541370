"""Runs an encoder graph on sequences of any lengths."""

from collections.abc import Iterator, Sequence

import numpy as np

from modelyard.models.protocols import WANTED, Row, check_finite
from modelyard.runtime import cancellation
from modelyard.runtime.session import Array, Session

# Of one run, in rows times the longest row. It bounds memory, and on a CPU it keeps activations in the cache.
RUN_PLACES = {"cpu": 512, "cuda": 16_384}


def run_encoder(session: Session, rows: Sequence[Row], names: Sequence[str]) -> list[dict[str, Array]]:
    """Each row's outputs of those names. One of [batch, length, width] loses its padding."""
    results: list[dict[str, Array]] = [{} for _ in rows]
    lengths = [len(row["input_ids"]) for row in rows]
    for run in runs_of_like_length(lengths, RUN_PLACES[session.device.kind]):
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


def runs_of_like_length(lengths: Sequence[int], places: int) -> Iterator[list[int]]:
    """Indices of sequences of like length, the longest first."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(1, places // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count
