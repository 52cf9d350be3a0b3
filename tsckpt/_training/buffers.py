"""Host memory for snapshots, which is reused from step to step and not shared with a fork."""

import contextlib
import mmap
import os
import sys
from collections import defaultdict

import numpy as np

from tsckpt._core.types import Array

_SLAB_BYTES = 2 << 20  # a block that small buffers are cut from
_MAX_SMALL_BYTES = _SLAB_BYTES // 16
_ALIGNMENT = 64
_MIN_HUGE_PAGE_BYTES = 4 << 20  # as for NumPy's own arrays
_MADV_WIPEONFORK = 18  # Linux 4.14; the mmap module lacks the name


class Buffers:
    """Hands out the buffers of one snapshot, from an earlier one's blocks where they fit."""

    def __init__(self, earlier: "Buffers | None") -> None:
        self._spare: dict[int, list[Array]] = earlier._blocks if earlier else {}  # by size
        self._blocks: dict[int, list[Array]] = defaultdict(list)
        self._slab: Array = np.empty(0, np.uint8)  # what is left of it
        self.process = os.getpid()  # the only one in which the buffers keep their contents

    def take(self, size: int) -> Array:
        """Returns that many uninitialized bytes."""
        if size > _MAX_SMALL_BYTES:
            return self._block(size)
        if size > len(self._slab):
            self._slab = self._block(_SLAB_BYTES)
        buffer, self._slab = self._slab[:size], self._slab[size + -size % _ALIGNMENT :]
        return buffer

    def free_spare(self) -> None:
        """Frees the earlier snapshot's blocks that have not been taken."""
        self._spare.clear()

    def _block(self, size: int) -> Array:
        fitting = self._spare.get(size)
        self._blocks[size].append(block := fitting.pop() if fitting else _allocate(size))
        return block


def _allocate(size: int) -> Array:
    """Returns memory in whose place a forked child finds untouched zero pages.

    Otherwise each data loader's worker would keep the pages that the parent next overwrites or
    frees. With MADV_DONTFORK, the child's arrays would point at addresses that it may map again.
    """
    if sys.platform == "linux":
        try:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size} bytes for a background save") from error
        with contextlib.suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
        if size >= _MIN_HUGE_PAGE_BYTES:
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)
    return np.empty(size, np.uint8)
