"""How two checkpoints differ."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core.casts import computable
from tsckpt._core.dtypes import NUMBERS, DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Shape, whole_box
from tsckpt._core.types import Array, Path
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY
from tsckpt._kernels import _floats
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Meter, Progress, Task
from tsckpt.tools._reading import array_bytes, dtype_of, open_checkpoint, portions, read_box
from tsckpt.tools._runs import Runs, batches, visits

_NUMPY_BLOCK_ELEMENTS = 128 << 10  # bounds its temporary arrays

# How many elements of two arrays are not alike, and the largest distance between those.
_Measure: TypeAlias = Callable[[Array, Array], tuple[int, float]]


@dataclass(frozen=True)
class Change:
    """A tensor that both checkpoints have, but not alike."""

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[Shape, Shape]
    count: int | None  # of the elements that differ; None if they cannot be compared
    max_difference: float | None  # among those, if they are numbers; infinite for NaN against any


@dataclass(frozen=True)
class Difference:
    """What `diff` found."""

    added: list[str]  # only in the second
    removed: list[str]  # only in the first
    changed: list[Change]
    unchanged_count: int

    @property
    def same(self) -> bool:
        """Whether nothing was added, removed or changed."""
        return not (self.added or self.removed or self.changed)


def diff(
    a: Path,
    b: Path,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Difference:
    """Compares two checkpoints, whatever their formats and slices.

    Numbers are alike if `|a - b| <= atol + rtol * |b|`, or if both are NaN.
    """
    if not (rtol >= 0 and atol >= 0):
        raise InvalidArgumentError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    with open_checkpoint(a, storage_options) as old, open_checkpoint(b, storage_options) as new:
        # An export is complete without the object graph, which only TensorFlow has a use for.
        could_have_graphs = all(handle_of(one).format.holds_object_graph for one in (old, new))
        ignored = set() if could_have_graphs else {GRAPH_KEY}
        before, after = (handle_of(one).catalog.entries for one in (old, new))
        shared = [name for name in before if name in after]
        meter = Meter(progress, array_bytes(old, shared) if progress else None)
        changes = _Comparison(old, new, rtol, atol, meter).changes(shared)
        meter.finish()
        return Difference(
            added=[name for name in after if name not in before and name not in ignored],
            removed=[name for name in before if name not in after and name not in ignored],
            changed=[changes[name] for name in shared if name in changes],
            unchanged_count=len(shared) - len(changes),
        )


class _Comparison:
    """Of the tensors that two checkpoints share."""

    def __init__(
        self, old: Checkpoint, new: Checkpoint, rtol: float, atol: float, meter: Meter
    ) -> None:
        self._old, self._new, self._meter = old, new, meter
        self._runs = Runs(old), Runs(new)
        self._before, self._after = (runs.catalog.entries for runs in self._runs)
        self._measure_for = functools.cache(functools.partial(_measure_for, rtol=rtol, atol=atol))
        self._changes: dict[str, Change] = {}

    def changes(self, names: list[str]) -> dict[str, Change]:
        numbers = []
        for name in names:
            a, b = self._before[name], self._after[name]
            if a.shape == b.shape and a.dtype in NUMBERS and b.dtype in NUMBERS:
                numbers.append(name)
            else:
                self._compare_others(name)
        small = self._runs[0].small_among(numbers)
        for batch, size in batches(small):
            for name, a, b in zip(batch, *(runs.read(batch) for runs in self._runs), strict=True):
                self._note(name, *self._measure(name)(a, b))
            self._meter.advance(size)
        self._compare_large([name for name in numbers if name not in small])
        return self._changes

    def _compare_large(self, names: list[str]) -> None:
        found: dict[str, list[tuple[int, float]]] = defaultdict(list)

        def tasks(name: str) -> Iterator[Task]:
            measure, results = self._measure(name), found[name]
            tensors = [runs.lazy(name) for runs in self._runs]
            return visits(tensors, lambda _, a, b: results.append(measure(a, b)))

        threads = max(runs.threads.for_cpu for runs in self._runs)
        workers.run((task for name in names for task in tasks(name)), threads, self._meter)
        for name, results in found.items():
            counts, distances = zip(*results, strict=True)
            self._note(name, sum(counts), max(distances))

    def _compare_others(self, name: str) -> None:
        old, new = self._old[name], self._new[name]
        first, second = dtype_of(self._old, name), dtype_of(self._new, name)
        count = None
        if old.shape == new.shape and first == second:
            boxes = portions(whole_box(old.shape))
            count = sum(int(np.sum(read_box(old, box) != read_box(new, box))) for box in boxes)
        if count != 0:
            kinds, shapes = (first.name, second.name), (old.shape, new.shape)
            self._changes[name] = Change(name, kinds, shapes, count, None)
        self._meter.advance(array_bytes(self._old, [name]))

    def _measure(self, name: str) -> _Measure:
        return self._measure_for(self._before[name].dtype, self._after[name].dtype)

    def _note(self, name: str, count: int, largest: float) -> None:
        a, b = self._before[name], self._after[name]
        if count or a.dtype != b.dtype:
            kinds, shapes = (NUMBERS[a.dtype].name, NUMBERS[b.dtype].name), (a.shape, b.shape)
            self._changes[name] = Change(name, kinds, shapes, count, largest if count else None)


def _measure_for(first_code: int, second_code: int, rtol: float, atol: float) -> _Measure:
    first, second = NUMBERS[first_code], NUMBERS[second_code]
    are_floats = first.is_float and second.is_float
    first_table, second_table = map(_table_of, (first, second)) if are_floats else (None, None)

    def measure(a: Array, b: Array) -> tuple[int, float]:
        if first is second and _floats.are_identical(a, b):
            return 0, 0
        if are_floats:
            return _floats.compare(a, first_table, b, second_table, rtol, atol)
        count, largest = 0, 0
        for start in range(0, a.size, _NUMPY_BLOCK_ELEMENTS):
            x, y = (one.reshape(-1)[start : start + _NUMPY_BLOCK_ELEMENTS] for one in (a, b))
            distances = _distances(computable(x, first), computable(y, second), rtol, atol)
            count, largest = count + distances.size, max(largest, distances.max(initial=0).item())
        return count, largest

    return measure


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
