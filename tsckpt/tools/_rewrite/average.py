"""The `average` command, which writes the mean of the weights of several checkpoints."""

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
from tsckpt.tools._common.names import Aliases, NameFilter, read_graph_if_present
from tsckpt.tools._common.plain_values import map_leaves
from tsckpt.tools._common.reading import open_checkpoint
from tsckpt.tools._compare.pairing import moved_fields
from tsckpt.tools._optimizers.finder import OptimizerFinder
from tsckpt.tools._rewrite.destination import CheckedDestination
from tsckpt.tools._rewrite.output import Conversion, write_output
from tsckpt.tools._rewrite.source import SourceSelection
from tsckpt.tools._rewrite.tensors import Rewrite, Transform, transforms_by_name
from tsckpt.tools._runs.steps import last_steps


class _Weights:
    """Tells which values of one source checkpoint are weights."""

    def __init__(self, source: Checkpoint) -> None:
        self.source, self.entries = source, reader_of(source).entries
        self.stored_tree_spec = reader_of(source).read_tree_spec()
        self.tree_spec = self.stored_tree_spec or Branch()
        optimizers = OptimizerFinder(source, self.stored_tree_spec, read_graph_if_present(source))
        self.non_weights = optimizers.non_weights()  # tensor names
        self.arrays = {  # path -> a weight that a pickle holds as a constant, and not as a tensor
            path: node.value
            for path, node in constants_in(self.tree_spec)
            if _is_inexact_array(node.value) and not optimizers.contains_constant(path)
        }


