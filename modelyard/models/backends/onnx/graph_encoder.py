"""Runs an encoder graph on sequences of any lengths."""

from collections.abc import Iterator, Sequence

import numpy as np

from modelyard.errors import ModelError
from modelyard.runtime.session import Array, Session

# Of one run, in rows times the longest row. It bounds memory, and on a CPU it keeps activations in the cache.
RUN_PLACES = {"cpu": 1024, "cuda": 16_384}


def run_encoder(session: Session, rows: Sequence[Sequence[int]], output: str | None = None) -> list[Array]:
    """The graph's only output, or the named one, for each sequence, without padding: [tokens, width]."""
    outputs: dict[int, Array] = {}
    for run in _runs([len(row) for row in rows], RUN_PLACES[session.device.kind]):
        input_ids, mask = np.zeros((2, len(run), len(rows[run[0]])), session.inputs["input_ids"].dtype)
        for place, index in enumerate(run):
            input_ids[place, : len(rows[index])] = rows[index]
            mask[place, : len(rows[index])] = 1
        known = {"input_ids": input_ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        feeds = {name: known[name].astype(port.dtype, copy=False) for name, port in session.inputs.items()}
        (padded,) = session.run(feeds, [output] if output else None)
        if not np.isfinite(padded).all():
            raise ModelError(
                "The encoder's output is not finite. Its weights are damaged, or overflow in this precision."
            )
        outputs |= {index: padded[place, : len(rows[index])].copy() for place, index in enumerate(run)}
    return [outputs[index] for index in range(len(rows))]


def _runs(lengths: Sequence[int], places: int) -> Iterator[list[int]]:
    """Indices of sequences of like length, the longest first."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(1, places // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count
