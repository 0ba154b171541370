"""Runs a family's graphs on a GPU and on the CPU, with the same inputs, and compares the results."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modelyard.config import LoadOptions
from modelyard.gpu_check.families import FAMILIES, SOURCE_LENGTH, VOCABULARY, Trial, noise, weights
from modelyard.graphs import Builder
from modelyard.graphs.batch import DecoderBatch, EncoderBatch
from modelyard.graphs.files import graph_files, new_graph
from modelyard.graphs.graph import Array
from modelyard.graphs.precision import Target
from modelyard.runtime.buffers import Buffer, CacheShape, allocate
from modelyard.runtime.devices import CPU, Device
from modelyard.runtime.session import Session, View

TOLERANCE = 0.05
"""Of a token's difference, over its length. Rounding stays under 0.02, and a wrong index or mask gives about 1."""

# Kernels change with the number of tokens: past 1 for products, 256 for sorting and attention, and 1,024 for softmax.
_TEXTS = [[1100, 257, 5], [7, 3], [1], [2] * 300]  # the lengths in each batch
_STEPS = [  # the new tokens of each sequence in each step. A sequence that joins is a fork of the first
    [[530], [1], [5]],
    [[36] * 7 + [17, 1], [1] * 9, [1, 260, 4, *[1] * 7], [1] * 10],
]
_SOURCES = 8


class Outcome(NamedTuple):
    difference: float = 0  # the largest of any token
    error: str = ""

    @property
    def passed(self) -> bool:
        return not self.error and self.difference <= TOLERANCE

    def __str__(self) -> str:
        if self.error:
            return f"did not run ({self.error})"
        return f"{'agrees' if self.passed else 'wrong'}, with a difference of {self.difference:.2g} (limit {TOLERANCE})"


def until_an_error(index: int, names: Sequence[str]) -> Iterator[Outcome]:
    """The outcomes of some families. After an error, what the GPU does in this process proves nothing."""
    for name in names:
        try:
            outcome = Outcome(max(_difference(trial, Device("cuda", index)) for trial in FAMILIES[name].trials))
        except Exception as error:
            yield Outcome(error=" ".join(str(error).split())[:600] or repr(error))
            return
        yield outcome


def write(trial: Trial, target: Target, folder: Path) -> Path:
    with new_graph(folder, target.device) as graph:
        batch = DecoderBatch(graph) if trial.decoder else EncoderBatch(graph)
        g = Builder(batch, {f"layer.{name}": array for name, array in weights().items()}, target).at("layer")
        for place, x in enumerate(trial.layers(g, batch.tokens)):
            if isinstance(batch, DecoderBatch):
                x = graph.op("Gather", x, batch.wanted, width=x.width)
            graph.output(f"result.{place}", x.cast(np.float32), [f"rows.{place}", x.width or "width"])
    return folder / graph_files(target.device)[0]


def _difference(trial: Trial, gpu: Device) -> float:
    """The CPU gets the graph that it would run in the GPU's place."""
    targets = Target(trial.precision, "cuda"), Target("fp32" if trial.precision == "fp16" else trial.precision, "cpu")
    run, results = _decode if trial.decoder else _encode, []
    with tempfile.TemporaryDirectory() as folder:
        for device, target in zip((gpu, CPU), targets, strict=True):
            results.append(list(run(Session(write(trial, target, Path(folder)), device, LoadOptions(threads=1)))))
    return max(itertools.starmap(_worst_token, zip(*results, strict=True)))


def _worst_token(found: Array, expected: Array) -> float:
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return float((np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


def _ids(lengths: Sequence[int]) -> Array:
    return np.random.default_rng(sum(lengths)).integers(VOCABULARY, size=(len(lengths), max(lengths)))


def _encode(session: Session) -> Iterator[Array]:
    for lengths in _TEXTS:
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        yield from session.run({"input_ids": _ids(lengths), "attention_mask": mask.astype(np.int64)})


def _decode(session: Session) -> Iterator[Array]:
    for steps in _STEPS:
        caches, past = _Caches(session), np.zeros(len(steps[0]), np.int32)
        for lengths in steps:
            new = np.array(lengths, np.int32)
            known, past = len(past), np.append(past, past[:1].repeat(len(new) - len(past)))
            caches.grow(known, len(new), int(past.max() + new.max()))
            wanted = np.maximum(new - 1, 1)
            results = [np.empty((wanted.sum(), port.shape[1]), np.float32) for port in caches.results.values()]
            feeds = {"input_ids": _ids(lengths), "past_lengths": past, "input_lengths": new, "logit_counts": wanted}
            caches.run(feeds | _further_feeds(session, past + new), results)
            yield from results
            past = past + new


def _further_feeds(session: Session, totals: Array) -> dict[str, Array]:
    sources = min(len(totals), _SOURCES)
    feeds: dict[str, Array] = {
        "final_lengths": totals,
        "source_indices": np.arange(len(totals), dtype=np.int32)[::-1] % sources,
        "cross_mask": (np.arange(SOURCE_LENGTH) < SOURCE_LENGTH - 41 * np.arange(sources)[:, None]).astype(np.int32),
    }
    for name, (dtype, shape) in session.inputs.items():
        if name.startswith("cross."):
            feeds[name] = noise(name, sources, shape[1], SOURCE_LENGTH, shape[3]).astype(dtype)
    return {name: array for name, array in feeds.items() if name in session.inputs}


class _Caches:
    """A decoder's keys, values and states. They stay on its device, and are moved in each way that the engine uses."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._groups: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for name, port in session.inputs.items():
            if name.startswith(("past.", "state.")):
                self._groups[port.dtype, *port.shape].append(name)
        self._buffers: list[Buffer] = []
        self.results = {name: port for name, port in session.outputs.items() if name.startswith("result.")}

    def grow(self, known: int, rows: int, positions: int) -> None:
        """The rows after the `known` ones become copies of the first."""
        old, self._buffers = self._buffers, []
        for names, before in itertools.zip_longest(self._groups.values(), old):
            dtype, (_, heads, length, size) = self._session.inputs[names[0]]
            shape = CacheShape(len(names), rows + 1, heads, length if isinstance(length, int) else positions + 3, size)
            if before is None:
                self._buffers.append(allocate(shape, dtype, self._session.device))
                continue
            kept = min(before.shape.capacity, shape.capacity)
            self._buffers.append(buffer := before.grown(shape, dict.fromkeys(range(known), kept)))
            buffer.write_row(known - 1, before.read_row(known - 1, 0, 1), before.read_row(known - 1, 1, kept))
            for row in range(known, rows):
                buffer.copy_row(0, row, kept)

    def run(self, feeds: dict[str, Array], results: Sequence[Array]) -> None:
        binding = self._session.bind()
        for names, buffer in zip(self._groups.values(), self._buffers, strict=True):
            for tensor, name in enumerate(names):
                binding.input(name, view := buffer.view(tensor, len(feeds["input_ids"])))
                binding.output(name.replace("past", "present").replace("state", "next_state"), view)
        for name, array in zip(self.results, results, strict=True):
            binding.output(name, View.of(array))
        binding.run(feeds)
