"""The one walker of nests: containers within containers, whose keys join into the leaves' names."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._values.containers import WRAPPER, Container
from tsckpt._values.keys import Escape, child_name

Opener: TypeAlias = Callable[[Any], Container | None]  # says which values to walk into

_T = TypeVar("_T")


class Node(NamedTuple):
    """A container's class and keys, without its values."""

    kind: type[Any]
    keys: Sequence[Any]
    children: Sequence["Node | None"]  # None for a leaf


class Visit(NamedTuple):
    """A container that the walk came to."""

    name: str | None  # None for the root
    value: Any
    container: Container


class Nest:
    """A nest that has been walked once: its leaves, their names, and the containers around them."""

    def __init__(
        self,
        root: Any,
        opener: Opener,
        escape: Escape = str,
        name: str | None = None,
        depth: int = 0,
    ) -> None:
        """A root that lies within another nest has its `name` and `depth` from there."""
        self._opener, self._escape = opener, escape
        self.names: list[str] = []
        self.leaves: list[Any] = []
        self.leaf_types: set[type] = set()
        self.visits: list[Visit] = []  # from the inside out, as `fold` comes to them
        self.has_unnamed_leaf = False  # the root is one, or only wraps one
        self.root = self._visit(root, name, depth)

    def fold(self, values: Iterable[_T], combine: Callable[[Visit, list[_T]], _T]) -> _T:
        visits = iter(self.visits)
        return fold(self.root, iter(values), lambda _, inner: combine(next(visits), inner))

    def rebuild(self, values: Iterable[Any]) -> Any:
        """New containers of the same kinds, with those values for leaves."""
        wrappers: dict[int, Any] = {}  # one that lies in two places is still one afterwards

        def combine(visit: Visit, inner: list[Any]) -> Any:
            new = visit.container.rebuild(inner)
            is_wrapper = visit.container.kind == WRAPPER
            return wrappers.setdefault(id(visit.value), new) if is_wrapper else new

        return self.fold(values, combine)

    def _visit(self, value: Any, name: str | None, depth: int) -> Node | None:
        if type(value) is np.ndarray or (container := self._opener(value)) is None:
            self.has_unnamed_leaf |= name is None
            self.names.append(name or "")
            self.leaves.append(value)
            self.leaf_types.add(type(value))
            return None
        check_depth(name or "", depth)
        keys, values = container.keys, container.values
        children: list[Node | None] = [None] * len(keys)
        if container.kind == WRAPPER:
            children[0] = self._visit(values[0], name, depth + 1)
        elif name is None and self._escape is str and _are_named_arrays(keys, values):
            # The usual case, with no Python for each tensor.
            self.names, self.leaves, self.leaf_types = list(keys), values, {np.ndarray}
        else:
            for i, child in enumerate(values):
                children[i] = self._visit(child, child_name(name, keys[i], self._escape), depth + 1)
        self.visits.append(Visit(name, value, container))
        return Node(type(value), keys, children)


def fold(root: Node | None, values: Iterator[_T], combine: Callable[[Node, list[_T]], _T]) -> _T:
    """Puts a value in each leaf's place, and combines each node's values from the inside out."""
    if root is None:
        return next(values)
    if not any(root.children):  # the usual case, with no Python for each tensor
        return combine(root, list(itertools.islice(values, len(root.children))))
    return combine(root, [fold(child, values, combine) for child in root.children])


def check_depth(name: str, depth: int) -> None:
    """For a container within `depth` others, of which the outermost does not count."""
    if depth - 1 > MAX_NESTING:
        raise InvalidArgumentError(
            f"containers nest more than {MAX_NESTING} deep at {name[:60]!r}; does one hold itself?"
        )


def _are_named_arrays(keys: Sequence[Any], values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {np.ndarray} and set(map(type, keys)) == {str}
