"""How two checkpoints differ."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core.dtypes import NUMBERS
from tsckpt._core.errors import InvalidArgumentError, without_frames
from tsckpt._core.slices import Shape, whole_box
from tsckpt._core.types import Path
from tsckpt._formats.catalog import Foreign
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Meter, Progress, Task
from tsckpt.tools._aliases import Aliases
from tsckpt.tools._choice import Choice, Patterns
from tsckpt.tools._distances import Distances, Measure
from tsckpt.tools._names import Rules, renamed
from tsckpt.tools._reading import (
    array_bytes,
    dtype_of,
    open_checkpoint,
    open_one_shard,
    portions,
    read_box,
    set_of_shard,
)
from tsckpt.tools._runs import Runs, as_bytes, batches, visits
from tsckpt.tools._transposing import transposed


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
    notes: list[str] = field(default_factory=list)  # about what either holds that was not compared

    @property
    def same(self) -> bool:
        """Whether nothing was added, removed or changed."""
        return not (self.added or self.removed or self.changed)


def diff(
    a: Path,
    b: Path,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Rules = (),
    transpose: Patterns = (),
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Difference:
    """Compares two checkpoints, whatever their formats and slices.

    Numbers are alike if `|a - b| <= atol + rtol * |b|`, or if both are NaN.
    `rename` and `transpose` apply to `a`, as in `convert`, and the result has the new names.
    `include` and `exclude` are globs that choose tensors by their names on either side.
    """
    if not (rtol >= 0 and atol >= 0):
        raise InvalidArgumentError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    are_of_one_set = a != b and set_of_shard(a) is not None and set_of_shard(a) == set_of_shard(b)
    open_one = open_one_shard if are_of_one_set else open_checkpoint
    with open_one(a, storage_options) as old, open_one(b, storage_options) as new:
        first, second = Aliases(old), Aliases(new)
        new_names = {name: name for name in old}
        new_names = renamed(old.path, new_names, rename) if rename else new_names
        turned = transposed(first, transpose, new_names)
        left_out = _left_out(Choice(include, exclude), first, second, new_names)
        # An export is complete without the object graph, which only TensorFlow has a use for.
        could_have_graphs = all(handle_of(one).format.holds_object_graph for one in (old, new))
        ignored = left_out if could_have_graphs else {GRAPH_KEY, *left_out}
        after = handle_of(new).catalog.entries
        removed = [name for name in new_names.values() if name not in after and name not in ignored]
        added = after.keys() - new_names.values() - ignored
        shared = {was: n for was, n in new_names.items() if n in after and n not in left_out}
        meter = Meter(progress, array_bytes(old, shared) if progress else None)
        changes = _Comparison(turned, new, shared, meter).changes(rtol, atol)
        meter.finish()
        return Difference(
            added=[name for name in after if name in added],
            removed=removed,
            changed=[changes[name] for name in shared if name in changes],
            unchanged_count=len(shared) - len(changes),
            notes=[
                f"{one.path}: {note}"
                for one in (old, new)
                for note in handle_of(one).catalog.listing_notes()
            ],
        )


def _left_out(
    choice: Choice, first: Aliases, second: Aliases, new_names: dict[str, str]
) -> set[str]:
    """By their new names. Raises if a tensor that is not left out lies in a missing shard."""
    for loss in (*choice.losses(first), *choice.losses(second)):
        raise without_frames(loss)
    if not choice:
        return set()
    old_names = {name: name for name in second.checkpoint} | {
        n: was for was, n in new_names.items()
    }
    left_out = {
        n for n, was in old_names.items() if not choice.takes(*first.of(was), *second.of(n))
    }
    choice.require_used(first.checkpoint.path)
    return left_out


class _Comparison:
    """Of the tensors that two checkpoints share. It goes by their names in the first."""

    def __init__(
        self, old: Checkpoint, new: Checkpoint, new_names: dict[str, str], meter: Meter
    ) -> None:
        self._old, self._new, self._new_names, self._meter = old, new, new_names, meter
        self._first, self._second = Runs(old), Runs(new)
        self._before, self._after = self._first.catalog.entries, self._second.catalog.entries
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
            small = self._first.catalog.small_among(alike)
            for batch, size in batches(small):
                seconds = self._second.read(list(map(self._new_names.__getitem__, batch)))
                self._note(batch, map(measure, self._first.read(batch), seconds), measure)
                self._meter.advance(size)
            self._compare_large([name for name in alike if name not in small], measure)
        return self._changes

    def _compare_large(self, names: list[str], measure: Measure) -> None:
        found: list[list[Distances]] = [[] for _ in names]

        def tasks(name: str, results: list[Distances]) -> Iterator[Task]:
            tensors = self._first.lazy(name), self._second.lazy(self._new_names[name])
            return visits(tensors, lambda _, a, b: results.append(measure(a, b)))

        threads = max(self._first.threads.for_cpu, self._second.threads.for_cpu)
        workers.run(itertools.chain.from_iterable(map(tasks, names, found)), threads, self._meter)
        totals = ((sum(n for n, _ in runs), max(most for _, most in runs)) for runs in found)
        self._note(names, totals, measure)

    def _compare_others(self, name: str, new_name: str) -> None:
        old, new = self._old[name], self._new[new_name]
        kinds, shapes = (old.dtype_name, new.dtype_name), (old.shape, new.shape)
        first, second = self._first.catalog.foreign(name), self._second.catalog.foreign(new_name)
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
        self._meter.advance(array_bytes(self._old, [name]))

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
