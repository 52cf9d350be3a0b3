"""Nested containers to and from flat tensor names."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._values.arrays import SCALAR_TYPES, Piece

_SEQUENCES = (tuple, list)

Escape = Callable[[str], str]  # is applied to each key before they are joined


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


def flatten(tensors: Any, escape: Escape = str) -> Iterator[tuple[str, Any]]:
    """The tensors in a mapping or in an iterable of pairs, holding only one at a time."""
    is_list_of_pairs = isinstance(tensors, Iterable) and not hasattr(tensors, "__array__")
    if isinstance(tensors, str | bytes) or not is_list_of_pairs:
        raise InvalidArgumentError(
            f"expected a mapping or (name, value) pairs, got {type(tensors).__name__}"
        )
    if escape is str and _is_flat(tensors):
        pairs: Iterable[tuple[str, Any]] = tensors.items()
        return iter(pairs)  # the usual case, with no Python for each tensor
    return _flatten_pairs(tensors.items() if isinstance(tensors, Mapping) else tensors, escape)


def _is_flat(node: Any) -> bool:
    if type(node) is not dict:
        return False
    return set(map(type, node.values())) == {np.ndarray} and set(map(type, node)) == {str}


def _flatten_pairs(pairs: Iterable[Any], escape: Escape) -> Iterator[tuple[str, Any]]:
    for pair in pairs:
        if not isinstance(pair, _SEQUENCES) or len(pair) != 2:
            raise InvalidArgumentError(f"expected a (name, value) pair, got {type(pair).__name__}")
        yield from leaves(escape(key_to_name(pair[0])), pair[1], escape)
        del pair


def leaves(name: str, node: Any, escape: Escape, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors in `node`, which is called `name`, with their full names."""
    children = _children(name, node, depth)
    if children is None:
        yield name, node
    else:
        for key, child in children:
            yield from leaves(f"{name}/{escape(key_to_name(key, name))}", child, escape, depth + 1)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, escape: Escape = str) -> Any:
    """A tree of the same containers that holds `function(name, leaf)` in place of each leaf."""

    def rebuild(name: str, node: Any, depth: int) -> Any:
        children = _children(name, node, depth)
        if children is None:
            return function(name, node)
        prefix = f"{name}/" if depth else ""
        items = {
            key: rebuild(prefix + escape(key_to_name(key)), old, depth + 1) for key, old in children
        }
        return _same_container(node, items)

    if _children("", tree, 0) is None:
        raise InvalidArgumentError(f"expected a mapping of tensors, got {type(tree).__name__}")
    return rebuild("", tree, 0)


def is_in_memory(node: Any, depth: int = 0) -> bool:
    """Whether all tensors exist already, so that holding on to them costs nothing."""
    if isinstance(node, Mapping) and not isinstance(node, dict):
        return False
    children = _children("", node, depth)
    if children is not None:
        return all(is_in_memory(child, depth + 1) for _, child in children)
    value = node.array if isinstance(node, Piece) else node
    return isinstance(value, (*SCALAR_TYPES, list, tuple)) or hasattr(value, "__dlpack__")


def _children(name: str, node: Any, depth: int) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a container; None for a tensor."""
    if type(node) is np.ndarray:
        return None
    if depth > MAX_NESTING:
        raise InvalidArgumentError(
            f"containers nest more than {MAX_NESTING} deep at {name[:60]!r}; does one hold itself?"
        )
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple) and not is_one_tensor(node, depth):
        return enumerate(node)
    return None


def is_one_tensor(items: list[Any] | tuple[Any, ...], depth: int = 0) -> bool:
    if depth > MAX_NESTING or hasattr(items, "_fields"):  # a named tuple is a record
        return False
    kinds = {kind for kind in set(map(type, items)) if not issubclass(kind, SCALAR_TYPES)}
    return not kinds or (
        all(issubclass(kind, list | tuple) for kind in kinds)
        and all(is_one_tensor(item, depth + 1) for item in items if type(item) in kinds)
    )


def _same_container(old: Any, items: dict[Any, Any]) -> Any:
    if isinstance(old, dict):
        new = copy.copy(old)  # keeps a subclass's own state, such as a default factory
        new.update(items)
        return new
    if isinstance(old, Mapping):
        return items
    return type(old)(*items.values()) if hasattr(old, "_fields") else type(old)(items.values())
