"""Writes packed varints, which is how V1 holds integers, bools and 16-bit floats."""

import functools

from tsckpt._core.dtypes import DType
from tsckpt._formats.raw import byte_source
from tsckpt._kernels import _varints
from tsckpt._transfer import workers
from tsckpt._transfer.stream import Stream
from tsckpt._transfer.workers import Scratch
from tsckpt._values.lazy import Elements

_MAX_VARINT_BYTES = 10
_ELEMENTS_PER_SEGMENT = 128 << 10


def varint_stream(array: Elements, dtype: DType, threads: int) -> Stream:
    """Passes over the array twice, since a field's size comes before its bytes."""
    source, segment = byte_source(array, dtype), _ELEMENTS_PER_SEGMENT * dtype.itemsize
    starts = range(0, array.nbytes, segment)
    sizes = dict.fromkeys(starts, 0)

    def take(start: int, scratch: Scratch) -> memoryview:
        return source(start, min(segment, array.nbytes - start), scratch)

    def measure(start: int, scratch: Scratch) -> int:
        sizes[start] = _varints.encoded_size(take(start, scratch), dtype.kind, dtype.itemsize)
        return 0

    def encode(start: int, scratch: Scratch) -> memoryview:
        items = take(start, scratch)
        room = scratch.second.take(len(items) // dtype.itemsize * _MAX_VARINT_BYTES)
        return room[: _varints.encode(items, dtype.kind, dtype.itemsize, room)]

    workers.run((functools.partial(measure, start) for start in starts), threads)
    segments = ((sizes[start], functools.partial(encode, start)) for start in starts)
    return Stream(sum(sizes.values()), segments, array.nbytes)
