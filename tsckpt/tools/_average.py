"""The mean of several checkpoints."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core import dtypes
from tsckpt._core.casts import computable
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import AS_SENTENCE, REASON_ONLY, InvalidArgumentError
from tsckpt._core.types import Array, Path
from tsckpt._transfer.scratch import Scratch
from tsckpt._transfer.workers import Progress
from tsckpt.tools import _hints
from tsckpt.tools._carrying import carry
from tsckpt.tools._convert import Conversion, fit, report
from tsckpt.tools._damage import Damage
from tsckpt.tools._destination import Destination
from tsckpt.tools._reading import dtype_of, open_checkpoint
from tsckpt.tools._rewrite import Recipe, Rewrite


def average(
    sources: Iterable[Path],
    destination: Path,
    *,
    format: str | None = None,
    max_shard_bytes: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Writes the mean of each float or complex tensor, and the last source's other tensors.

    Sums are made in higher precision, and dtypes are kept. All sources must have the same names,
    and floats of the same dtypes and shapes. The options are those of `convert`.
    """
    if isinstance(sources, str | bytes | os.PathLike) or not (paths := list(sources)):
        raise InvalidArgumentError("expected a list of the checkpoints to average")
    output = Destination(destination, format, max_shard_bytes, force, storage_options)
    with contextlib.ExitStack() as stack:
        inputs = [stack.enter_context(open_checkpoint(path, storage_options)) for path in paths]
        for one in inputs:
            handle_of(one).catalog.require_whole()
        last = inputs[-1]
        catalog = handle_of(last).catalog
        for name, entry in catalog.entries.items():
            if entry.dtype not in dtypes.BY_CODE:
                catalog.dtype(name)  # raises, since it may be a float
        for other in inputs[:-1]:
            _require_alike(other, last)
        inexact = (dtype for dtype in dtypes.ALL if dtype.is_inexact)
        recipes = {one.code: Recipe(one, functools.partial(_mean, one)) for one in inexact}
        rewrite = Rewrite(inputs, {name: name for name in last}, recipes)
        notes = catalog.listing_notes() + fit(rewrite, output, _hints.AVERAGE_INTO_V2)
        notes += carry(last, catalog.read_structure(), rewrite, output)
        output.write(rewrite, progress)
        return report(rewrite, output, Damage({}), notes)


def _require_alike(one: Checkpoint, other: Checkpoint) -> None:
    for has, lacks in (one, other), (other, one):
        if missing := sorted(set(has) - set(lacks)):
            raise InvalidArgumentError(
                f"there is no tensor {missing[0]!r}, which {has.path} has",
                path=lacks.path,
                tensor=missing[0],
                wording=REASON_ONLY,
            )
    mine, theirs = (handle_of(source).catalog.entries for source in (one, other))
    for name, entry in mine.items():
        twin = theirs[name]
        if (
            entry.dtype == twin.dtype
            and entry.shape == twin.shape
            and entry.dtype in dtypes.BY_CODE
        ):
            continue
        kinds = [f"{source[name].dtype_name} {source[name].shape}" for source in (one, other)]
        is_averaged = any(dtype_of(source, name).is_inexact for source in (one, other))
        if is_averaged and kinds[0] != kinds[1]:
            raise InvalidArgumentError(
                f"is {kinds[0]}, but {kinds[1]} in {other.path}",
                path=one.path,
                tensor=name,
                wording=AS_SENTENCE,
            )


@np.errstate(all="ignore")
def _mean(dtype: DType, runs: Iterator[Array], out: Array, scratch: Scratch) -> None:
    first, count = computable(next(runs), dtype), 1
    wide = np.result_type(first, np.longdouble if dtype.swap_unit == 8 else np.float64)
    total = scratch.array(len(out), wide)
    total[...] = first
    for run in runs:
        total += computable(run, dtype)
        count += 1
    parts = total.view(total.real.dtype)  # complex division would spread an infinity
    parts /= count
    np.copyto(out, total, "unsafe")
