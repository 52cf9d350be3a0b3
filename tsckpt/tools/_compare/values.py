"""Compares pairs of tensors or plain values, and measures how far apart they are."""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.casts import computable
from tsckpt._core.dtypes import NUMBERS, DType
from tsckpt._core.slices import Shape, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.reader import OpaqueTensor
from tsckpt._kernels.arrays import _floats
from tsckpt._transfer import workers
from tsckpt._transfer.workers import ProgressTracker, Task
from tsckpt._values.arrays import to_array
from tsckpt._values.tree_spec import Constant
from tsckpt.tools._common.plain_values import as_tensor
from tsckpt.tools._common.reading import (
    BlockReader,
    batch_names,
    block_tasks,
    raw_bytes_of,
    read_box,
    split_box,
)

_BLOCK_ELEMENTS = 128 << 10  # bounds NumPy's temporary arrays
Mismatches: TypeAlias = tuple[int, float]  # how many elements differ, and the largest distance


@dataclass(frozen=True)
class Change:
    """A tensor or a plain value that both checkpoints have, and that differs between them.

    Attributes:
        name: Its name in the second checkpoint.
        dtypes: The names of its old and its new dtype, or Python type.
        shapes: Its old and its new shape.
        count: The number of elements that differ. None if they cannot be compared, as when the
            shapes differ.
        max_difference: The largest absolute difference among those elements, which is infinite
            where just one is NaN. None if none differ, or if they are not numbers.
    """

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[Shape, Shape]
    count: int | None
    max_difference: float | None


class ArrayComparator:
    """Compares C-contiguous numeric arrays of two given dtypes, within a tolerance."""

    def __init__(self, first: DType, second: DType, rtol: float, atol: float) -> None:
        self.dtype_names = first.name, second.name
        self._first, self._second, self._rtol, self._atol = first, second, rtol, atol
        self._tables = (
            [*map(_lookup_table, (first, second))] if first.is_float and second.is_float else None
        )

    def __call__(self, a: Array, b: Array) -> Mismatches:
        if self._first is self._second and _floats.are_identical(a, b):
            return 0, 0
        if tables := self._tables:
            return _floats.compare(a, tables[0], b, tables[1], self._rtol, self._atol)
        return self.with_numpy(a.reshape(-1), b.reshape(-1))

    def with_numpy(self, a: Array, b: Array) -> Mismatches:
        """Compare flat arrays of any numeric dtypes. The compiled kernel handles only floats."""
        count, largest = 0, 0
        for start in range(0, len(a), _BLOCK_ELEMENTS):
            block = slice(start, start + _BLOCK_ELEMENTS)
            x, y = computable(a[block], self._first), computable(b[block], self._second)
            distances = _distances(x, y, self._rtol, self._atol)
            count, largest = count + distances.size, max(largest, distances.max(initial=0).item())
        return count, largest


class TensorComparison:
    """Compares the tensors of two checkpoints. `new_names` maps names in `old` to `new`'s."""

    def __init__(
        self, old: Checkpoint, new: Checkpoint, new_names: dict[str, str], tracker: ProgressTracker
    ) -> None:
        self._old, self._new, self._new_names, self._tracker = old, new, new_names, tracker
        self._old_blocks, self._new_blocks = BlockReader(old), BlockReader(new)
        self._old_reader, self._new_reader = reader_of(old), reader_of(new)
        self._changes: dict[str, Change] = {}

    def changes(self, rtol: float, atol: float) -> dict[str, Change]:
        """Compare all pairs, and return the changes by the tensors' old names."""
        numbers = defaultdict(list)  # (old dtype, new dtype) -> names of numeric tensors
        for name, new_name in self._new_names.items():
            a, b = self._old_reader.entries[name], self._new_reader.entries[new_name]
            if a.shape == b.shape and a.dtype in NUMBERS and b.dtype in NUMBERS:
                numbers[a.dtype, b.dtype].append(name)
            else:
                self._compare_others(name, new_name)
        for (first, second), names in numbers.items():
            comparator = ArrayComparator(NUMBERS[first], NUMBERS[second], rtol, atol)
            small = self._old_reader.small_among(names)
            for batch, size in batch_names(small):
                news = self._new_blocks.read_small(list(map(self._new_names.__getitem__, batch)))
                olds = self._old_blocks.read_small(batch)
                self._record(batch, map(comparator, olds, news), comparator)
                self._tracker.advance(size)
            self._compare_large([name for name in names if name not in small], comparator)
        return self._changes

    def _compare_large(self, names: list[str], comparator: ArrayComparator) -> None:
        """Compare large numeric tensors block by block, on several threads."""
        found: list[list[Mismatches]] = [[] for _ in names]

        def tasks(name: str, results: list[Mismatches]) -> Iterator[Task]:
            old = self._old_blocks.lazy_tensor(name)
            new = self._new_blocks.lazy_tensor(self._new_names[name])
            return block_tasks((old, new), lambda _, a, b: results.append(comparator(a, b)))

        threads = max(self._old_blocks.threads.for_cpu, self._new_blocks.threads.for_cpu)
        workers.run(itertools.chain.from_iterable(map(tasks, names, found)), threads, self._tracker)
        totals = ((sum(n for n, _ in blocks), max(most for _, most in blocks)) for blocks in found)
        self._record(names, totals, comparator)

    def _compare_others(self, name: str, new_name: str) -> None:
        """Compare a pair that differs in shape, or in which either tensor is not numeric."""
        old, new = self._old[name], self._new[new_name]
        dtype_names, shapes = (old.dtype_name, new.dtype_name), (old.shape, new.shape)
        first, second = self._old_reader.opaque(name), self._new_reader.opaque(new_name)
        count = None
        if first and second:
            if first.label == second.label and _bytes_are_equal(first, second):
                count = 0
        elif not first and not second:
            # `dtype` raises for a type that tsckpt cannot read.
            dtypes = self._old_reader.dtype(name), self._new_reader.dtype(new_name)
            if old.shape == new.shape and dtypes[0] == dtypes[1]:
                boxes = split_box(whole_box(old.shape))
                count = sum(int(np.sum(read_box(old, box) != read_box(new, box))) for box in boxes)
        if count != 0:
            self._changes[name] = Change(new_name, dtype_names, shapes, count, None)
        self._tracker.advance(self._old_reader.array_bytes([name]))

    def _record(
        self, names: list[str], found: Iterable[Mismatches], comparator: ArrayComparator
    ) -> None:
        """Add a `Change` for each tensor whose values or dtype differ."""
        dtypes = comparator.dtype_names
        pair_of = functools.cache(lambda shape: (shape, shape))  # many changes share one tuple
        for name, (count, largest) in zip(names, found, strict=True):
            if count or dtypes[0] != dtypes[1]:
                shapes = pair_of(self._old_reader.entries[name].shape)
                most = largest if count else None
                self._changes[name] = Change(self._new_names[name], dtypes, shapes, count, most)


