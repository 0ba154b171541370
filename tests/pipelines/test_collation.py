from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard import Pipeline
from modelyard.errors import PipelineError


class Total(Pipeline):
    def __init__(self, **options):
        super().__init__(**options)
        self.shapes = []

    def preprocess(self, inputs):
        ids = np.array([inputs], np.int64)
        return {"ids": ids, "mask": np.ones_like(ids), "name": str(inputs)}

    def forward(self, inputs):
        self.shapes.append(inputs["ids"].shape)
        return {"total": (inputs["ids"] * inputs["mask"]).sum(axis=1), "name": inputs["name"], "version": 1}

    def postprocess(self, outputs):
        assert outputs["total"].shape == (1,)
        return {**outputs, "total": outputs["total"].item()}


class PaddedTotal(Total):
    padding = {"ids": -7, "mask": 0}


RAGGED = [(1,), (1, 2), (3,), (4, 5), (6, 7, 8)]


@pytest.mark.parametrize(
    ("cls", "batch_size", "shapes"),
    [
        (Total, None, [(1, 1), (1, 2), (1, 1), (1, 2), (1, 3)]),
        (Total, 8, [(2, 1), (2, 2), (1, 3)]),
        (PaddedTotal, 8, [(5, 3)]),
        (PaddedTotal, 2, [(2, 1), (2, 2), (1, 3)]),
    ],
)
def test_which_items_share_a_batch(cls, batch_size, shapes):
    pipe = cls()
    assert [result["total"] for result in pipe(RAGGED, batch_size=batch_size)] == [1, 3, 3, 9, 21]
    assert pipe.shapes == shapes


@pytest.mark.parametrize("cls", [Total, PaddedTotal])
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(-99, 99), max_size=6).map(tuple), max_size=50), st.integers(1, 7))
def test_batched_equals_single(cls, inputs, batch_size):
    pipe = cls()
    assert pipe(inputs, batch_size=batch_size) == [pipe(one) for one in inputs]
    assert all(rows <= batch_size for rows, _ in pipe.shapes)


def test_every_axis_is_padded_at_its_end():
    batch = PaddedTotal().collate([{"ids": np.ones((1, 1, 2), np.int8)}, {"ids": np.ones((1, 2, 1), np.int8)}])
    assert batch["ids"].tolist() == [[[1, 1], [-7, -7]], [[1, -7], [1, -7]]]
    assert batch["ids"].dtype == np.int8


def test_a_forward_written_for_batches_gets_one_whatever_the_call():
    class Lengths(Pipeline):
        def forward(self, inputs):
            return [len(text) for text in inputs]

    pipe = Lengths(batch_size=4)
    assert [pipe("abc"), *pipe(["abc"]), *pipe.stream_generate("abc"), pipe("abc", on_error="return")] == [3] * 4


def test_an_overridden_collate_takes_any_shapes():
    class Counts(Pipeline):
        def collate(self, items):
            return {"parts": list(items)}

        def forward(self, inputs):
            return [(len(part), len(inputs["parts"])) for part in inputs["parts"]]

    inputs = [np.zeros(2), np.zeros(5)]
    assert Counts()(inputs, batch_size=2) == [(2, 2), (5, 2)]
    assert Counts()(inputs) == [(2, 1), (5, 1)]


def test_named_tuples_keep_their_names():
    class Pair(NamedTuple):
        left: Any
        right: Any

    class Swap(Pipeline):
        def forward(self, inputs):
            return Pair(inputs.right, inputs.left)

    assert [pair.left for pair in Swap()([Pair("a", "b"), Pair("c", "d")], batch_size=2)] == ["b", "d"]


def test_a_torch_tensor_is_split_like_an_array():
    import torch

    class Tensors(Pipeline):
        def forward(self, inputs):
            return torch.tensor(inputs)

    assert [row.tolist() for row in Tensors()([1, 2], batch_size=2)] == [[1], [2]]


@pytest.mark.parametrize(
    ("item", "output", "message"),
    [
        (np.zeros(3), None, r"leading axis of 1. One is \(3,\)"),
        ("a", np.zeros(5), "5 rows for a batch"),
        ("a", {"length": 2}, "a row for each item"),
    ],
)
def test_hooks_that_cannot_be_batched_are_told_why(item, output, message):
    class Fixed(Pipeline):
        def forward(self, inputs):
            return output

    with pytest.raises(PipelineError, match=message):
        Fixed()([item, item], batch_size=2)
