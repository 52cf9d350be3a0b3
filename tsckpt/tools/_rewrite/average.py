"""The mean of several checkpoints.

Checks that checkpoints have the same weights, so that their mean has a meaning.
"""

import contextlib
import functools
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core import dtypes
from tsckpt._core.casts import computable
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import AS_SENTENCE, REASON_ONLY, InvalidArgumentError
from tsckpt._core.types import Array, Path
from tsckpt._transfer.workers import Progress, Scratch
from tsckpt._values.keys import child_name
from tsckpt._values.tree_spec import (
    SPARSE_KINDS,
    Branch,
    Constant,
    TreeSpec,
    constants_in,
    tensors_in,
)
from tsckpt.tools import _hints
from tsckpt.tools._common.names import Aliases, Choice, graph_if_any
from tsckpt.tools._common.plain_values import with_leaves
from tsckpt.tools._common.reading import dtype_of, open_checkpoint
from tsckpt.tools._compare.pairing import moved_fields
from tsckpt.tools._optimizers.finder import Optimizers
from tsckpt.tools._rewrite.destination import Destination
from tsckpt.tools._rewrite.output import Conversion, carry, fit, report
from tsckpt.tools._rewrite.source import Taken
from tsckpt.tools._rewrite.tensors import Recipe, Rewrite, recipes_by_name


class Weights:
    """Says which values of one checkpoint are weights."""

    def __init__(self, source: Checkpoint) -> None:
        self.source, self.entries = source, reader_of(source).entries
        tree_spec = reader_of(source).read_tree_spec()
        optimizers = Optimizers(source, tree_spec, graph_if_any(source))
        self.others = optimizers.non_weights()  # the names of the tensors that are none
        self.tree_spec = tree_spec = tree_spec or Branch()
        self.arrays = {  # by path, the weights that are no listed tensors
            path: value
            for path, value in constants_in(tree_spec)
            if isinstance(value, np.ndarray)
            and _is_inexact(value.dtype)
            and not optimizers.holds(path)
        }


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


def require_alike(one: Weights, other: Weights, spared: Collection[str]) -> None:
    """Raise unless both have the same weights. The `spared` tensors are not averaged."""
    for has, lacks in (one, other), (other, one):
        # An optimizer's state, or a log of losses, grows as a run goes on. Its top level does not.
        top, other_top = has.tree_spec.children, lacks.tree_spec.children
        missing = {
            name
            for name in has.entries.keys() - lacks.entries.keys()
            if name not in spared or (name in top and name not in other_top)
        }
        if missing := missing | (has.arrays.keys() - lacks.arrays.keys()):
            raise InvalidArgumentError(
                f"there is no tensor {min(missing)!r}, which {has.source.path} has",
                path=lacks.source.path,
                tensor=min(missing),
                wording=REASON_ONLY,
            )
    for name, (mine, theirs) in _kinds_of_floats(one, other, spared):
        if mine != theirs:
            reason = f"is {mine}, but {theirs} in {other.source.path}"
            raise _unlike(one, name, reason)
    for name, _ in moved_fields(one.tree_spec, other.tree_spec):
        if name not in spared:
            reason = f"is another field of its named tuple in {other.source.path}"
            raise _unlike(one, name, reason)
    for name in _in_sparse_tensors(other.tree_spec, None):
        is_index = name not in spared and not dtype_of(other.source, name).is_inexact
        if is_index and not np.array_equal(one.source[name].read(), other.source[name].read()):
            reason = f"differs in {other.source.path}, so its sparse tensor cannot be averaged"
            raise _unlike(one, name, reason)


def _unlike(weights: Weights, name: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(reason, path=weights.source.path, tensor=name, wording=AS_SENTENCE)


def _kinds_of_floats(
    one: Weights, other: Weights, spared: Collection[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the dtype and shape on both sides of each float weight that may differ in those."""
    sources = one.source, other.source
    for name, entry in one.entries.items():
        if name in spared:
            continue
        twin = other.entries[name]
        if (
            entry.dtype == twin.dtype
            and entry.shape == twin.shape
            and entry.dtype in dtypes.BY_CODE
        ):
            continue
        if any(dtype_of(source, name).is_inexact for source in sources):
            yield name, [f"{source[name].dtype_name} {source[name].shape}" for source in sources]
    for path in one.arrays:
        yield path, [f"{a.dtype.name} {a.shape}" for a in (one.arrays[path], other.arrays[path])]


def _in_sparse_tensors(branch: Branch, path: str | None) -> Iterator[str]:
    if branch.kind in SPARSE_KINDS:
        yield from tensors_in(branch, path)
        return
    for key, child in branch.children.items():
        if isinstance(child, Branch):
            yield from _in_sparse_tensors(child, child_name(path, key))


def _is_inexact(dtype: np.dtype) -> bool:
    known = dtypes.from_numpy(dtype)
    return known is not None and known.is_inexact
