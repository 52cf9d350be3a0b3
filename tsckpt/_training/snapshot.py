"""Copies a step's tensors into host memory, so that training can go on while they are saved."""

import contextlib
import functools
import mmap
import os
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.errors import WHILE_SAVING, CheckpointError, InvalidArgumentError, add_context
from tsckpt._core.types import Array
from tsckpt._kernels.engine._writes import Clones
from tsckpt._save.flatten import FlatState
from tsckpt._transfer import workers
from tsckpt._transfer.workers import SMALL_BYTES, Scratch, Task, Threads
from tsckpt._values.arrays import is_copy, to_elements
from tsckpt._values.pieces import LazyTensor, Tie, rewrap_array, unwrap_array
from tsckpt._values.tree_spec import SIMPLE_LEAVES
from tsckpt._values.variant import copy_objects

_MIN_BUFFER_BYTES = 1 << 10  # a smaller copy takes about as much memory as its array object
_MIN_ENGINE_BYTES = 16 << 10  # for less, NumPy's own copy is quicker
_DOWNLOAD_BYTES = 16 << 20  # that one thread takes from an accelerator at a time
_SLAB_BYTES = 2 << 20  # a block that small buffers are cut from
_MAX_SMALL_BYTES = _SLAB_BYTES // 16
_ALIGNMENT = 64
_MIN_HUGE_PAGE_BYTES = 4 << 20  # as for NumPy's own arrays
_MADV_WIPEONFORK = 18  # Linux 4.14; the mmap module lacks the name


class Buffers:
    """Allocates the memory of one snapshot, reusing an earlier one's blocks where they fit."""

    def __init__(self, earlier: "Buffers | None") -> None:
        self._spare: dict[int, list[Array]] = earlier._blocks if earlier else {}  # by size
        self._blocks: dict[int, list[Array]] = defaultdict(list)
        self._slab: Array = np.empty(0, np.uint8)  # what is left of it
        self.process = os.getpid()  # the only one in which the buffers keep their contents

    def take(self, size: int) -> Array:
        """Return that many uninitialized bytes."""
        if size > _MAX_SMALL_BYTES:
            return self._block(size)
        if size > len(self._slab):
            self._slab = self._block(_SLAB_BYTES)
        buffer, self._slab = self._slab[:size], self._slab[size + -size % _ALIGNMENT :]
        return buffer

    def free_spare(self) -> None:
        """Free the earlier snapshot's blocks that have not been reused."""
        self._spare.clear()

    def _block(self, size: int) -> Array:
        fitting = self._spare.get(size)
        self._blocks[size].append(block := fitting.pop() if fitting else _allocate(size))
        return block


def _allocate(size: int) -> Array:
    """Allocate memory that a forked child does not inherit: it finds zero pages there.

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


class Snapshot(NamedTuple):
    """Copies of a state's tensors, and the buffers that they lie in."""

    state: FlatState
    buffers: Buffers

    def require_same_process(self, path: str) -> None:
        """Raise in a child that was forked during the copy, whose buffers hold only zeros."""
        if self.buffers.process != os.getpid():
            raise InvalidArgumentError("a forked child cannot finish its parent's save", path=path)


class Snapshots:
    """Takes snapshots, and keeps one's buffers for the next, as new memory is slow to touch."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._spare: Buffers | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshots, (self._threads,)  # the buffers stay with the original

    def take(self, path: str, state: FlatState) -> Snapshot:
        """Copy the tensors as they are now. Errors name the checkpoint `path`."""
        spare, self._spare = self._spare, None
        copier = _Copier(buffers := Buffers(spare), Threads.chosen(self._threads).for_cpu)
        copied = FlatState([], [], state.tree_spec)
        copies: dict[str, Array] = {}
        for name, value in state:
            copied.names.append(name)
            if type(value) in SIMPLE_LEAVES:  # it cannot change
                copied.values.append(value)
                continue
            try:
                if isinstance(value, Tie):
                    copies[name] = copies[value.first]
                else:
                    # A generator may change the array next.
                    copies[name] = copier.copy(unwrap_array(value), not state.is_in_memory)
            except CheckpointError as error:
                add_context(error, path, name, WHILE_SAVING)
                raise
            copied.values.append(rewrap_array(value, copies[name]))
            del value
        copier.finish()
        return Snapshot(copied, buffers)

    def recycle(self, snapshot: Snapshot) -> None:
        """Keep the buffers of a snapshot that nothing reads any more, for the next one."""
        self._spare = snapshot.buffers

    def free(self) -> None:
        self._spare = None


class _Copier:
    """Allocates each copy at once, and fills the large ones later, together and in parallel."""

    def __init__(self, buffers: Buffers, threads: int) -> None:
        self._buffers, self._threads = buffers, threads
        self._job = Clones()
        self._downloads: list[Task] = []

    def copy(self, value: Any, may_change_next: bool) -> Array:
        elements, dtype = to_elements(value)
        if isinstance(elements, LazyTensor):
            copy = self._download(elements)
        elif dtype.kind == "O":
            return copy_objects(elements.copy(order="K"))
        elif elements.nbytes < _MIN_BUFFER_BYTES:
            return elements.copy(order="K")
        elif elements.nbytes < _MIN_ENGINE_BYTES:
            copy = np.ndarray(elements.shape, elements.dtype, self._buffers.take(elements.nbytes))
            copy[...] = elements
            return copy
        else:
            copy = self._clone(elements)
        # Temporary arrays must not pile up until the end.
        if may_change_next or (elements.nbytes >= SMALL_BYTES and is_copy(elements, value)):
            self._run_copies()
        return copy

    def finish(self) -> None:
        self._buffers.free_spare()  # before the new buffers are touched
        self._run_copies()

    def _clone(self, array: Array) -> Array:
        """Queue the copy of an array, keeping its memory layout."""
        buffer = self._buffers.take(array.nbytes)
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        in_memory_order = array.transpose(axes)
        self._job.add(buffer, in_memory_order)
        copy = buffer.view(array.dtype).reshape(in_memory_order.shape)
        return copy.transpose(sorted(range(array.ndim), key=axes.__getitem__))

    def _download(self, elements: LazyTensor) -> Array:
        """Queue the transfer of a tensor from an accelerator."""
        flat = self._buffers.take(elements.nbytes).view(elements.dtype.numpy)
        step = _DOWNLOAD_BYTES // flat.itemsize

        def fill(start: int, _: Scratch) -> int:
            elements.fill(start, flat[start : start + step])
            return 0

        self._downloads += (functools.partial(fill, start) for start in range(0, len(flat), step))
        return flat.reshape(elements.shape)

    def _run_copies(self) -> None:
        job, downloads, self._job, self._downloads = self._job, self._downloads, Clones(), []
        workers.run_job(job, [Scratch() for _ in range(self._threads)])
        workers.run(downloads, self._threads)
