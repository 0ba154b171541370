"""Memory for attention caches, which graphs update in place."""

import math
import weakref
from typing import Any, NamedTuple, Self

import numpy as np

from modelyard.config import LoadOptions
from modelyard.errors import DeviceError
from modelyard.runtime import cuda
from modelyard.runtime.devices import Device
from modelyard.runtime.resources import reserve
from modelyard.runtime.session import Array, Session, View

_pad_sessions = weakref.WeakValueDictionary[tuple[np.dtype[Any], Device], Session]()


class CacheShape(NamedTuple):
    tensors: int  # a key and a value for each layer
    rows: int
    heads: int
    capacity: int  # positions
    head_size: int

    def within(self, allowed: int, rows: int, capacity: int, least_capacity: int = 1) -> Self:
        """This shape if it has room for `rows` and `capacity` in `allowed` elements, or else the next that has.

        The next one leaves room to grow, as far as `allowed` goes.
        """
        if rows <= self.rows and capacity <= self.capacity and math.prod(self) <= allowed:
            return self
        places = allowed // (self.tensors * self.heads * self.head_size)
        more_rows = power_of_two(max(rows, self.rows))
        more_capacity = power_of_two(max(capacity, self.capacity, least_capacity))
        rows = more_rows if more_rows * more_capacity <= places else rows
        return self._replace(rows=rows, capacity=max(capacity, min(more_capacity, places // rows)))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Buffer:
    """One zeroed block that holds all of a cache's tensors. The leading rows of each tensor are contiguous.

    It may lie where NumPy cannot reach. So every copy is a run of a one-node graph, and rows move without the host.
    """

    def __init__(self, shape: CacheShape, dtype: np.dtype[Any], device: Device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self._allocate()

    def view(self, tensor: int, rows: int, first_row: int = 0) -> View:
        row_bytes = math.prod(self.shape[2:]) * self.dtype.itemsize
        offset = (tensor * self.shape.rows + first_row) * row_bytes
        return View(self.device, self.dtype, (rows, *self.shape[2:]), self.address + offset)

    def copy_row(self, source: int, target: int, length: int) -> None:
        """Copy a row's first `length` positions, at least."""
        for tensor in range(self.shape.tensors):
            self._copy(self.view(tensor, 1, source), self.view(tensor, 1, target))

    def write_row(self, row: int, *parts: Array) -> None:
        """Store arrays of [tensors, heads, length, head size], end to end, from the start of a row."""
        for tensor, part in enumerate(np.ascontiguousarray(np.concatenate(parts, axis=2))):
            self._copy(View.of(part[None]), self.view(tensor, 1, row))

    def read_row(self, row: int, start: int, stop: int) -> Array:
        """A copy of some positions, in the shape that `write_row` takes."""
        values = np.empty(self.shape._replace(rows=1, capacity=stop - start), self.dtype)
        self._copy(self._whole(), View.of(values), (0, row, 0, start, 0))
        return values[:, 0]

    def grown(self, shape: CacheShape, lengths: dict[int, int]) -> Self:
        """A buffer of another shape with the same content, given how many positions of which rows are in use."""
        larger = type(self)(shape, self.dtype, self.device)
        self._copy(self._whole(), larger._whole())
        return larger

    def _allocate(self) -> None:
        shape, dtype, device = self.shape, self.dtype, self.device
        try:
            self._memory = cuda.Memory(device.number, math.prod(shape) * dtype.itemsize)
        except DeviceError as error:
            raise DeviceError(f"No memory on {device} for the cache. Lower attention_cache_mb. {error}") from error
        self.address: int = self._memory.address
        self._pad = _pad_session(dtype, device)
        zeros = np.zeros((shape.tensors, 1, 1, 1, 1), dtype)
        self._copy(View.of(zeros), self._whole())

    def _whole(self) -> View:
        return View(self.device, self.dtype, self.shape, self.address)

    def _copy(self, source: View, target: View, skipped: tuple[int, ...] = ()) -> None:
        """Copy what fits to the start of each of the target's axes, and zero the rest. The first axes are equal.

        A whole cache may have more elements than a kernel can index, so it is copied in parts.
        """
        before = -np.array(skipped or [0] * len(source.shape), np.int64)
        pads = np.concatenate([before, np.subtract(target.shape, source.shape) - before])
        count = cuda.MOST_ELEMENTS // max(math.prod(view.shape[1:]) for view in (source, target))
        for start in range(0, source.shape[0], count):
            binding = self._pad.bind()
            binding.input("source", _part(source, start, count))
            binding.output("target", _part(target, start, count))
            binding.run({"pads": pads})


def _part(view: View, start: int, count: int) -> View:
    """Up to `count` entries of its first axis."""
    length, *rest = view.shape
    address = view.address + start * math.prod(rest) * view.dtype.itemsize
    return view._replace(shape=(min(count, length - start), *rest), address=address)


class HostBuffer(Buffer):
    """On the CPU, NumPy makes the copies."""

    def _allocate(self) -> None:
        size = math.prod(self.shape) * self.dtype.itemsize  # np.zeros would ask for huge pages, and so fill the gaps
        self._array = np.frombuffer(reserve(size), self.dtype).reshape(self.shape)
        self.address = self._array.ctypes.data

    def copy_row(self, source: int, target: int, length: int) -> None:
        self._array[:, target, :, :length] = self._array[:, source, :, :length]

    def write_row(self, row: int, *parts: Array) -> None:
        np.concatenate(parts, axis=2, out=self._array[:, row, :, : sum(part.shape[2] for part in parts)])

    def read_row(self, row: int, start: int, stop: int) -> Array:
        return self._array[:, row, :, start:stop].copy()

    def grown(self, shape: CacheShape, lengths: dict[int, int]) -> Self:
        larger = type(self)(shape, self.dtype, self.device)
        for row, length in lengths.items():
            larger.write_row(row, self._array[:, row, :, :length])
        return larger


def _pad_session(dtype: np.dtype[Any], device: Device) -> Session:
    """Buffers share it, and its own arena goes with the last of them."""
    from onnx.parser import parse_model

    if session := _pad_sessions.get((dtype, device)):
        return session
    kind = "float" if dtype == np.float32 else dtype.name
    graph = f"copy ({kind}[] source, int64[] pads) => ({kind}[] target) {{ target = Pad(source, pads) }}"
    model = parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')
    _pad_sessions[dtype, device] = session = Session(model.SerializeToString(), device, LoadOptions(threads=1))
    return session


def allocate(shape: CacheShape, dtype: np.dtype[Any], device: Device) -> Buffer:
    return (HostBuffer if device.kind == "cpu" else Buffer)(shape, dtype, device)
