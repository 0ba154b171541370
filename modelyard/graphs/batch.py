"""A batch inside a graph. Layers see only its real tokens, end to end; only portable attention pads them."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from modelyard.graphs.graph import Graph, Value
from modelyard.graphs.precision import Target


class Batch:
    """Moves values between [rows, columns, width] and [tokens, width], given which places are `real`."""

    def __init__(self, graph: Graph, input_ids: Value) -> None:
        self.graph = graph
        self._input_ids = input_ids
        self.column_count = graph.op("Gather", graph.op("Shape", input_ids, dtype=np.int64), graph.ints(1))
        self.columns = graph.op("Range", graph.ints(0), self.column_count, graph.ints(1))

    real: Value
    """[rows, columns] of booleans."""

    offsets: Value
    """The position of each place in its sequence, [rows or 1, columns]."""

    key_count: Value
    """How many positions a token can attend to, at most."""

    def sequences(self, x: Value) -> Value:
        """What native attention must know of each row, whose tokens `x` has. Without a cache, that is their number."""
        return self.graph.op("ReduceSum", self.real.cast(np.int32), self.graph.ints([1]))

    @property
    def final_lengths(self) -> Value:
        """For each token, the length of its sequence, with the part of its prompt that is still to come."""
        raise NotImplementedError("only a decoder's rotary embedding can depend on the length")

    @functools.cached_property
    def distances(self) -> Value:
        """From each place to each key: [rows or 1, columns, keys]."""
        graph = self.graph
        keys = graph.op("Range", graph.ints(0), self.key_count.cast(np.int64), graph.ints(1))
        return graph.op("Sub", keys, graph.op("Unsqueeze", self.offsets, graph.ints([2])))

    @functools.cached_property
    def tokens(self) -> Value:
        return self._pack_scalars(self._input_ids)

    @functools.cached_property
    def positions(self) -> Value:
        return self._spread(self.offsets)

    def pad(self, x: Value) -> Value:
        """Padding gets a copy of some real token, which attention then masks."""
        return self.graph.op("Gather", x, self._token_at_place, width=x.width)

    def pack(self, x: Value) -> Value:
        flat = self.graph.op("Flatten", x, axis=2)
        return self.graph.op("Gather", flat, self._place_of_token, width=x.width)

    @functools.cached_property
    def _place_of_token(self) -> Value:
        return self._indices(self.real)

    @functools.cached_property
    def _token_at_place(self) -> Value:
        graph = self.graph
        counts = graph.op("CumSum", self._flat(self.real.cast(np.int64)), graph.ints(0))
        return graph.op("Reshape", counts + -1, graph.op("Shape", self.real, dtype=np.int64))

    def _spread(self, x: Value) -> Value:
        """A value for each token, from one that broadcasts to [rows, columns]."""
        shape = self.graph.op("Shape", self._input_ids, dtype=np.int64)
        return self._pack_scalars(self.graph.op("Expand", x, shape))

    def _pack_scalars(self, x: Value) -> Value:
        return self.graph.op("Gather", self._flat(x), self._place_of_token)

    def _indices(self, places: Value) -> Value:
        return self._flat(self.graph.op("NonZero", self._flat(places), dtype=np.int64))

    def _flat(self, x: Value) -> Value:
        return self.graph.op("Reshape", x, self.graph.ints([-1]))


class EncoderBatch(Batch):
    """Padded rows and their mask, as transformers' encoders take them."""

    def __init__(self, graph: Graph, dtype: DTypeLike = np.int64, further: Sequence[str] = ()) -> None:
        super().__init__(graph, graph.input("input_ids", dtype, ["batch", "length"]))
        self.real = graph.input("attention_mask", dtype, ["batch", "length"]).cast(bool)
        self.offsets = graph.op("Unsqueeze", self.columns, graph.ints([0]))
        self.key_count = self.column_count
        self.inputs = {name: self._pack_scalars(graph.input(name, dtype, ["batch", "length"])) for name in further}

    def positions_after(self, pad_id: int) -> Value:
        graph, ids = self.graph, self._input_ids.cast(np.int64)
        counted = graph.op("Not", graph.op("Equal", ids, graph.ints(pad_id), dtype=bool)).cast(np.int64)
        return self._pack_scalars(graph.op("CumSum", counted, graph.ints(1)) * counted + pad_id)

    def marked(self, name: str) -> Value:
        """Where the tokens lie among the packed ones, for which that input is not 0."""
        return self._indices(self.inputs[name].cast(bool))

    def zero_padded(self, x: Value) -> Value:
        return self.pad(x) * self.graph.op("Unsqueeze", self.real.cast(x.dtype), self.graph.ints([2]))

    @functools.cached_property
    def first_tokens(self) -> Value:
        """Where each row's first token lies among the packed ones."""
        counts = self.graph.op("ReduceSum", self.real.cast(np.int64), self.graph.ints([1]), keepdims=0)
        return self.graph.op("CumSum", counts, self.graph.ints(0), exclusive=1)

    def last_tokens(self, token: int) -> Value:
        """Where the last token with that id in each row lies among the packed ones."""
        graph = self.graph
        found = graph.op("Equal", self._input_ids.cast(np.int64), graph.ints(token), dtype=bool)
        places = graph.op("And", found, self.real).cast(np.int64) * self._token_at_place
        return graph.op("ReduceMax", places, graph.ints([1]), keepdims=0)

    def output(self, name: str, x: Value) -> None:
        """Give out a value as [rows, columns, width], with zeros for padding."""
        self.graph.output(name, self.zero_padded(x), ["batch", "length", x.width or "width"])


