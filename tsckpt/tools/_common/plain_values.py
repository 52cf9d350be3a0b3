"""A state's plain values. V2 stores most as tensors, and a pickle has all in its structure."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._values.arrays import to_array
from tsckpt._values.building import checked_in_leaf_type
from tsckpt._values.keys import child_name
from tsckpt._values.leaf_types import LeafType, is_array_leaf_type
from tsckpt._values.tree_spec import (
    ARRAY,
    Branch,
    Constant,
    Leaf,
    TreeSpec,
    tensor_name,
    with_children,
)

SEQUENCES = (list, tuple, deque)


def leaves_in(branch: Branch, parent: str | None = None) -> Iterator[tuple[str, TreeSpec]]:
    """Yield the path and node of every tensor, constant and empty container."""
    for key, child in branch.children.items():
        if isinstance(child, Branch) and child.children:
            yield from leaves_in(child, child_name(parent, key))
        else:
            yield child_name(parent, key), child


def plain_nodes_in(branch: Branch, parent: str | None = None) -> Iterator[tuple[str, TreeSpec]]:
    """Yield what `leaves_in` does but for the arrays, which are most nodes and need no paths."""
    for key, child in branch.children.items():
        if child is ARRAY or (isinstance(child, Leaf) and is_array_leaf_type(child.leaf_type)):
            continue
        if isinstance(child, Branch) and child.children:
            yield from plain_nodes_in(child, child_name(parent, key))
        else:
            yield child_name(parent, key), child


def map_leaves(
    branch: Branch, change: Callable[[TreeSpec, str], TreeSpec], parent: str | None = None
) -> Branch:
    """Return the structure with `change(node, path)` in place of every tensor and constant."""
    children = {
        key: map_leaves(child, change, child_name(parent, key))
        if isinstance(child, Branch)
        else change(child, child_name(parent, key))
        for key, child in branch.children.items()
    }
    return with_children(branch, children)


def plain_value_tensors(root: Branch) -> dict[str, LeafType]:
    """Return the form of each tensor that stands for a scalar, or a list of scalars."""
    return {
        tensor_name(node, path): node.leaf_type
        for path, node in plain_nodes_in(root)
        if isinstance(node, Leaf)
    }


def read_plain(source: Checkpoint, name: str, leaf_type: LeafType) -> Any:
    """Return the Python value that a tensor stands for."""
    return checked_in_leaf_type(source.path, name, leaf_type, source[name].read())


def as_tensor(value: Any) -> tuple[Array, DType] | None:
    """Return the tensor that `save` would make of a plain value, if it would make one."""
    try:
        return to_array(value)
    except InvalidArgumentError:
        return None


def is_text(node: TreeSpec, path: str, source: Checkpoint) -> bool:
    """Return whether a node is a string, bytes or a path, or a list or a set with any in it.

    An array of strings that is stored as a tensor, such as a vocabulary, is no plain value.
    """
    if isinstance(node, Leaf) and not is_array_leaf_type(node.leaf_type):
        return reader_of(source).entries[tensor_name(node, path)].dtype == STRING.code
    # A constant with any other leaf type is only the name of something, such as a dtype.
    return (
        isinstance(node, Constant) and is_array_leaf_type(node.leaf_type) and _has_text(node.value)
    )


def _has_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUO"
    if isinstance(value, Mapping):
        return any(map(_has_text, value.values()))
    if isinstance(value, (*SEQUENCES, set, frozenset)):
        return any(map(_has_text, value))
    return isinstance(value, str | bytes | bytearray | PurePath)
