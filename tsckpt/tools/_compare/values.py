"""How two tensors, or two plain values, differ.

How far apart the numbers in two arrays are.
"""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._api.stored import StoredTensor
from tsckpt._core.casts import computable
from tsckpt._core.dtypes import NUMBERS, DType
from tsckpt._core.slices import Shape, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.reader import Foreign
from tsckpt._kernels.arrays import _floats
from tsckpt._transfer import workers
from tsckpt._transfer.workers import ProgressTracker, Task
from tsckpt._values.arrays import to_array
from tsckpt._values.tree_spec import Constant
from tsckpt.tools._common.plain_values import as_tensor
from tsckpt.tools._common.reading import (
    Runs,
    array_bytes,
    as_bytes,
    batches,
    dtype_of,
    portions,
    read_box,
    visits,
)

_BLOCK_ELEMENTS = 128 << 10  # bounds NumPy's temporary arrays
Distances: TypeAlias = tuple[int, float]  # how many pairs are not alike, and the largest


@dataclass(frozen=True)
class Change:
    """A tensor or a plain value that both checkpoints have, but not alike."""

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[Shape, Shape]
    count: int | None  # of the elements that differ; None if they cannot be compared
    max_difference: float | None  # among those, if they are numbers; infinite for NaN against any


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


class TensorComparison:
    """Compares two checkpoints' tensors. `new_names` maps the first's names to the second's."""

    def __init__(
        self, old: Checkpoint, new: Checkpoint, new_names: dict[str, str], tracker: ProgressTracker
    ) -> None:
        self._old, self._new, self._new_names, self._tracker = old, new, new_names, tracker
        self._first, self._second = Runs(old), Runs(new)
        self._before, self._after = self._first.reader.entries, self._second.reader.entries
        self._changes: dict[str, Change] = {}

    def changes(self, rtol: float, atol: float) -> dict[str, Change]:
        numbers = defaultdict(list)  # by their two dtypes
        for name, new_name in self._new_names.items():
            a, b = self._before[name], self._after[new_name]
            if a.shape == b.shape and a.dtype in NUMBERS and b.dtype in NUMBERS:
                numbers[a.dtype, b.dtype].append(name)
            else:
                self._compare_others(name, new_name)
        for (first, second), alike in numbers.items():
            measure = Measure(NUMBERS[first], NUMBERS[second], rtol, atol)
            small = self._first.reader.small_among(alike)
            for batch, size in batches(small):
                seconds = self._second.read(list(map(self._new_names.__getitem__, batch)))
                self._note(batch, map(measure, self._first.read(batch), seconds), measure)
                self._tracker.advance(size)
            self._compare_large([name for name in alike if name not in small], measure)
        return self._changes

    def _compare_large(self, names: list[str], measure: Measure) -> None:
        found: list[list[Distances]] = [[] for _ in names]

        def tasks(name: str, results: list[Distances]) -> Iterator[Task]:
            tensors = self._first.lazy(name), self._second.lazy(self._new_names[name])
            return visits(tensors, lambda _, a, b: results.append(measure(a, b)))

        threads = max(self._first.threads.for_cpu, self._second.threads.for_cpu)
        workers.run(itertools.chain.from_iterable(map(tasks, names, found)), threads, self._tracker)
        totals = ((sum(n for n, _ in runs), max(most for _, most in runs)) for runs in found)
        self._note(names, totals, measure)

    def _compare_others(self, name: str, new_name: str) -> None:
        old, new = self._old[name], self._new[new_name]
        kinds, shapes = (old.dtype_name, new.dtype_name), (old.shape, new.shape)
        first, second = self._first.reader.foreign(name), self._second.reader.foreign(new_name)
        count = None
        if first and second:
            if first.label == second.label and _have_the_same_bytes(first, second):
                count = 0
        elif not first and not second:
            dtypes = dtype_of(self._old, name), dtype_of(self._new, new_name)  # or it raises
            if old.shape == new.shape and dtypes[0] == dtypes[1]:
                boxes = portions(whole_box(old.shape))
                count = sum(int(np.sum(read_box(old, box) != read_box(new, box))) for box in boxes)
        if count != 0:
            self._changes[name] = Change(new_name, kinds, shapes, count, None)
        self._tracker.advance(array_bytes(self._old, [name]))

    def _note(self, names: list[str], found: Iterable[Distances], measure: Measure) -> None:
        kinds, pair_of = measure.dtype_names, functools.cache(lambda shape: (shape, shape))
        for name, (count, largest) in zip(names, found, strict=True):
            if count or kinds[0] != kinds[1]:
                shapes, most = pair_of(self._before[name].shape), largest if count else None
                self._changes[name] = Change(self._new_names[name], kinds, shapes, count, most)


def _have_the_same_bytes(first: Foreign, second: Foreign) -> bool:
    if first.size != second.size:
        return False
    alike: list[bool] = []
    tensors = as_bytes(first), as_bytes(second)
    workers.run(visits(tensors, lambda _, a, b: alike.append(np.array_equal(a, b))))
    return all(alike)


def change_of_value(name: str, a: Any, b: Any, rtol: float, atol: float) -> Change | None:
    """Compare two values as the tensors that `save` would make of them, or else as Python does.

    Either may be a `StoredTensor`, which is read only if the shapes agree.
    """
    (a, first, shape), (b, second, other_shape) = _described(a), _described(b)
    kinds, shapes = (first, second), (shape, other_shape)
    are_tensors = [isinstance(one, np.ndarray | StoredTensor) for one in (a, b)]
    if not any(are_tensors):
        return None if kinds[0] == kinds[1] and a == b else Change(name, kinds, shapes, 1, None)
    if not all(are_tensors) or shape != other_shape:
        return Change(name, kinds, shapes, None, None)
    (a, dtype), (b, other_dtype) = (
        to_array(one.read() if isinstance(one, StoredTensor) else one) for one in (a, b)
    )
    count, largest = None, None
    if dtype.code in NUMBERS and other_dtype.code in NUMBERS:
        measure = Measure(dtype, other_dtype, rtol, atol)
        count, largest = measure(np.ascontiguousarray(a), np.ascontiguousarray(b))
    elif first == second:
        count = int(np.sum(a != b))
    if count == 0 and first == second:
        return None
    return Change(name, kinds, shapes, count, largest if count else None)


def _described(value: Any) -> tuple[Any, str, Shape]:
    """Return the value, as an array if it can be one, with the name of its type and its shape."""
    if isinstance(value, StoredTensor):
        return value, value.dtype_name, value.shape
    if isinstance(value, Constant):
        return value.value, value.leaf_type, ()
    if tensor := as_tensor(list(value) if isinstance(value, deque) else value):
        return tensor[0], tensor[1].name, tensor[0].shape
    if isinstance(value, PurePath):  # whose class depends on the system that reads it
        return value.as_posix(), "path", ()
    return value, "None" if value is None else type(value).__name__, ()
