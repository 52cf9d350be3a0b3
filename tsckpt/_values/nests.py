"""The one walker of nests: containers of tensors, whose keys join into the tensors' names."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._values.arrays import SCALAR_TYPES

Escape: TypeAlias = Callable[[str], str]  # is applied to each key before they are joined
IsNode: TypeAlias = Callable[[Any], bool]  # of a value: whether to walk into it

SEQUENCES = (list, tuple)
_T = TypeVar("_T")


class Node(NamedTuple):
    """A container's kind and keys, without its values."""

    kind: type[Any]
    keys: Sequence[Any]
    children: Sequence["Node | None"]  # None for a leaf


class Nest:
    """A nest that has been walked once: its leaves, their names, and the structure around them."""

    def __init__(
        self,
        root: Any,
        is_node: IsNode,
        escape: Escape = str,
        name: str | None = None,
        depth: int = 0,
    ) -> None:
        """A root that lies within another nest has its `name` and `depth` from there."""
        self._is_node, self._escape = is_node, escape
        self.names: list[str] = []
        self.leaves: list[Any] = []
        self.leaf_types: set[type] = set()
        self._containers: list[Any] = []  # from the inside out, as `fold` comes to them
        self.structure = self._visit(root, name, depth)

    def rebuild(self, values: Iterable[Any]) -> Any:
        """New containers of the same kinds, with those values for leaves."""
        containers = iter(self._containers)
        return fold(
            self.structure, iter(values), lambda node, new: _like(next(containers), node.keys, new)
        )

    def _visit(self, value: Any, name: str | None, depth: int) -> Node | None:
        if type(value) is np.ndarray or not self._is_node(value):
            self.names.append(name or "")
            self.leaves.append(value)
            self.leaf_types.add(type(value))
            return None
        check_depth(name or "", depth)
        keys, values = _keys_and_values(value)
        children: list[Node | None] = [None] * len(keys)
        if name is None and self._escape is str and _are_named_arrays(keys, values):
            # The usual case, with no Python for each tensor.
            self.names, self.leaves, self.leaf_types = keys, values, {np.ndarray}
        else:
            for i, child in enumerate(values):
                children[i] = self._visit(child, child_name(name, keys[i], self._escape), depth + 1)
        self._containers.append(value)
        return Node(type(value), keys, children)


def fold(
    structure: Node | None, values: Iterator[_T], combine: Callable[[Node, list[_T]], _T]
) -> _T:
    """Puts a value in each leaf's place, and combines each node's values from the inside out."""
    if structure is None:
        return next(values)
    return combine(structure, [fold(child, values, combine) for child in structure.children])


def is_container(value: Any) -> bool:
    """The usual rule: any mapping, and a list or tuple that is not just one tensor's values."""
    if isinstance(value, SEQUENCES):
        return not is_one_tensor(value)
    return isinstance(value, Mapping)


def is_one_tensor(items: list[Any] | tuple[Any, ...], depth: int = 0) -> bool:
    if depth > MAX_NESTING or hasattr(items, "_fields"):  # a named tuple is a record
        return False
    kinds = {kind for kind in set(map(type, items)) if not issubclass(kind, SCALAR_TYPES)}
    return not kinds or (
        all(issubclass(kind, list | tuple) for kind in kinds)
        and all(is_one_tensor(item, depth + 1) for item in items if type(item) in kinds)
    )


def child_name(parent: str | None, key: Any, escape: Escape) -> str:
    own = escape(key if type(key) is str else key_to_name(key, parent or ""))
    return own if parent is None else f"{parent}/{own}"


def key_to_name(key: Any, parent: str = "") -> str:
    if isinstance(key, str):
        return str.__str__(key)  # the text itself, also of an enum member
    if isinstance(key, bytes):
        return key.decode("utf-8", "surrogateescape")
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return str(int(key))
    place = f" in {parent!r}" if parent else ""
    raise InvalidArgumentError(f"the key {key!r}{place} cannot be a name; use str, bytes or int")


def to_names(keys: Any) -> list[str]:
    """The distinct names for one key or several."""
    several = keys if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [keys]
    return list(dict.fromkeys(map(key_to_name, several)))


def check_depth(name: str, depth: int) -> None:
    """For a container within `depth` others, of which the outermost does not count."""
    if depth - 1 > MAX_NESTING:
        raise InvalidArgumentError(
            f"containers nest more than {MAX_NESTING} deep at {name[:60]!r}; does one hold itself?"
        )


def _keys_and_values(container: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(container, SEQUENCES):
        return list(range(len(container))), list(container)
    if type(container) is dict:
        return list(container), list(container.values())
    pairs = list(container.items())  # a subclass may order or make its keys and values in any way
    return [key for key, _ in pairs], [value for _, value in pairs]


def _are_named_arrays(keys: Sequence[Any], values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {np.ndarray} and set(map(type, keys)) == {str}


def _like(old: Any, keys: Sequence[Any], values: list[Any]) -> Any:
    if isinstance(old, SEQUENCES):
        return type(old)(*values) if hasattr(old, "_fields") else type(old)(values)
    items = dict(zip(keys, values, strict=True))
    if not isinstance(old, dict):
        return items
    new = copy.copy(old)  # keeps a subclass's own state, such as a default factory
    new.update(items)
    return new