def compare_values(name: str, a: Any, b: Any, rtol: float, atol: float) -> Change | None:
    """Return how two values differ, or None if they are equal.

    They are compared as the tensors that `save` would make of them, or else with `==`. Either may
    be a `StoredTensor`, which is read only if the shapes agree.
    """
    (a, first, shape), (b, second, other_shape) = _describe(a), _describe(b)
    dtype_names, shapes = (first, second), (shape, other_shape)
    are_tensors = [isinstance(one, np.ndarray | StoredTensor) for one in (a, b)]
    if not any(are_tensors):
        return None if first == second and a == b else Change(name, dtype_names, shapes, 1, None)
    if not all(are_tensors) or shape != other_shape:
        return Change(name, dtype_names, shapes, None, None)
    (a, dtype), (b, other_dtype) = (
        to_array(one.read() if isinstance(one, StoredTensor) else one) for one in (a, b)
    )
    count, largest = None, None
    if dtype.code in NUMBERS and other_dtype.code in NUMBERS:
        comparator = ArrayComparator(dtype, other_dtype, rtol, atol)
        count, largest = comparator(np.ascontiguousarray(a), np.ascontiguousarray(b))
    elif first == second:
        count = int(np.sum(a != b))
    if count == 0 and first == second:
        return None
    return Change(name, dtype_names, shapes, count, largest if count else None)


@np.errstate(all="ignore")
def _lookup_table(dtype: DType) -> Array | None:
    """Return the value of every bit pattern of a 1- or 2-byte float, or None for a wider one."""
    if dtype.itemsize > 2:
        return None
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return patterns.view(dtype.numpy).astype(np.float32)


@np.errstate(all="ignore")
def _distances(a: Array, b: Array, rtol: float, atol: float) -> Array:
    """Return the absolute differences of the elements that differ by more than the tolerance."""
    unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
    a, b = a[unequal], b[unequal]
    wide = np.result_type(a, b, np.float64)
    if np.result_type(a, b).kind in "biu":  # float64 would round integers beyond 2**53
        distances = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    else:
        distances = np.abs(a.astype(wide) - b.astype(wide))
        distances[np.isnan(distances)] = np.inf
    is_close = np.isfinite(distances) & (distances <= atol + rtol * np.abs(b.astype(wide)))
    result: Array = distances[~is_close] if rtol or atol else distances
    return result


def _bytes_are_equal(first: OpaqueTensor, second: OpaqueTensor) -> bool:
    if first.size != second.size:
        return False
    alike: list[bool] = []
    tensors = raw_bytes_of(first), raw_bytes_of(second)
    workers.run(block_tasks(tensors, lambda _, a, b: alike.append(np.array_equal(a, b))))
    return all(alike)


def _describe(value: Any) -> tuple[Any, str, Shape]:
    """Return the value, as an array if it can be one, with the name of its type and its shape."""
    if isinstance(value, StoredTensor):
        return value, value.dtype_name, value.shape
    if isinstance(value, Constant):
        return value.value, value.leaf_type, ()
    if tensor := as_tensor(list(value) if isinstance(value, deque) else value):
        return tensor[0], tensor[1].name, tensor[0].shape
    if isinstance(value, PurePath):  # its class depends on the system that reads it
        return value.as_posix(), "path", ()
    return value, "None" if value is None else type(value).__name__, ()