class FrameBatch(Batch):
    """Rows that all have `length` frames, so that there is no padding and packing moves nothing."""

    def __init__(self, graph: Graph, length: int) -> None:
        self.graph = graph
        self._length = length

    def sequences(self, x: Value) -> Value:
        graph = self.graph
        rows = graph.op("Div", graph.op("Shape", x, dtype=np.int64, end=1), graph.ints(self._length))
        shape = graph.op("Concat", rows, graph.ints([1]), axis=0)
        return graph.op("Expand", graph.constant(np.array(self._length, np.int32)), shape)

    def pad(self, x: Value) -> Value:
        return self.graph.op("Reshape", x, self.graph.ints([-1, self._length, x.width or 0]), width=x.width)

    def pack(self, x: Value) -> Value:
        return self.graph.op("Flatten", x, axis=2, width=x.width)


class SingleBatch(FrameBatch):
    """One row of any length."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def sequences(self, x: Value) -> Value:
        return self.pad(self.graph.op("Shape", x, dtype=np.int64, end=1).cast(np.int32))

    def pad(self, x: Value) -> Value:
        return self.graph.op("Unsqueeze", x, self.graph.ints([0]), width=x.width)


class DecoderBatch(Batch):
    """Rows that each add some tokens to their own cache. docs/export.md gives the signature."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, graph.input("input_ids", np.int64, ["batch", "length"]))
        past, new, wanted = (
            graph.input(name, np.int32, ["batch"]) for name in ("past_lengths", "input_lengths", "logit_counts")
        )
        self.past_lengths, self.new_lengths = past, new
        totals = past + new
        self.last_positions = totals + -1
        self.key_count = graph.op("Max", graph.op("ReduceMax", totals, keepdims=0), self.column_count.cast(np.int32))
        self.offsets = self._column(past) + self.columns
        self.real = graph.op("Less", self.columns, self._column(new), dtype=bool)
        late = graph.op("GreaterOrEqual", self.columns, self._column(graph.op("Sub", new, wanted)), dtype=bool)
        self.wanted = graph.op(
            "Gather", self._flat(self._token_at_place), self._indices(graph.op("And", self.real, late))
        )

    @functools.cached_property
    def final_lengths(self) -> Value:
        return self.per_token(self.graph.input("final_lengths", np.int32, ["batch"]))

    def per_token(self, per_row: Value) -> Value:
        return self._spread(self._column(per_row))

    def _column(self, per_row: Value) -> Value:
        return self.graph.op("Unsqueeze", per_row.cast(np.int64), self.graph.ints([1]))


class Lane:
    """A cache of blocks, and the table of each sequence's blocks in it. Layers that keep the same span share one."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._shape: list[int | str] = [f"{prefix}blocks", 1]
        self.sequences = graph.input(f"{prefix}sequences", np.int32, ["sequences", f"{prefix}columns"])
        self.cache = graph.input(f"{prefix}cache", np.uint8, self._shape)
        self._filled: Counter[Hashable] = Counter()

    def place(self, size: int, use: Hashable = None) -> int:
        """Where in a block one more layer of `size` bytes starts. A block serves one `use` at a time."""
        self._filled[use] += size
        self._shape[1] = max(self._filled.values())
        return self._filled[use] - size


class PagedBatch(Batch):
    """The tokens that some sequences add to their caches. They arrive packed, and nothing is ever padded.

    `wanted` lists the tokens that get logits. `kernels/c/attention.c` describes the other inputs.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tokens, self.positions = (graph.input(name, np.int64, ["tokens"]) for name in ("input_ids", "positions"))
        self.wanted = graph.input("wanted", np.int64, ["wanted"])
        self.lane = functools.cache(functools.partial(Lane, graph))

    @functools.cached_property
    def sources(self) -> Value:
        return self.graph.input("sources", np.int32, ["sources", "source_columns"])

    @functools.cached_property
    def final_lengths(self) -> Value:
        return self.graph.input("final_lengths", np.int64, ["tokens"])


def decoder_batch(graph: Graph, target: Target) -> DecoderBatch | PagedBatch:
    return PagedBatch(graph) if target.kernels == "native" else DecoderBatch(graph)
