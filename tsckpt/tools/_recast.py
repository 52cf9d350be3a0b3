"""Changes the type of float tensors as they pass through."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core import casts, dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Progress, ProgressTracker, Scratch
from tsckpt.tools._reading import array_bytes
from tsckpt.tools._rewrite import Recipe
from tsckpt.tools._runs import Runs, batches, visits


def float_type(spec: Any) -> DType:
    if not (dtype := dtypes.resolve(spec)).is_float:
        raise InvalidArgumentError(f"only floats are cast, and {dtype.name} is no float type")
    if dtype is dtypes.E8M0:
        raise InvalidArgumentError(f"{dtype.name} is only for scales, as it has no sign and no 0")
    return dtype


def recipes(target: DType) -> dict[int, Recipe]:
    """For every other float type."""

    @np.errstate(all="ignore")
    def cast(dtype: DType, runs: Iterator[Array], out: Array, _: Scratch) -> None:
        np.copyto(out, casts.computable(next(runs), dtype), "unsafe")

    floats = (dtype for dtype in dtypes.ALL if dtype.is_float and dtype != target)
    return {dtype.code: Recipe(target, functools.partial(cast, dtype)) for dtype in floats}


def overflows(
    source: Checkpoint, names: list[str], target: DType, progress: Progress | None
) -> dict[str, str]:
    """Describes a value that would leave the target's range, for each tensor that has one."""
    runs, codes = Runs(source), recipes(target)
    entries = runs.reader.entries
    floats = [name for name in names if entries[name].dtype in codes]
    tracker = ProgressTracker(progress, array_bytes(source, floats) if progress else None)
    found: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def check(name: str, start: int, run: Array) -> None:
        if cause := _overflow(run, runs.reader.dtype(name), target):
            found[name].append((start, cause))

    small = runs.reader.small_among(floats)
    for code in {entries[name].dtype for name in small}:
        alike = {name: size for name, size in small.items() if entries[name].dtype == code}
        for batch, size in batches(alike):
            if _overflow(runs.read_as_one(batch), dtypes.BY_CODE[code], target):
                for name, array in zip(batch, runs.read(batch), strict=True):
                    check(name, 0, array.reshape(-1))
            tracker.advance(size)
    large = (name for name in floats if name not in small)
    tasks = (t for name in large for t in visits([runs.lazy(name)], functools.partial(check, name)))
    workers.run(tasks, runs.threads.for_cpu, tracker)
    tracker.finish()
    return {name: min(found[name])[1] for name in floats if name in found}


@np.errstate(all="ignore")
def _overflow(run: Array, dtype: DType, target: DType) -> str | None:
    numbers = casts.computable(run, dtype)
    extremes = np.array([numbers.min(initial=0), numbers.max(initial=0)])
    try:
        casts.cast(
            extremes.astype(run.dtype) if np.isfinite(extremes).all() else run, dtype, target
        )
    except InvalidArgumentError as error:
        return error.reason
    return None
