"""Copies a step's tensors into host memory, so that training can go on while they are saved."""

import bisect
import contextlib
import itertools
import mmap
import os
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.errors import WHILE_SAVING, CheckpointError, InvalidArgumentError, add_context
from tsckpt._core.types import Array
from tsckpt._kernels.engine._engine import Clones
from tsckpt._save.flatten import FlatState
from tsckpt._transfer import workers
from tsckpt._transfer.workers import SMALL_BYTES, Scratch, Threads
from tsckpt._values.arrays import is_copy, to_elements
from tsckpt._values.pieces import (
    AsyncTensor,
    CopyStream,
    Elements,
    LazyTensor,
    Tie,
    rewrap_array,
    unwrap_array,
)
from tsckpt._values.tree_spec import SIMPLE_LEAVES
from tsckpt._values.variant import copy_objects

_MIN_BUFFER_BYTES = 1 << 10  # a smaller copy takes about as much memory as its array object
_MIN_ENGINE_BYTES = 16 << 10  # for less, NumPy's own copy is quicker
_SLAB_BYTES = 2 << 20  # a block that small buffers are cut from
_MAX_SMALL_BYTES = _SLAB_BYTES // 16
_MAX_PINNED_SLAB_BYTES = 256 << 20
_ALIGNMENT = 64
_MIN_HUGE_PAGE_BYTES = 4 << 20  # as for NumPy's own arrays
_MADV_WIPEONFORK = 18  # Linux 4.14; the mmap module lacks the name


class Buffers:
    """Allocates the memory of one snapshot, reusing an earlier one's blocks where they fit."""

    def __init__(self, earlier: "Buffers | None") -> None:
        # Both are by size, and by whether the blocks are pinned.
        self._spare: dict[tuple[int, bool], list[Array]] = earlier._blocks if earlier else {}
        self._blocks: dict[tuple[int, bool], list[Array]] = defaultdict(list)
        self._slab = self._pinned_slab = np.empty(0, np.uint8)  # what is left of each
        self._pinned_slab_bytes = _SLAB_BYTES
        self.process = os.getpid()  # the only one in which the buffers keep their contents

    def take(self, size: int) -> Array:
        """Return that many uninitialized bytes."""
        if size > _MAX_SMALL_BYTES:
            return self._block(size)
        if size > len(self._slab):
            self._slab = self._block(_SLAB_BYTES)
        buffer, self._slab = self._slab[:size], self._slab[size + -size % _ALIGNMENT :]
        return buffer

    def take_pinned(self, size: int, stream: CopyStream) -> list[Array]:
        """Return that many bytes of pinned memory, in one buffer or several.

        PyTorch rounds a pinned allocation up to a power of two. So that none is wasted, the buffers
        are cut from slabs of such sizes, and a tensor continues from one slab into the next.
        """
        buffers = []
        while size:
            if not len(self._pinned_slab):
                self._pinned_slab_bytes = min(2 * self._pinned_slab_bytes, _MAX_PINNED_SLAB_BYTES)
                self._pinned_slab = self._block(self._pinned_slab_bytes, stream)
            buffers.append(buffer := self._pinned_slab[:size])
            self._pinned_slab = self._pinned_slab[size + -size % _ALIGNMENT :]
            size -= len(buffer)
        return buffers

    def free_spare(self) -> None:
        """Free the earlier snapshot's blocks that have not been reused."""
        self._spare.clear()

    def _block(self, size: int, pinned_for: CopyStream | None = None) -> Array:
        key = size, pinned_for is not None
        if fitting := self._spare.get(key):
            block = fitting.pop()
        elif pinned_for and (pinned := pinned_for.new_buffer(size)) is not None:
            block = pinned
        else:
            block = _allocate(size)
        self._blocks[key].append(block)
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
        try:
            copied = _copy_state(path, state, copier)
            copier.finish()
        finally:
            copier.await_devices()  # or one could write to memory that has been freed
        return Snapshot(copied, buffers)

    def recycle(self, snapshot: Snapshot) -> None:
        """Keep the buffers of a snapshot that nothing reads any more, for the next one."""
        self._spare = snapshot.buffers

    def free(self) -> None:
        self._spare = None


def _copy_state(path: str, state: FlatState, copier: "_Copier") -> FlatState:
    copied = FlatState([], [], state.tree_spec)
    copies: dict[str, Elements] = {}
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
    return copied


class _Copier:
    """Allocates each copy at once, and fills the large ones later, together and in parallel."""

    def __init__(self, buffers: Buffers, threads: int) -> None:
        self._buffers, self._threads = buffers, threads
        self._job = Clones()
        self._streams: set[CopyStream] = set()  # that have copies in flight

    def copy(self, value: Any, may_change_next: bool) -> Elements:
        elements, dtype = to_elements(value)
        if isinstance(elements, AsyncTensor):
            copy = self._start_download(elements)
        elif isinstance(elements, LazyTensor):
            elements.fill(0, flat := self._buffers.take(elements.nbytes).view(dtype.numpy))
            return flat.reshape(elements.shape)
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

    def await_devices(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self._streams.clear()

    def _clone(self, array: Array) -> Array:
        """Queue the copy of an array, keeping its memory layout."""
        buffer = self._buffers.take(array.nbytes)
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        in_memory_order = array.transpose(axes)
        self._job.add(buffer, in_memory_order)
        copy = buffer.view(array.dtype).reshape(in_memory_order.shape)
        return copy.transpose(sorted(range(array.ndim), key=axes.__getitem__))

    def _start_download(self, tensor: AsyncTensor) -> Elements:
        """Start to copy a tensor from an accelerator into pinned memory."""
        buffers = self._buffers.take_pinned(tensor.nbytes, tensor.stream)
        parts = [buffer.view(tensor.dtype.numpy) for buffer in buffers]
        starts = list(itertools.accumulate(map(len, parts), initial=0))
        self._streams.add(tensor.stream)
        for start, part in zip(starts, parts, strict=False):
            tensor.start_copy(start, part)
        if len(parts) == 1:
            return parts[0].reshape(tensor.shape)

        def join(start: int, out: Array) -> None:
            while len(out):
                number = bisect.bisect(starts, start) - 1
                found = parts[number][start - starts[number] :][: len(out)]
                out[: len(found)] = found
                start, out = start + len(found), out[len(found) :]

        return LazyTensor(tensor.shape, tensor.dtype, join)

    def _run_copies(self) -> None:
        job, self._job = self._job, Clones()
        workers.run_job(job, [Scratch() for _ in range(self._threads)])
        self.await_devices()
