"""Makes a tensor whose slices lie side by side in long bands, since each band visits them all."""

import threading
from collections.abc import Hashable, Sequence

import numpy as np

from tsckpt._core.slices import Box
from tsckpt._core.types import Array
from tsckpt._values.lazy import Lazy

MIN_BAND_BYTES = 16 << 20
_MAX_BAND_BYTES = 64 << 20
_BYTES_PER_COLUMN = 16 << 10  # of a band, for which a visit is worth its cost
_BANDS_KEPT = 2  # as threads are at work on both sides of a boundary


def count_columns(boxes: Sequence[Box]) -> int:
    """How many of a tensor's slices its first row runs through."""
    return sum(len(box) > 1 and not box[0].start for box in boxes)


class Bands:
    """The bands that were made last, of any of a job's tensors."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, Array] = {}

    def of(self, tensor: Lazy, columns: int) -> Lazy:
        """The same elements, of which a short run costs little if it is near the last one."""
        band_bytes = min(max(columns * _BYTES_PER_COLUMN, MIN_BAND_BYTES), _MAX_BAND_BYTES)
        length = band_bytes // tensor.dtype.itemsize

        def make(start: int, out: Array) -> None:
            with self._lock:
                while len(out):
                    band = self._band(tensor, start - start % length, length)
                    run = band[start % length :][: len(out)]
                    out[: len(run)] = run
                    start, out = start + len(run), out[len(run) :]

        return Lazy(tensor.shape, tensor.dtype, make)

    def _band(self, tensor: Lazy, start: int, length: int) -> Array:
        key = tensor, start
        if key not in self._kept:
            if len(self._kept) == _BANDS_KEPT:
                del self._kept[next(iter(self._kept))]
            band = np.empty(min(length, tensor.size - start), tensor.dtype.numpy)
            tensor.fill(start, band)
            self._kept[key] = band
        return self._kept[key]
