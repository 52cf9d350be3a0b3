"""Elements as they lie in memory, in C order: V2's numbers, and V1's floats."""

from typing import NamedTuple

import numpy as np

from tsckpt import _copy
from tsckpt._dtypes import DType
from tsckpt._selection import Window
from tsckpt._storage.extent import Extent, swap_bytes
from tsckpt._storage.output import Stream
from tsckpt._storage.workers import Scratch, Work
from tsckpt._typing import Array


class RawPayload(NamedTuple):
    extent: Extent
    swap_unit: int = 1

    def read(self, window: Window, verify: bool) -> Work:
        return self.extent.read(window, verify, self.swap_unit)

    def verify(self) -> Work:
        return self.extent.verify()


def raw_stream(array: Array, dtype: DType) -> Stream:
    return Stream.in_steps(array.nbytes, ArrayBytes(array, dtype).take, array.nbytes)


class ArrayBytes:
    """Any part of an array's little-endian bytes in C order: in place if they lie that way."""

    def __init__(self, array: Array, dtype: DType) -> None:
        self._array = array
        self._swap_unit = 1 if array.dtype.isnative else dtype.swap_unit
        self._in_place = None
        if array.flags.c_contiguous and self._swap_unit == 1:
            self._in_place = array.reshape(-1).view(np.uint8).data

    def take(self, start: int, size: int, scratch: Scratch) -> memoryview:
        if self._in_place is not None:
            return self._in_place[start : start + size]
        buffer = scratch.take(size)
        _copy.gather(self._array, start, buffer)
        if self._swap_unit > 1:
            swap_bytes(buffer, self._swap_unit)
        return buffer
