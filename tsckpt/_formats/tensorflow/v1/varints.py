"""Writes packed varints, which is how V1 holds integers, bools and 16-bit floats."""

import functools

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._kernels.encoding import _wire
from tsckpt._transfer import workers
from tsckpt._transfer.stream import Stream, raw_stream
from tsckpt._transfer.workers import Scratch
from tsckpt._values.pieces import Elements

_MAX_VARINT_BYTES = 10
_ELEMENTS_PER_PART = 48 << 10
_PARTS_PER_TASK = 8


def varint_stream(array: Elements, dtype: DType, threads: int) -> Stream:
    """Passes over a large array twice, since a field's size comes before its bytes."""
    raw, step = raw_stream(array, dtype), _ELEMENTS_PER_PART * dtype.itemsize
    sizes = [0] * len(range(0, raw.size, step))
    in_place = None
    if isinstance(raw.content, np.ndarray) and raw.content.flags.c_contiguous:
        in_place = raw.content.reshape(-1).view(np.uint8).data

    def take(number: int, scratch: Scratch) -> memoryview:
        if in_place is not None:
            return in_place[number * step :][:step]
        items = scratch.take(min(step, raw.size - number * step))
        raw.fill(number * step, items, scratch.second)
        return items

    def measure(numbers: range, scratch: Scratch) -> int:
        for number in numbers:
            sizes[number] = _wire.encoded_size(take(number, scratch), dtype.kind, dtype.itemsize)
        return 0

    def encode(number: int, scratch: Scratch) -> memoryview:
        items = take(number, scratch.second)
        room = scratch.take(len(items) // dtype.itemsize * _MAX_VARINT_BYTES)
        return room[: _wire.encode(items, dtype.kind, dtype.itemsize, room)]

    if len(sizes) == 1:
        data = bytes(encode(0, Scratch()))
        return Stream(len(data), data, raw.size)
    numbers = range(len(sizes))
    groups = (numbers[i : i + _PARTS_PER_TASK] for i in numbers[::_PARTS_PER_TASK])
    workers.run((functools.partial(measure, group) for group in groups), threads)
    return Stream.in_parts(sizes, encode, raw.size)
