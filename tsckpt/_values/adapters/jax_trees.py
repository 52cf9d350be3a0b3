"""The classes that are registered as nodes of JAX's trees."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class TreeNode(NamedTuple):
    """A node's children. What JAX calls static is no part of them, and stays as it is."""

    keys: list[Any]
    values: list[Any]
    rebuild: Callable[[list[Any]], Any]


def open_node(value: Any) -> TreeNode | None:
    trees = sys.modules.get("jax.tree_util")
    if trees is None or trees.all_leaves([value]):
        return None
    children, definition = trees.tree_flatten_with_path(value, lambda child: child is not value)
    entries = [entry for (entry,), _ in children]
    if isinstance(value, Mapping) and not all(isinstance(one, trees.DictKey) for one in entries):
        return None  # its own keys make better names than positions do
    return TreeNode(list(map(_key_of, entries)), [c for _, c in children], definition.unflatten)


def is_variable(value: Any) -> bool:
    """One of Flax's NNX, which passes for an array only while it holds one."""
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _key_of(entry: Any) -> Any:
    """A class may register keys of any type, though JAX has four of its own."""
    field = next((name for name in ("name", "key", "idx") if hasattr(entry, name)), None)
    return getattr(entry, field) if field else str(entry)