def average(
    sources: Iterable[Path] | Path,
    destination: Path,
    *,
    last: int | None = None,
    format: str | None = None,
    keep_text: bool = False,
    max_shard_bytes: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Write the mean of the float and complex weights of several checkpoints.

    Everything else comes from the last source, including optimizer and scheduler state and Python
    numbers. Sums are computed in higher precision, and each weight keeps its dtype.

    Args:
        sources: The checkpoints to average. They must have the same weights, with the same float
            dtypes and shapes. With `last`, this is one training run's folder.
        destination: The prefix, or the .safetensors, .pt or .npz file, to write.
        last: Average this many of the last steps of the run, leaving out abandoned ones.
        format: "v1", "v2", "safetensors", "pytorch" or "npz". The default follows from the
            extension of `destination`, or else is "v2".
        keep_text: Keep the state's strings, bytes and paths where they would be left out, as in
            `convert`.
        max_shard_bytes: Split V1, V2 or safetensors output into files of at most this size.
        force: Replace `destination` if it exists. It may even be one of the sources.
        progress: A function that is called with `(done_bytes, total_bytes)` as the work advances.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Conversion` that describes what was written.

    Raises:
        CheckpointNotFoundError: A source, or one of its files, is missing.
        DataLossError: A source is damaged.
        InvalidArgumentError: `sources` is empty or is a single path, or their weights do not match.
        UnimplementedError: A tensor has a dtype that tsckpt or the destination does not support.
        FileExistsError: The destination exists, and `force` is not set.

    Example:
        >>> import numpy as np, tsckpt
        >>> tsckpt.save("a", {"w": np.array([1.0, 2.0]), "step": 1})
        >>> tsckpt.save("b", {"w": np.array([3.0, 6.0]), "step": 2})
        >>> _ = tsckpt.tools.average(["a", "b"], "mean")
        >>> tsckpt.load("mean", nested=True)
        {'w': array([2., 4.]), 'step': 2}
    """
    is_one = isinstance(sources, str | bytes | os.PathLike)
    paths: list[Any] = [sources] if is_one else list(sources)  # type: ignore[arg-type]
    if last is not None:
        if len(paths) != 1:
            raise InvalidArgumentError("to average the last steps, give just one run's folder")
        paths = last_steps(paths[0], last, storage_options)
    elif is_one or not paths:
        raise InvalidArgumentError("expected a list of the checkpoints to average")
    output = CheckedDestination(destination, format, max_shard_bytes, force, storage_options)
    with contextlib.ExitStack() as stack:
        inputs = [stack.enter_context(open_checkpoint(path, storage_options)) for path in paths]
        for source in inputs:
            reader_of(source).require_none_missing()
        newest, weights = inputs[-1], list(map(_Weights, inputs))
        _require_known_dtypes(newest)
        non_weights = set().union(*(one.non_weights for one in weights))
        for other in weights[:-1]:
            _require_same_weights(other, weights[-1], non_weights)

        decoded = weights[-1].stored_tree_spec
        selection = SourceSelection(Aliases(newest), NameFilter((), ()), (decoded, []))
        selection.fit_plain_values(output.format, keep_text)
        selection.finalize(copies_opaque=False)
        inexact = (dtype for dtype in dtypes.ALL if dtype.is_inexact)
        means = {one.code: Transform(one, functools.partial(_mean, one)) for one in inexact}
        averaged = (name for name in selection.names if name not in non_weights)
        transforms = transforms_by_name(newest, averaged, means)
        rewrite = Rewrite(inputs, {name: name for name in selection.names}, transforms)
        if selection.tree_spec is not None:
            selection.tree_spec = _average_constants(selection.tree_spec, weights)
        return write_output(selection, rewrite, output, keep_text, _hints.AVERAGE_INTO_V2, progress)


def _require_known_dtypes(source: Checkpoint) -> None:
    reader = reader_of(source)
    for name, entry in reader.entries.items():
        if entry.dtype not in dtypes.BY_CODE:
            reader.dtype(name)  # raises: an unknown dtype may be a float that needs averaging


def _average_constants(tree_spec: Branch, sources: list[_Weights]) -> Branch:
    """Return the tree spec with the mean of each weight that is a constant in it.

    A pickle holds small NumPy arrays that way.
    """

    def averaged(node: TreeSpec, path: str) -> TreeSpec:
        if not isinstance(node, Constant) or path not in sources[-1].arrays:
            return node
        out = np.empty(node.value.size, node.value.dtype)
        blocks = (source.arrays[path].reshape(-1) for source in sources)
        _mean(dtypes.resolve(out.dtype), blocks, out, Scratch())
        return replace(node, value=out.reshape(node.value.shape))

    return map_leaves(tree_spec, averaged) if sources[-1].arrays else tree_spec


@np.errstate(all="ignore")
def _mean(dtype: DType, blocks: Iterator[Array], out: Array, scratch: Scratch) -> None:
    """Write the elementwise mean of the blocks to `out`, summing in a wider dtype."""
    first, count = computable(next(blocks), dtype), 1
    wide = np.result_type(first, np.longdouble if dtype.swap_unit == 8 else np.float64)
    total = scratch.array(len(out), wide)
    total[...] = first
    for block in blocks:
        total += computable(block, dtype)
        count += 1
    parts = total.view(total.real.dtype)  # complex division would put NaN beside an infinity
    parts /= count
    np.copyto(out, total, "unsafe")


def _require_same_weights(one: _Weights, other: _Weights, non_weights: Collection[str]) -> None:
    """Raise unless two sources have the same weights. Tensors in `non_weights` may differ."""
    for has, lacks in (one, other), (other, one):
        # Non-weights may be absent, since optimizer state or a log of losses grows during
        # training. The top-level keys of a state do not change, so those must match.
        top, other_top = has.tree_spec.children, lacks.tree_spec.children
        missing = {
            name
            for name in has.entries.keys() - lacks.entries.keys()
            if name not in non_weights or (name in top and name not in other_top)
        }
        if missing := missing | (has.arrays.keys() - lacks.arrays.keys()):
            raise InvalidArgumentError(
                f"there is no tensor {min(missing)!r}, which {has.source.path} has",
                path=lacks.source.path,
                tensor=min(missing),
                wording=REASON_ONLY,
            )
    for name, (mine, theirs) in _float_signatures(one, other, non_weights):
        if mine != theirs:
            raise _mismatch_error(one, name, f"is {mine}, but {theirs} in {other.source.path}")
    for name, _ in moved_fields(one.tree_spec, other.tree_spec):
        if name not in non_weights:
            reason = f"is another field of its named tuple in {other.source.path}"
            raise _mismatch_error(one, name, reason)
    for name in _sparse_components(other.tree_spec, None):
        is_index = name not in non_weights and not reader_of(other.source).dtype(name).is_inexact
        if is_index and not np.array_equal(one.source[name].read(), other.source[name].read()):
            reason = f"differs in {other.source.path}, so its sparse tensor cannot be averaged"
            raise _mismatch_error(one, name, reason)


def _mismatch_error(weights: _Weights, name: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(reason, path=weights.source.path, tensor=name, wording=AS_SENTENCE)


def _float_signatures(
    one: _Weights, other: _Weights, non_weights: Collection[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each float weight that may not match, and its dtype and shape in both."""
    sources = one.source, other.source
    for name in one.entries:
        if name in non_weights:
            continue
        a, b = one.entries[name], other.entries[name]
        if a.dtype == b.dtype and a.shape == b.shape and a.dtype in dtypes.BY_CODE:
            continue
        if any(reader_of(source).dtype(name).is_inexact for source in sources):
            yield name, [f"{source[name].dtype_name} {source[name].shape}" for source in sources]
    for path in one.arrays:
        yield path, [f"{x.dtype.name} {x.shape}" for x in (one.arrays[path], other.arrays[path])]


def _sparse_components(branch: Branch, path: str | None) -> Iterator[str]:
    """Yield the names of the tensors that make up sparse tensors: their indices and values."""
    if branch.kind in SPARSE_KINDS:
        yield from tensors_in(branch, path)
        return
    for key, child in branch.children.items():
        if isinstance(child, Branch):
            yield from _sparse_components(child, child_name(path, key))


def _is_inexact_array(value: Any) -> bool:
    known = dtypes.from_numpy(value.dtype) if isinstance(value, np.ndarray) else None
    return known is not None and known.is_inexact
