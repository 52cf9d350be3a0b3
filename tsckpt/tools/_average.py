"""The mean of several checkpoints."""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from tsckpt._api.reader import Checkpoint
from tsckpt._core.casts import computable
from tsckpt._core.errors import AS_SENTENCE, REASON_ONLY, InvalidArgumentError
from tsckpt._core.types import Array, Path
from tsckpt._transfer.workers import Meter, Progress
from tsckpt._values.lazy import Lazy
from tsckpt.tools import _hints
from tsckpt.tools._convert import Conversion, fit, report
from tsckpt.tools._destination import Destination, total_array_bytes
from tsckpt.tools._reading import dtype_of, open_checkpoint, read_run, unread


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
        last = inputs[-1]
        for other in inputs[:-1]:
            _require_alike(other, last)
        values: dict[str, Any] = {name: unread(last, name) for name in last}
        for name, value in values.items():
            if isinstance(value, Lazy) and value.dtype.is_inexact:
                values[name] = Lazy(
                    value.shape, value.dtype, functools.partial(_mean, inputs, name)
                )
        notes = fit(values, last, output, _hints.AVERAGE_INTO_V2)
        output.write(values, Meter(progress, total_array_bytes(values)))
        return report(last, output, {name: name for name in values}, values, [], notes)


def _require_alike(one: Checkpoint, other: Checkpoint) -> None:
    for has, lacks in (one, other), (other, one):
        if missing := sorted(has.keys() - lacks.keys()):
            raise InvalidArgumentError(
                f"there is no tensor {missing[0]!r}, which {has.path} has",
                path=lacks.path,
                tensor=missing[0],
                wording=REASON_ONLY,
            )
    for name in one:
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
def _mean(inputs: list[Checkpoint], name: str, start: int, stop: int) -> Array:
    dtype = dtype_of(inputs[0], name)
    runs = (computable(read_run(source[name], start, stop), dtype) for source in inputs)
    first = next(runs)
    total = first.astype(
        np.result_type(first, np.longdouble if dtype.swap_unit == 8 else np.float64)
    )
    for run in runs:
        total += run
    parts = total.view(total.real.dtype)  # complex division would spread an infinity
    parts /= len(inputs)
    return total.astype(dtype.numpy)
