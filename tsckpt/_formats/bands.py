"""Makes a tensor whose slices lie side by side in long bands, since each band visits them all."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tsckpt._core.slices import Box
from tsckpt._core.types import Array
from tsckpt._values.lazy import Lazy

MIN_BAND_BYTES = 16 << 20
_MAX_BAND_BYTES = 64 << 20
_BYTES_PER_COLUMN = 16 << 10  # of a band, for which a visit is worth its cost
_MAX_BANDS = 4  # that some thread has yet to finish with


def count_columns(boxes: Sequence[Box]) -> int:
    """How many of a tensor's slices its first row runs through."""
    return sum(len(box) > 1 and not box[0].start for box in boxes)


@dataclass
class _Band:
    """Some elements in C order, and how many of them are still to be asked for."""

    elements: Array
    untaken: int


class Bands:
    """The bands that are in use, of any of a job's tensors."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[tuple[Lazy, int], _Band] = {}

    def of(self, tensor: Lazy, columns: int) -> Lazy:
        """The same elements, cheap to take in short runs that go roughly from first to last."""
        band_bytes = min(max(columns * _BYTES_PER_COLUMN, MIN_BAND_BYTES), _MAX_BAND_BYTES)
        length = band_bytes // tensor.dtype.itemsize

        def make(start: int, out: Array) -> None:
            with self._lock:
                while len(out):
                    count = self._take(tensor, start, length, out)
                    start, out = start + count, out[count:]

        return Lazy(tensor.shape, tensor.dtype, make)

    def _take(self, tensor: Lazy, start: int, length: int, out: Array) -> int:
        """Fills as much of `out` as one band can."""
        first = start - start % length
        if (band := self._kept.get((tensor, first))) is None:
            if len(self._kept) == _MAX_BANDS:
                del self._kept[next(iter(self._kept))]
            elements = np.empty(min(length, tensor.size - first), tensor.dtype.numpy)
            tensor.fill(first, elements)
            band = self._kept[tensor, first] = _Band(elements, len(elements))
        run = band.elements[start - first :][: len(out)]
        out[: len(run)] = run
        band.untaken -= len(run)
        if band.untaken <= 0:
            del self._kept[tensor, first]
        return len(run)
