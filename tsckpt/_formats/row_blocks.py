"""Assembles a tensor that is sliced into many columns, one large block of rows at a time.

Every row crosses all the columns, so each read has to visit every slice. Reading a large row block
once, and serving short reads from it, keeps the number of visits low.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tsckpt._core.slices import Box
from tsckpt._core.types import Array
from tsckpt._transfer.workers import Scratch
from tsckpt._values.pieces import LazyTensor

LONG_ROW_BLOCK_BYTES = 16 << 20
_MAX_ROW_BLOCK_BYTES = 32 << 20
_MAX_CACHED_BYTES = 64 << 20  # of row blocks that are not yet fully consumed
_MAX_UNBLOCKED_COLUMNS = 4  # up to this many, reads of the usual size are large enough
_BYTES_PER_VISIT = 16 << 10  # enough to be worth the cost of visiting a slice
_BYTES_PER_CHECKED_VISIT = 384 << 10  # enough that verifying one extra chunk costs little


def count_columns(boxes: Sequence[Box]) -> int:
    """Return how many of a tensor's slices its first row crosses."""
    return sum(len(box) > 1 and not box[0].start for box in boxes)


def row_block_bytes(columns: int) -> int:
    """Return the row block size for a tensor with that many columns, or 0 if it needs none."""
    if columns <= _MAX_UNBLOCKED_COLUMNS:
        return 0
    limit = min(max(columns * _BYTES_PER_VISIT, LONG_ROW_BLOCK_BYTES), _MAX_ROW_BLOCK_BYTES)
    return min(columns * _BYTES_PER_CHECKED_VISIT, limit)


@dataclass
class _RowBlock:
    """A contiguous range of elements in C order, and how many have yet to be consumed."""

    elements: Array
    remaining: int
    scratch: Scratch


class RowBlocks:
    """The cache of row blocks that all tensors of one job share."""

    def __init__(self) -> None:
        self._lock, self._queue_lock, self._last_in_queue = (threading.Lock() for _ in range(3))
        self._blocks: dict[tuple[LazyTensor, int], _RowBlock] = {}
        # Reused, since the allocator would keep a freed block for each thread that made one.
        self._spares: list[Scratch] = []

    def wrap(self, tensor: LazyTensor, columns: int) -> LazyTensor:
        """Wrap a tensor so that short reads, in roughly ascending order, come from row blocks."""
        if not (length := row_block_bytes(columns) // tensor.dtype.itemsize):
            return tensor

        def make(start: int, out: Array) -> None:
            with self._fair_lock():
                while len(out):
                    count = self._copy_out(tensor, start, length, out)
                    start, out = start + count, out[count:]

        return LazyTensor(tensor.shape, tensor.dtype, make)

    @contextlib.contextmanager
    def _fair_lock(self) -> Iterator[None]:
        """Hold the lock in FIFO order, since a starved thread keeps its row block in memory."""
        mine = threading.Lock()
        with mine:
            with self._queue_lock:
                ahead, self._last_in_queue = self._last_in_queue, mine
            with ahead, self._lock:  # both, as Ctrl-C can remove the thread ahead from the queue
                yield

    def _copy_out(self, tensor: LazyTensor, start: int, length: int, out: Array) -> int:
        """Fill as much of `out` as one row block covers, and return the number of elements."""
        first = start - start % length
        if (block := self._blocks.get((tensor, first))) is None:
            scratch = self._spares.pop() if self._spares else Scratch()
            elements = scratch.array(min(length, tensor.size - first), tensor.dtype.numpy)
            self._evict(elements.nbytes)
            tensor.fill(first, elements)
            block = self._blocks[tensor, first] = _RowBlock(elements, len(elements), scratch)
        part = block.elements[start - first :][: len(out)]
        out[: len(part)] = part
        block.remaining -= len(part)
        if block.remaining <= 0:
            self._spares.append(self._blocks.pop((tensor, first)).scratch)
        return len(part)

    def _evict(self, size: int) -> None:
        """Evict the oldest row blocks until `size` more bytes fit."""
        while size + sum(one.elements.nbytes for one in self._blocks.values()) > _MAX_CACHED_BYTES:
            del self._blocks[next(iter(self._blocks))]
