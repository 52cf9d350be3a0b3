"""Copies a step's tensors, so that training can go on while they are saved."""

import functools
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core.errors import WHILE_SAVING, CheckpointError, add_context
from tsckpt._core.types import Array
from tsckpt._kernels._clones import Clones
from tsckpt._transfer import workers
from tsckpt._transfer.scratch import Scratch
from tsckpt._transfer.workers import SMALL_BYTES, Task, Threads
from tsckpt._values.arrays import is_copy, to_elements
from tsckpt._values.lazy import Lazy
from tsckpt._values.pieces import Tie, array_in, with_array
from tsckpt._values.structure import Branch
from tsckpt._values.tensors import HeldTensors, Tensors
from tsckpt._values.variant import unshare

_MIN_KEPT_BYTES = 16 << 10  # for less, NumPy's own copy is quicker than finding a buffer
_DOWNLOAD_BYTES = 16 << 20  # that one thread takes from an accelerator at a time

_Buffers: TypeAlias = dict[int, list[Array]]  # by size


class Snapshot(HeldTensors):
    """Copies of tensors, and the buffers that the large ones lie in."""

    def __init__(self, pairs: list[tuple[str, Any]], structure: Branch, buffers: _Buffers) -> None:
        super().__init__(pairs, structure)
        self.buffers = buffers


class Snapshots:
    """Keeps the buffers of one snapshot for the next, as new memory is slow to touch."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._spare: _Buffers = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshots, (self._threads,)  # the buffers stay with the original

    def take(self, path: str, tensors: Tensors) -> Snapshot:
        """Copies of the tensors as they are now."""
        copier = _Copier(self._spare, Threads.chosen(self._threads).for_cpu)
        self._spare = {}
        pairs: list[tuple[str, Any]] = []
        copies: dict[str, Array] = {}
        for name, value in tensors:
            try:
                if isinstance(value, Tie):
                    copies[name] = copies[value.first]
                else:
                    # A generator may change the array next.
                    copies[name] = copier.copy(array_in(value), tensors.in_memory is None)
            except CheckpointError as error:
                add_context(error, path, name, WHILE_SAVING)
                raise
            pairs.append((name, with_array(value, copies[name])))
            del value
        return Snapshot(pairs, tensors.structure, copier.finish())

    def recycle(self, snapshot: Snapshot) -> None:
        """Once nothing reads it any more."""
        self._spare = snapshot.buffers

    def free(self) -> None:
        self._spare = {}


class _Copier:
    """Hands out the copies at once, and fills the large ones together when it must."""

    def __init__(self, spare: _Buffers, threads: int) -> None:
        self._spare, self._threads = spare, threads
        self._used: _Buffers = defaultdict(list)
        self._job = Clones()
        self._downloads: list[Task] = []

    def copy(self, value: Any, is_fleeting: bool) -> Array:
        elements, dtype = to_elements(value)
        if isinstance(elements, Lazy):
            copy = self._download(elements)
        elif dtype.kind == "O" or elements.nbytes < _MIN_KEPT_BYTES:
            return unshare(elements.copy(order="K"))
        else:
            copy = self._clone(elements)
        # A temporary array is not to pile up.
        if is_fleeting or (elements.nbytes >= SMALL_BYTES and is_copy(elements, value)):
            self._fill()
        return copy

    def finish(self) -> _Buffers:
        self._spare.clear()  # before the new buffers are touched
        self._fill()
        return self._used

    def _clone(self, array: Array) -> Array:
        """The copy keeps the order of the axes."""
        buffer = self._buffer(array.nbytes)
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        in_memory_order = array.transpose(axes)
        self._job.add(buffer, in_memory_order)
        copy = buffer.view(array.dtype).reshape(in_memory_order.shape)
        return copy.transpose(sorted(range(array.ndim), key=axes.__getitem__))

    def _download(self, elements: Lazy) -> Array:
        flat = self._buffer(elements.nbytes).view(elements.dtype.numpy)
        step = _DOWNLOAD_BYTES // flat.itemsize

        def fill(start: int, _: Scratch) -> int:
            elements.fill(start, flat[start : start + step])
            return 0

        self._downloads += (functools.partial(fill, start) for start in range(0, len(flat), step))
        return flat.reshape(elements.shape)

    def _buffer(self, size: int) -> Array:
        fitting = self._spare.get(size)
        self._used[size].append(buffer := fitting.pop() if fitting else np.empty(size, np.uint8))
        return buffer

    def _fill(self) -> None:
        job, downloads, self._job, self._downloads = self._job, self._downloads, Clones(), []
        workers.run_job(job, [Scratch() for _ in range(self._threads)])
        workers.run(downloads, self._threads)
