"""Makes a tensor whose slices lie side by side in long bands, since each band visits them all."""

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
_MAX_KEPT_BYTES = 64 << 20  # of bands that some thread has yet to finish with
_COLUMNS_OF_A_RUN = 4  # for which a run of the usual length is band enough
_BYTES_PER_VISIT = 16 << 10  # that are worth the cost of visiting a slice
_BYTES_PER_CHECKED_VISIT = 384 << 10  # beside which one more chunk to check is little


def count_columns(boxes: Sequence[Box]) -> int:
    """How many of a tensor's slices its first row runs through."""
    return sum(len(box) > 1 and not box[0].start for box in boxes)


def row_block_bytes(columns: int) -> int:
    """How much to read at a time of a tensor with so many columns, or 0 if it does not matter."""
    if columns <= _COLUMNS_OF_A_RUN:
        return 0
    most = min(max(columns * _BYTES_PER_VISIT, LONG_ROW_BLOCK_BYTES), _MAX_ROW_BLOCK_BYTES)
    return min(columns * _BYTES_PER_CHECKED_VISIT, most)


@dataclass
class _RowBlock:
    """Some elements in C order, and how many of them are still to be asked for."""

    elements: Array
    untaken: int
    scratch: Scratch


class RowBlocks:
    """The bands that are in use, of any of a job's tensors."""

    def __init__(self) -> None:
        self._lock, self._queue_lock, self._last_in_queue = (threading.Lock() for _ in range(3))
        self._kept: dict[tuple[LazyTensor, int], _RowBlock] = {}
        # Reused, since the allocator would keep a freed band for each thread that made one.
        self._spares: list[Scratch] = []

    def of(self, tensor: LazyTensor, columns: int) -> LazyTensor:
        """The same elements, cheap to take in short runs that go roughly from first to last."""
        if not (length := row_block_bytes(columns) // tensor.dtype.itemsize):
            return tensor

        def make(start: int, out: Array) -> None:
            with self._turn():
                while len(out):
                    count = self._take(tensor, start, length, out)
                    start, out = start + count, out[count:]

        return LazyTensor(tensor.shape, tensor.dtype, make)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """First come, first served, since a thread that is passed over keeps its band in memory."""
        mine = threading.Lock()
        with mine:
            with self._queue_lock:
                ahead, self._last_in_queue = self._last_in_queue, mine
            with ahead, self._lock:  # since Ctrl-C can take the one ahead out of the queue
                yield

    def _take(self, tensor: LazyTensor, start: int, length: int, out: Array) -> int:
        """Fills as much of `out` as one band can."""
        first = start - start % length
        if (row_block := self._kept.get((tensor, first))) is None:
            scratch = self._spares.pop() if self._spares else Scratch()
            elements = scratch.array(min(length, tensor.size - first), tensor.dtype.numpy)
            self._make_room(elements.nbytes)
            tensor.fill(first, elements)
            row_block = self._kept[tensor, first] = _RowBlock(elements, len(elements), scratch)
        run = row_block.elements[start - first :][: len(out)]
        out[: len(run)] = run
        row_block.untaken -= len(run)
        if row_block.untaken <= 0:
            self._spares.append(self._kept.pop((tensor, first)).scratch)
        return len(run)

    def _make_room(self, size: int) -> None:
        while (
            size + sum(row_block.elements.nbytes for row_block in self._kept.values())
            > _MAX_KEPT_BYTES
        ):
            del self._kept[next(iter(self._kept))]
