"""Copies a step's tensors, so that training can go on while they are saved."""

import functools
import os
from typing import Any

import numpy as np

from tsckpt._core.errors import WHILE_SAVING, CheckpointError, InvalidArgumentError, add_context
from tsckpt._core.types import Array
from tsckpt._kernels.engine._writes import Clones
from tsckpt._save.flatten import HeldTensors, Tensors
from tsckpt._training.buffers import Buffers
from tsckpt._transfer import workers
from tsckpt._transfer.workers import SMALL_BYTES, Scratch, Task, Threads
from tsckpt._values.arrays import is_copy, to_elements
from tsckpt._values.pieces import LazyTensor, Tie, array_in, with_array
from tsckpt._values.tree_spec import SIMPLE_LEAVES, Branch
from tsckpt._values.variant import unshare

_MIN_BUFFER_BYTES = 1 << 10  # a smaller copy takes about as much memory as its array object
_MIN_ENGINE_BYTES = 16 << 10  # for less, NumPy's own copy is quicker
_DOWNLOAD_BYTES = 16 << 20  # that one thread takes from an accelerator at a time


class Snapshot(HeldTensors):
    """Copies of tensors, and the buffers that they lie in."""

    def __init__(self, pairs: list[tuple[str, Any]], tree_spec: Branch, buffers: Buffers) -> None:
        super().__init__(pairs, tree_spec)
        self.buffers = buffers

    def require_same_process(self, path: str) -> None:
        """Raises in a child that was forked during the copy, whose buffers hold only zeros."""
        if self.buffers.process != os.getpid():
            raise InvalidArgumentError("a forked child cannot finish its parent's save", path=path)


class Snapshots:
    """Keeps the buffers of one snapshot for the next, as new memory is slow to touch."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._spare: Buffers | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshots, (self._threads,)  # the buffers stay with the original

    def take(self, path: str, tensors: Tensors) -> Snapshot:
        """Copies of the tensors as they are now."""
        spare, self._spare = self._spare, None
        copier = _Copier(buffers := Buffers(spare), Threads.chosen(self._threads).for_cpu)
        pairs: list[tuple[str, Any]] = []
        copies: dict[str, Array] = {}
        for name, value in tensors:
            if type(value) in SIMPLE_LEAVES:  # it cannot change
                pairs.append((name, value))
                continue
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
        copier.finish()
        return Snapshot(pairs, tensors.tree_spec, buffers)

    def recycle(self, snapshot: Snapshot) -> None:
        """Once nothing reads it any more."""
        self._spare = snapshot.buffers

    def free(self) -> None:
        self._spare = None


class _Copier:
    """Hands out the copies at once, and fills the large ones together when it must."""

    def __init__(self, buffers: Buffers, threads: int) -> None:
        self._buffers, self._threads = buffers, threads
        self._job = Clones()
        self._downloads: list[Task] = []

    def copy(self, value: Any, is_fleeting: bool) -> Array:
        elements, dtype = to_elements(value)
        if isinstance(elements, LazyTensor):
            copy = self._download(elements)
        elif dtype.kind == "O" or elements.nbytes < _MIN_BUFFER_BYTES:
            return unshare(elements.copy(order="K"))
        elif elements.nbytes < _MIN_ENGINE_BYTES:
            copy = np.ndarray(elements.shape, elements.dtype, self._buffers.take(elements.nbytes))
            copy[...] = elements
            return copy
        else:
            copy = self._clone(elements)
        # A temporary array is not to pile up.
        if is_fleeting or (elements.nbytes >= SMALL_BYTES and is_copy(elements, value)):
            self._fill()
        return copy

    def finish(self) -> None:
        self._buffers.free_spare()  # before the new buffers are touched
        self._fill()

    def _clone(self, array: Array) -> Array:
        """The copy keeps the order of the axes."""
        buffer = self._buffers.take(array.nbytes)
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        in_memory_order = array.transpose(axes)
        self._job.add(buffer, in_memory_order)
        copy = buffer.view(array.dtype).reshape(in_memory_order.shape)
        return copy.transpose(sorted(range(array.ndim), key=axes.__getitem__))

    def _download(self, elements: LazyTensor) -> Array:
        flat = self._buffers.take(elements.nbytes).view(elements.dtype.numpy)
        step = _DOWNLOAD_BYTES // flat.itemsize

        def fill(start: int, _: Scratch) -> int:
            elements.fill(start, flat[start : start + step])
            return 0

        self._downloads += (functools.partial(fill, start) for start in range(0, len(flat), step))
        return flat.reshape(elements.shape)

    def _fill(self) -> None:
        job, downloads, self._job, self._downloads = self._job, self._downloads, Clones(), []
        workers.run_job(job, [Scratch() for _ in range(self._threads)])
        workers.run(downloads, self._threads)
