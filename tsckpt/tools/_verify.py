"""Finds all damage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._core.casts import computable
from tsckpt._core.errors import AS_SENTENCE, CheckpointError, DataLossError
from tsckpt._core.slices import whole_box
from tsckpt._core.types import Path
from tsckpt._transfer.workers import Meter, Progress
from tsckpt.tools._damage import Damage
from tsckpt.tools._input import Input, blocks


@dataclass(frozen=True)
class Verdict:
    """What `verify` found."""

    path: str
    format: str | None  # None if the damage keeps it from being opened
    tensor_count: int
    problems: list[str]  # each names the file, the tensor and the cause
    damaged: list[str]  # the tensors that have any

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems


def verify(
    path: Path,
    *,
    finite: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Verdict:
    """Checks every checksum, and that slices cover their tensors. `finite` finds NaN and Inf."""
    try:
        source = Input(path, storage_options)
    except DataLossError as error:
        return Verdict(str(path), None, 0, [str(error)], [])
    with source:
        damage = Damage(source, source.entries, progress, _not_finite if finite else None)
        problems = [*map(str, source.catalog.index_problems()), *damage.problems]
        count = len(source.entries)
        return Verdict(source.prefix, source.catalog.format, count, problems, list(damage.tensors))


def _not_finite(source: Input, name: str, meter: Meter) -> Iterator[CheckpointError]:
    dtype, nans, infs, first = source.catalog.dtype(name), 0, 0, None
    if not dtype.is_inexact:
        meter.advance(source.array_bytes([name]))
        return
    for box in blocks(whole_box(source.entries[name].shape)):
        block = computable(source.read(name, box), dtype)
        if not (is_finite := np.isfinite(block)).all():
            nans += (count := int(np.isnan(block).sum()))
            infs += block.size - int(is_finite.sum()) - count
            place = np.unravel_index(is_finite.argmin(), block.shape)
            first = first or [axis[i] for axis, i in zip(box, place, strict=True)]
        meter.advance(block.size * dtype.itemsize)
    if nans or infs:
        where = f", the first at {first}" if first else ""
        yield DataLossError(
            f"has {nans} NaN and {infs} Inf{where}",
            path=source.prefix,
            tensor=name,
            wording=AS_SENTENCE,
        )
