"""Walks the tuples and mappings that a dataset's components come in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tsckpt._values.keys import check_depth, child_name

_T = TypeVar("_T")


class Node(NamedTuple):
    """A container in a tree spec: its class, keys and children, without its values."""

    kind: type[Any]
    keys: Sequence[Any]
    children: Sequence["Node | None"]  # None for a leaf


def flatten(
    value: Any, leaves: list[tuple[str, Any]], name: str | None = None, depth: int = 0
) -> Node | None:
    """Append each leaf and its name to `leaves`, and return the tree spec of the containers.

    As in tf.data, and unlike in `save`, a list is always one tensor and a tuple never is.
    """
    if not isinstance(value, tuple | Mapping):
        leaves.append((name or "", value))
        return None
    check_depth(name or "", depth)
    pairs = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    children = [flatten(child, leaves, child_name(name, key), depth + 1) for key, child in pairs]
    return Node(type(value), [key for key, _ in pairs], children)


def fold(root: Node | None, values: Iterator[_T], combine: Callable[[Node, list[_T]], _T]) -> _T:
    """Rebuild a tree from one value for each leaf, calling `combine` on each node, bottom up."""
    if root is None:
        return next(values)
    return combine(root, [fold(child, values, combine) for child in root.children])
