"""How far apart the numbers in two arrays are."""

from typing import TypeAlias

import numpy as np

from tsckpt._core.casts import computable
from tsckpt._core.dtypes import DType
from tsckpt._core.types import Array
from tsckpt._kernels.arrays import _floats

_BLOCK_ELEMENTS = 128 << 10  # bounds NumPy's temporary arrays

Distances: TypeAlias = tuple[int, float]  # how many pairs are not alike, and the largest


class Measure:
    """For C-contiguous arrays of those two dtypes."""

    def __init__(self, first: DType, second: DType, rtol: float, atol: float) -> None:
        self.dtype_names = first.name, second.name
        self._first, self._second, self._rtol, self._atol = first, second, rtol, atol
        self._tables = (
            [*map(_table_of, (first, second))] if first.is_float and second.is_float else None
        )

    def __call__(self, a: Array, b: Array) -> Distances:
        if self._first is self._second and _floats.are_identical(a, b):
            return 0, 0
        if tables := self._tables:
            return _floats.compare(a, tables[0], b, tables[1], self._rtol, self._atol)
        return self.with_numpy(a.reshape(-1), b.reshape(-1))

    def with_numpy(self, a: Array, b: Array) -> Distances:
        count, largest = 0, 0
        for start in range(0, len(a), _BLOCK_ELEMENTS):
            block = slice(start, start + _BLOCK_ELEMENTS)
            x, y = computable(a[block], self._first), computable(b[block], self._second)
            distances = _distances(x, y, self._rtol, self._atol)
            count, largest = count + distances.size, max(largest, distances.max(initial=0).item())
        return count, largest


@np.errstate(all="ignore")
def _table_of(dtype: DType) -> Array | None:
    """The value of each bit pattern of a narrow float."""
    if dtype.itemsize > 2:
        return None
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return patterns.view(dtype.numpy).astype(np.float32)


@np.errstate(all="ignore")
def _distances(a: Array, b: Array, rtol: float, atol: float) -> Array:
    """Between those elements that are not alike."""
    unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
    a, b = a[unequal], b[unequal]
    wide = np.result_type(a, b, np.float64)
    if np.result_type(a, b).kind in "biu":  # floats would round what lies beyond 2**53
        distances = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    else:
        distances = np.abs(a.astype(wide) - b.astype(wide))
        distances[np.isnan(distances)] = np.inf
    is_close = np.isfinite(distances) & (distances <= atol + rtol * np.abs(b.astype(wide)))
    result: Array = distances[~is_close] if rtol or atol else distances
    return result
