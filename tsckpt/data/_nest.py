"""Walks the tuples and mappings that a dataset's components come in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tsckpt._values.keys import check_depth, child_name

_T = TypeVar("_T")


class Node(NamedTuple):
    """A container's class and keys, without its values."""

    kind: type[Any]
    keys: Sequence[Any]
    children: Sequence["Node | None"]  # None for a leaf


def flatten(
    value: Any, leaves: list[tuple[str, Any]], name: str | None = None, depth: int = 0
) -> Node | None:
    """Append each leaf and its name to `leaves`, and return the containers around them.

    Unlike in `save`, and as in tf.data, a list is one tensor, and a tuple never is.
    """
    if not isinstance(value, tuple | Mapping):
        leaves.append((name or "", value))
        return None
    check_depth(name or "", depth)
    pairs = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    children = [flatten(child, leaves, child_name(name, key), depth + 1) for key, child in pairs]
    return Node(type(value), [key for key, _ in pairs], children)


def fold(root: Node | None, values: Iterator[_T], combine: Callable[[Node, list[_T]], _T]) -> _T:
    """Put a value in each leaf's place, and combine each node's values from the inside out."""
    if root is None:
        return next(values)
    return combine(root, [fold(child, values, combine) for child in root.children])
