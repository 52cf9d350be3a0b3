"""Checks that checkpoints have the same weights, so that their mean has a meaning."""

from collections.abc import Collection, Iterator

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core import dtypes
from tsckpt._core.errors import AS_SENTENCE, REASON_ONLY, InvalidArgumentError
from tsckpt._values.keys import child_name
from tsckpt._values.tree_spec import SPARSE_KINDS, Branch, constants_in, tensors_in
from tsckpt.tools._aliases import graph_if_any
from tsckpt.tools._optimizer import Optimizers
from tsckpt.tools._pairing import moved_fields
from tsckpt.tools._reading import dtype_of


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
