"""The buffers that each thread keeps for itself."""

import contextlib
import mmap
import sys

import numpy as np

from tsckpt import _copy
from tsckpt._core.types import Array, NumpyDType


class Scratch:
    """One thread's reusable buffer. It starts at a page, which is quickest to copy to and from."""

    _alignment = 4096

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())
        self._second: Scratch | None = None

    def take(self, size: int) -> memoryview:
        if len(self._memory) < size:
            array = self._allocate(size + -size % self._alignment + self._alignment)
            self._memory = array[-_copy.bounds(array)[0] % self._alignment :].data
        return self._memory[:size]

    def array(self, count: int, dtype: NumpyDType) -> Array:
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    @property
    def second(self) -> "Scratch":
        """Another, for a task that needs both an input and an output."""
        self._second = self._second or Scratch()
        return self._second

    def _allocate(self, size: int) -> Array:
        return np.empty(size, np.uint8)


class DirectScratch(Scratch):
    """For direct I/O. A disk is much faster with huge pages than with scattered small ones."""

    _alignment = 2 << 20

    def _allocate(self, size: int) -> Array:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # the heap's pages may be small
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)
