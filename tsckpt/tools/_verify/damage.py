"""Finds the tensors of a checkpoint that are damaged, and optionally those with NaN or Inf."""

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
    without_traceback,
)
from tsckpt._core.types import Array
from tsckpt._kernels.arrays import _floats
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Progress, ProgressTracker, Scratch, Task
from tsckpt.tools._common.reading import BlockReader, batch_names, block_tasks, new_tracker

_INEXACT = {dtype.code for dtype in dtypes.ALL if dtype.is_inexact}


class Damage:
    """The errors found in a checkpoint, and the names of the tensors that they affect."""

    def __init__(self, errors: Mapping[str, list[CheckpointError]]) -> None:
        self.tensors = dict.fromkeys(errors)  # an ordered set
        self.with_nan: list[str] = []
        self._errors = [*itertools.chain(*errors.values())]

    def add(self, errors: Iterable[CheckpointError]) -> None:
        for error in errors:
            self._errors.append(error)
            if error.tensor is not None:
                self.tensors[error.tensor] = None

    @property
    def problems(self) -> list[str]:
        """The errors' messages. A missing file has just one, with a count of its other tensors."""
        groups: dict[object, list[CheckpointError]] = defaultdict(list)
        for error in self._errors:
            groups[error.path if isinstance(error, MissingFileError) else id(error)].append(error)
        return [
            f"{first} and {len(others):,} more" if others else str(first)
            for first, *others in groups.values()
        ]


def find_damage(source: Checkpoint, names: Collection[str], progress: Progress | None) -> Damage:
    """Verify the checksums and the slice coverage of those tensors."""
    tracker = new_tracker(source, names, progress)
    damage = Damage(reader_of(source).find_problems(names, tracker))
    if names:
        tracker.finish()
    return damage


class _NonFiniteCount(NamedTuple):
    """The NaNs and infinities in one block of a tensor."""

    first: int  # the flat index of the first NaN or Inf
    nans: int
    infs: int


def find_damage_and_non_finite(
    source: Checkpoint, names: Collection[str], progress: Progress | None
) -> Damage:
    """Do what `find_damage` does, and report NaN and Inf too, in one pass over the data."""
    reader = reader_of(source)
    entries = reader.entries
    tracker = new_tracker(source, names, progress)
    floats = [name for name in names if entries[name].dtype in _INEXACT]
    scan = _NonFiniteScan(BlockReader(source))
    scan.run(floats, tracker)
    errors = reader.find_problems(list(scan.read_errors), ProgressTracker())
    errors |= reader.find_problems([n for n in names if entries[n].dtype not in _INEXACT], tracker)
    for name, error in scan.read_errors.items():
        errors.setdefault(name, [error])
    for name, counts in scan.counts.items():
        errors.setdefault(name, [_non_finite_error(source, name, counts)])
    tracker.finish()
    damage = Damage({name: errors[name] for name in names if name in errors} if errors else {})
    damage.with_nan = [n for n in damage.tensors if any(one.nans for one in scan.counts.get(n, ()))]
    return damage


class _NonFiniteScan:
    """Reads float and complex tensors, and records non-finite values and read errors.

    Reading a tensor verifies its checksums, so only those in `read_errors` need a separate check.
    """

    def __init__(self, blocks: BlockReader) -> None:
        self._blocks = blocks
        self.counts: dict[str, list[_NonFiniteCount]] = defaultdict(list)
        self.read_errors: dict[str, CheckpointError] = {}

    def run(self, names: list[str], tracker: ProgressTracker) -> None:
        small = self._blocks.reader.small_among(names)
        for batch, size in batch_names(small):
            self._scan_batch(batch)
            tracker.advance(size)
        tasks = (task for name in names if name not in small for task in self._block_tasks(name))
        workers.run(tasks, self._blocks.threads.for_cpu, tracker)

    def _scan_batch(self, names: list[str]) -> None:
        """Scan a batch of small tensors. If reading fails, bisect it to find the damaged ones."""
        try:
            arrays = self._blocks.read_small(names)
        except CheckpointError as error:
            if len(names) == 1:
                self.read_errors[names[0]] = without_traceback(error)
            else:
                self._scan_batch(names[: len(names) // 2])
                self._scan_batch(names[len(names) // 2 :])
            return
        entries = self._blocks.reader.entries
        for name, array in zip(names, arrays, strict=True):
            if _floats.has_pattern(array, *_non_finite_bits(entries[name].dtype)):
                self._count(name, 0, array)

    def _block_tasks(self, name: str) -> Iterator[Task]:
        """Yield tasks that scan a large tensor, and stop after its first read error."""

        def visit(start: int, block: Array) -> None:
            if _floats.has_pattern(block, *_non_finite_bits(tensor.dtype.code)):
                self._count(name, start, block)

        def guarded(task: Task, scratch: Scratch) -> int:
            try:
                return task(scratch)
            except CheckpointError as error:
                self.read_errors[name] = without_traceback(error)
                return 0

        try:
            tensor = self._blocks.lazy_tensor(name)
        except CheckpointError as error:
            self.read_errors[name] = without_traceback(error)
            return
        for task in block_tasks([tensor], visit):
            if name in self.read_errors:
                return
            yield functools.partial(guarded, task)

    def _count(self, name: str, start: int, block: Array) -> None:
        """Record the NaNs and infinities of a block that is known to have some."""
        numbers = computable(block.reshape(-1), self._blocks.reader.dtype(name))
        is_finite, nans = np.isfinite(numbers), int(np.isnan(numbers).sum())
        infs = int((~is_finite).sum()) - nans
        self.counts[name].append(_NonFiniteCount(start + int(is_finite.argmin()), nans, infs))


@functools.cache
def _non_finite_bits(code: int) -> tuple[int, int, int]:
    """Return `(size, mask, pattern)` for a dtype, where `size` is the bytes in one float.

    A float is NaN or Inf exactly if `bits & mask == pattern`.
    """
    dtype = dtypes.BY_CODE[code]
    unit = dtype.swap_unit
    if dtype.name == "float4_e2m1fn":  # has no NaN or Inf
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


def _non_finite_error(
    source: Checkpoint, name: str, counts: list[_NonFiniteCount]
) -> DataLossError:
    nans, infs = sum(one.nans for one in counts), sum(one.infs for one in counts)
    first = [int(i) for i in np.unravel_index(min(counts).first, source[name].shape)]
    where = f", the first at {first}" if first else ""
    return DataLossError(
        f"has {nans} NaN and {infs} Inf{where}", path=source.path, tensor=name, wording=AS_SENTENCE
    )
