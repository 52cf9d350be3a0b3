"""Finds and reads a state's plain values: numbers, strings, None and others that are not arrays.

V2 stores most of them as tensors, with a leaf type that says what they were. A pickle has all of
them as constants in its tree spec.
"""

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
from tsckpt._values.building import convert_leaf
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
    """Yield what `leaves_in` does, except array tensors.

    Arrays are most of the nodes, so not building their paths saves much time.
    """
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
    """Return the tree spec with each tensor and constant replaced by `change(node, path)`."""
    children = {
        key: map_leaves(child, change, child_name(parent, key))
        if isinstance(child, Branch)
        else change(child, child_name(parent, key))
        for key, child in branch.children.items()
    }
    return with_children(branch, children)


def plain_value_tensors(root: Branch) -> list[str]:
    """Return the names of the tensors that store a scalar or a list of scalars."""
    return [tensor_name(node, at) for at, node in plain_nodes_in(root) if isinstance(node, Leaf)]


def read_plain(source: Checkpoint, name: str, leaf_type: LeafType) -> Any:
    """Read a tensor, and convert it back to the Python value that it stores."""
    return convert_leaf(source.path, name, leaf_type, source[name].read())


def as_tensor(value: Any) -> tuple[Array, DType] | None:
    """Return the array and dtype that `save` would store for a value, or None if it cannot."""
    try:
        return to_array(value)
    except InvalidArgumentError:
        return None


def is_text(node: TreeSpec, path: str, source: Checkpoint) -> bool:
    """Return whether a node is a string, bytes or a path, or a container with any in it.

    An array of strings that is stored as a tensor, such as a vocabulary, does not count.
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
