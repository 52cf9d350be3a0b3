"""How two checkpoints differ."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core.dtypes import NUMBERS
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Shape, whole_box
from tsckpt._core.types import Path
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Meter, Progress, Task
from tsckpt.tools._distances import Distances, Measure
from tsckpt.tools._reading import array_bytes, dtype_of, open_checkpoint, portions, read_box
from tsckpt.tools._runs import Runs, batches, visits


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
        self._rtol, self._atol = rtol, atol
        self._changes: dict[str, Change] = {}

    def changes(self, names: list[str]) -> dict[str, Change]:
        numbers = defaultdict(list)  # by their two dtypes
        for name in names:
            a, b = self._before[name], self._after[name]
            if a.shape == b.shape and a.dtype in NUMBERS and b.dtype in NUMBERS:
                numbers[a.dtype, b.dtype].append(name)
            else:
                self._compare_others(name)
        for (first, second), alike in numbers.items():
            measure = Measure(NUMBERS[first], NUMBERS[second], self._rtol, self._atol)
            small = self._runs[0].catalog.small_among(alike)
            for batch, size in batches(small):
                self._note(batch, map(measure, *(runs.read(batch) for runs in self._runs)), measure)
                self._meter.advance(size)
            self._compare_large([name for name in alike if name not in small], measure)
        return self._changes

    def _compare_large(self, names: list[str], measure: Measure) -> None:
        found: list[list[Distances]] = [[] for _ in names]

        def tasks(name: str, results: list[Distances]) -> Iterator[Task]:
            tensors = [runs.lazy(name) for runs in self._runs]
            return visits(tensors, lambda _, a, b: results.append(measure(a, b)))

        threads = max(runs.threads.for_cpu for runs in self._runs)
        workers.run(itertools.chain.from_iterable(map(tasks, names, found)), threads, self._meter)
        totals = ((sum(n for n, _ in runs), max(most for _, most in runs)) for runs in found)
        self._note(names, totals, measure)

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

    def _note(self, names: list[str], found: Iterable[Distances], measure: Measure) -> None:
        kinds, pair_of = measure.dtype_names, functools.cache(lambda shape: (shape, shape))
        for name, (count, largest) in zip(names, found, strict=True):
            if count or kinds[0] != kinds[1]:
                shapes = pair_of(self._before[name].shape)
                self._changes[name] = Change(name, kinds, shapes, count, largest if count else None)
