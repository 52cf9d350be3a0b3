"""Which tensors cannot be read, and why.

Finds NaN and Inf, in the same pass that checks the checksums.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core import dtypes
from tsckpt._core.casts import computable
from tsckpt._core.errors import (
    AS_SENTENCE,
    CheckpointError,
    DataLossError,
    MissingFileError,
    without_frames,
)
from tsckpt._core.types import Array
from tsckpt._kernels.arrays import _floats
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Progress, ProgressTracker, Scratch, Task
from tsckpt.tools._common.reading import Runs, array_bytes, batches, visits

_INEXACT = {dtype.code for dtype in dtypes.ALL if dtype.is_inexact}


class Damage:
    """The problems of some tensors, and of their files."""

    def __init__(self, errors: Mapping[str, list[CheckpointError]]) -> None:
        self.tensors = dict.fromkeys(errors)  # an ordered set
        self._errors = [*itertools.chain(*errors.values())]

    def add(self, errors: Iterable[CheckpointError]) -> None:
        for error in errors:
            self._errors.append(error)
            if error.tensor is not None:
                self.tensors[error.tensor] = None

    @property
    def problems(self) -> list[str]:
        return _one_for_each_missing_file(self._errors)


def find_damage(source: Checkpoint, names: Collection[str], progress: Progress | None) -> Damage:
    tracker = ProgressTracker(progress, array_bytes(source, names) if progress else None)
    damage = Damage(reader_of(source).find_problems(names, tracker))
    if names:
        tracker.finish()
    return damage


def _one_for_each_missing_file(errors: list[CheckpointError]) -> list[str]:
    """The errors' texts. A missing file is named once, with a count of what else it held."""
    groups: dict[object, list[CheckpointError]] = defaultdict(list)
    for error in errors:
        groups[error.path if isinstance(error, MissingFileError) else id(error)].append(error)
    return [
        f"{first} and {len(others):,} more" if others else str(first)
        for first, *others in groups.values()
    ]


class _Finding(NamedTuple):
    """Of one run of a tensor."""

    first: int  # element
    nans: int
    infs: int


def find_damage_and_non_finite(
    source: Checkpoint, names: Collection[str], progress: Progress | None
) -> Damage:
    reader = reader_of(source)
    entries = reader.entries
    tracker = ProgressTracker(progress, array_bytes(source, names) if progress else None)
    floats = [name for name in names if entries[name].dtype in _INEXACT]
    search = _Search(Runs(source))
    search.look_through(floats, tracker)
    errors = reader.find_problems(list(search.unread), ProgressTracker())
    errors |= reader.find_problems([n for n in names if entries[n].dtype not in _INEXACT], tracker)
    for name, error in search.unread.items():
        errors.setdefault(name, [error])
    for name, findings in search.findings.items():
        errors.setdefault(name, [_error(source, name, findings)])
    tracker.finish()
    return Damage({name: errors[name] for name in names if name in errors} if errors else {})


class _Search:
    """Reading a tensor checks it, so only one that cannot be read needs a closer look."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self.findings: dict[str, list[_Finding]] = defaultdict(list)
        self.unread: dict[str, CheckpointError] = {}

    def look_through(self, names: list[str], tracker: ProgressTracker) -> None:
        small = self._runs.reader.small_among(names)
        for batch, size in batches(small):
            self._look_at_small(batch)
            tracker.advance(size)
        tasks = (task for name in names if name not in small for task in self._tasks(name))
        workers.run(tasks, self._runs.threads.for_cpu, tracker)

    def _look_at_small(self, names: list[str]) -> None:
        try:
            arrays = self._runs.read(names)
        except CheckpointError as error:
            if len(names) == 1:
                self.unread[names[0]] = without_frames(error)
            else:
                self._look_at_small(names[: len(names) // 2])
                self._look_at_small(names[len(names) // 2 :])
            return
        entries = self._runs.reader.entries
        for name, array in zip(names, arrays, strict=True):
            if _floats.has_pattern(array, *_non_finite_bits(entries[name].dtype)):
                self._note(name, 0, array)

    def _tasks(self, name: str) -> Iterator[Task]:
        def visit(start: int, run: Array) -> None:
            if _floats.has_pattern(run, *_non_finite_bits(tensor.dtype.code)):
                self._note(name, start, run)

        def guarded(task: Task, scratch: Scratch) -> int:
            try:
                return task(scratch)
            except CheckpointError as error:
                self.unread[name] = without_frames(error)
                return 0

        try:
            tensor = self._runs.lazy(name)
        except CheckpointError as error:
            self.unread[name] = without_frames(error)
            return
        for task in visits([tensor], visit):
            if name in self.unread:
                return
            yield functools.partial(guarded, task)

    def _note(self, name: str, start: int, run: Array) -> None:
        numbers = computable(run.reshape(-1), self._runs.reader.dtype(name))
        is_finite, nans = np.isfinite(numbers), int(np.isnan(numbers).sum())
        infs = int((~is_finite).sum()) - nans
        self.findings[name].append(_Finding(start + int(is_finite.argmin()), nans, infs))


@functools.cache
def _non_finite_bits(code: int) -> tuple[int, int, int]:
    """The size of each float, a mask, and the pattern that just NaN and Inf have under it."""
    dtype = dtypes.BY_CODE[code]
    unit = dtype.swap_unit
    if dtype.name == "float4_e2m1fn":  # has neither
        return unit, 0, 1
    if dtype is dtypes.E8M0:  # has one NaN, and no sign
        return unit, 0xFF, 0xFF
    if dtype.name.endswith("fnuz"):  # has one NaN, in the place of negative zero
        return unit, 0xFF, 0x80
    if dtype.name.endswith("fn"):  # has two NaNs, with all other bits set
        return unit, 0x7F, 0x7F
    infinity = np.array([np.inf], f"f{unit}" if dtype.kind == "c" else dtype.numpy)
    exponent = int(infinity.view(f"u{unit}")[0])
    return unit, exponent, exponent


def _error(source: Checkpoint, name: str, findings: list[_Finding]) -> DataLossError:
    nans, infs = sum(one.nans for one in findings), sum(one.infs for one in findings)
    first = [int(i) for i in np.unravel_index(min(findings).first, source[name].shape)]
    where = f", the first at {first}" if first else ""
    return DataLossError(
        f"has {nans} NaN and {infs} Inf{where}", path=source.path, tensor=name, wording=AS_SENTENCE
    )
