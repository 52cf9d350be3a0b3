"""Copies a step's tensors, so that training can go on while they are saved."""

from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core.errors import WHILE_SAVING, CheckpointError, add_context
from tsckpt._core.types import Array
from tsckpt._kernels._clones import Clones
from tsckpt._transfer import workers
from tsckpt._transfer.scratch import Scratch
from tsckpt._transfer.workers import SMALL_BYTES, Threads
from tsckpt._values.arrays import Piece, is_copy, to_brief_array
from tsckpt._values.tensors import HeldTensors, Tensors
from tsckpt._values.variant import unshare

_MIN_KEPT_BYTES = 16 << 10  # for less, NumPy's own copy is quicker than finding a buffer

_Buffers: TypeAlias = dict[int, list[Array]]  # by size


class Snapshot(HeldTensors):
    """Copies of tensors, and the buffers that the large ones lie in."""

    def __init__(self, pairs: list[tuple[str, Any]], buffers: _Buffers) -> None:
        super().__init__(pairs)
        self.buffers = buffers


class Snapshots:
    """Keeps the buffers of one snapshot for the next, as new memory is slow to touch."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._spare: _Buffers = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshots, (self._threads,)  # the buffers stay with the original

    def take(self, path: str, given: Any) -> Snapshot:
        """Copies of the tensors as they are now."""
        tensors, copies, job = Tensors(given), [], Clones()
        spare, self._spare = self._spare, {}
        used: _Buffers = defaultdict(list)
        for name, value in tensors:
            original = value.array if isinstance(value, Piece) else value
            try:
                array, _ = to_brief_array(original)
                copy = _copy(array, spare, used, job)
            except CheckpointError as error:
                add_context(error, path, name, WHILE_SAVING)
                raise
            is_piece = isinstance(value, Piece)
            copies.append(
                (name, Piece(copy, shape=value.shape, start=value.start) if is_piece else copy)
            )
            # A generator may change the array next, and a temporary one is not to pile up.
            if job.segment_count and (tensors.in_memory is None or _is_temporary(array, original)):
                self._run(job)
                job = Clones()
            del value, original, array
        spare.clear()  # before the new buffers are touched
        self._run(job)
        return Snapshot(copies, used)

    def recycle(self, snapshot: Snapshot) -> None:
        """Once nothing reads it any more."""
        self._spare = snapshot.buffers

    def free(self) -> None:
        self._spare = {}

    def _run(self, job: Clones) -> None:
        workers.run_job(job, [Scratch() for _ in range(Threads.chosen(self._threads).for_cpu)])


def _copy(array: Array, spare: _Buffers, used: _Buffers, job: Clones) -> Array:
    """A large array's copy is filled only by the job. It keeps the order of its axes."""
    if array.dtype.hasobject or array.nbytes < _MIN_KEPT_BYTES:
        return unshare(array.copy(order="K"))
    fitting = spare.get(array.nbytes)
    buffer = fitting.pop() if fitting else np.empty(array.nbytes, np.uint8)
    used[array.nbytes].append(buffer)
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    in_memory_order = array.transpose(axes)
    job.add(buffer, in_memory_order)
    copy = buffer.view(array.dtype).reshape(in_memory_order.shape)
    return copy.transpose(sorted(range(array.ndim), key=axes.__getitem__))


def _is_temporary(array: Array, original: Any) -> bool:
    return array.nbytes >= SMALL_BYTES and is_copy(array, original)
