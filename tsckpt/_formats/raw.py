"""Elements as they lie in memory, in C order: how most formats hold numbers."""

import math

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import DType
from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._kernels.engine._plan import Copy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.copying import swap_bytes
from tsckpt._transfer.plan import Payload, Work
from tsckpt._transfer.scratch import Scratch
from tsckpt._transfer.stream import WRITE_SEGMENT_BYTES, Stream, in_whole_units
from tsckpt._values.lazy import Elements, LazyTensor

_CACHE_LINE_BYTES = 64


class RawPayload(Payload):
    """Numbers in C order. `swap_unit` is the size of each, if their bytes must be reversed."""

    def __init__(self, byte_range: ByteRange, swap_unit: int = 1) -> None:
        self._range, self._swap_unit = byte_range, swap_unit

    def read(self, region: Region, verify: bool) -> Work:
        yield self.as_copy(region)

    def verify(self) -> Work:
        yield self.as_copy(None)

    def plain_bytes(self) -> ByteRange | None:
        return self._range if self._swap_unit == 1 else None

    def as_copy(self, region: Region | None) -> Copy:
        return self._range.copy_to(region, self._swap_unit)


def raw_stream(array: Elements, dtype: DType) -> Stream:
    """The little-endian bytes of the elements."""
    size = array.nbytes
    if not isinstance(array, LazyTensor) and array.dtype.isnative:
        return Stream(size, array, size, _segment_for(array))
    return _made_stream(array, dtype, size)


def _made_stream(array: Elements, dtype: DType, size: int) -> Stream:
    if isinstance(array, LazyTensor):

        def make(start: int, out: memoryview, _: Scratch) -> None:
            array.fill(start // dtype.itemsize, np.frombuffer(out, dtype.numpy))

        return Stream(size, in_whole_units(dtype.itemsize, make), size)

    def swap(start: int, out: memoryview, _: Scratch) -> None:
        _copy.gather(array, start, out)
        swap_bytes(np.frombuffer(out, dtype.numpy), dtype.swap_unit)

    return Stream(size, in_whole_units(dtype.itemsize, swap), size, _segment_for(array))


def _segment_for(array: Array) -> int:
    """Of a transposed array, enough rows to use up each cache line that is fetched."""
    if array.nbytes <= WRITE_SEGMENT_BYTES:
        return WRITE_SEGMENT_BYTES
    array = array.squeeze()
    densest = min(range(array.ndim), key=lambda axis: abs(array.strides[axis]) or math.inf)
    wanted = _CACHE_LINE_BYTES * math.prod(array.shape[densest + 1 :])
    return WRITE_SEGMENT_BYTES if wanted <= WRITE_SEGMENT_BYTES else 2 * WRITE_SEGMENT_BYTES
