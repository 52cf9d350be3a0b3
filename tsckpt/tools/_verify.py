"""Finds all damage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core.casts import computable
from tsckpt._core.errors import AS_SENTENCE, CheckpointError, DataLossError, NotACheckpointError
from tsckpt._core.slices import whole_box
from tsckpt._core.types import Path
from tsckpt._transfer.workers import Meter, Progress
from tsckpt.tools._damage import Damage
from tsckpt.tools._reading import array_bytes, dtype_of, open_checkpoint, portions, read_box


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
        source = open_checkpoint(path, storage_options)
    except NotACheckpointError:
        raise
    except DataLossError as error:
        return Verdict(str(path), None, 0, [str(error)], [])
    with source:
        damage = Damage(source, list(source), progress, _not_finite if finite else None)
        problems = [*map(str, handle_of(source).catalog.index_problems()), *damage.problems]
        count = len(source)
        return Verdict(source.path, source.format, count, problems, list(damage.tensors))


def _not_finite(source: Checkpoint, name: str, meter: Meter) -> Iterator[CheckpointError]:
    dtype, nans, infs, first = dtype_of(source, name), 0, 0, None
    if not dtype.is_inexact:
        meter.advance(array_bytes(source, [name]))
        return
    for box in portions(whole_box(source[name].shape)):
        portion = computable(read_box(source[name], box), dtype)
        if not (is_finite := np.isfinite(portion)).all():
            new_nans = int(np.isnan(portion).sum())
            nans += new_nans
            infs += int((~is_finite).sum()) - new_nans
            place = np.unravel_index(is_finite.argmin(), portion.shape)
            first = first or [axis[i] for axis, i in zip(box, place, strict=True)]
        meter.advance(portion.size * dtype.itemsize)
    if nans or infs:
        where = f", the first at {first}" if first else ""
        yield DataLossError(
            f"has {nans} NaN and {infs} Inf{where}",
            path=source.path,
            tensor=name,
            wording=AS_SENTENCE,
        )
