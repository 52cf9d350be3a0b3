"""The mean of several checkpoints."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core import dtypes
from tsckpt._core.casts import computable
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array, Path
from tsckpt._transfer.workers import Progress, Scratch
from tsckpt._values.tree_spec import Branch, Constant, TreeSpec
from tsckpt.tools import _hints
from tsckpt.tools._aliases import Aliases
from tsckpt.tools._carrying import carry
from tsckpt.tools._choice import Choice
from tsckpt.tools._convert import Conversion, fit, report
from tsckpt.tools._destination import Destination
from tsckpt.tools._likeness import Weights, require_alike
from tsckpt.tools._plain_values import with_leaves
from tsckpt.tools._reading import open_checkpoint
from tsckpt.tools._rewrite import Recipe, Rewrite, recipes_by_name
from tsckpt.tools._taking import Taken


def average(
    sources: Iterable[Path],
    destination: Path,
    *,
    format: str | None = None,
    keep_text: bool = False,
    max_shard_bytes: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Writes the mean of the float and complex weights, and takes all else from the last source.

    That includes the state of optimizers and schedulers, and Python's numbers. Sums are made in
    higher precision, and dtypes are kept. All sources must have the same weights, with floats of
    the same dtypes and shapes. The options are those of `convert`.
    """
    if isinstance(sources, str | bytes | os.PathLike) or not (paths := list(sources)):
        raise InvalidArgumentError("expected a list of the checkpoints to average")
    output = Destination(destination, format, max_shard_bytes, force, storage_options)
    with contextlib.ExitStack() as stack:
        inputs = [stack.enter_context(open_checkpoint(path, storage_options)) for path in paths]
        for one in inputs:
            reader_of(one).require_whole()
        last, weights = inputs[-1], list(map(Weights, inputs))
        _require_known_dtypes(last)
        spared = set().union(*(one.others for one in weights))
        for other in weights[:-1]:
            require_alike(other, weights[-1], spared)

        taken = Taken(Aliases(last), Choice((), ()), salvage=False, progress=None)
        taken.settle_text(output.format, keep_text)
        taken.settle(copies_foreign=False)
        inexact = (dtype for dtype in dtypes.ALL if dtype.is_inexact)
        means = {one.code: Recipe(one, functools.partial(_mean, one)) for one in inexact}
        recipes = recipes_by_name(last, (n for n in taken.names if n not in spared), means)
        rewrite = Rewrite(inputs, {name: name for name in taken.names}, recipes)
        tree_spec = taken.tree_spec and _with_mean_arrays(taken.tree_spec, weights)
        notes = taken.notes + fit(rewrite, output, _hints.AVERAGE_INTO_V2)
        notes += carry(last, tree_spec, rewrite, output, keep_text)
        output.write(rewrite, progress)
        return report(rewrite, output, taken, notes)


def _require_known_dtypes(source: Checkpoint) -> None:
    reader = reader_of(source)
    for name, entry in reader.entries.items():
        if entry.dtype not in dtypes.BY_CODE:
            reader.dtype(name)  # raises, since it may be a float


def _with_mean_arrays(tree_spec: Branch, sources: list[Weights]) -> Branch:
    """Average the weights that a pickle holds as constants, such as small NumPy arrays."""

    def averaged(node: TreeSpec, path: str) -> TreeSpec:
        if not isinstance(node, Constant) or path not in sources[-1].arrays:
            return node
        out = np.empty(node.value.size, node.value.dtype)
        runs = (source.arrays[path].reshape(-1) for source in sources)
        _mean(dtypes.resolve(out.dtype), runs, out, Scratch())
        return replace(node, value=out.reshape(node.value.shape))

    return with_leaves(tree_spec, averaged) if sources[-1].arrays else tree_spec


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
