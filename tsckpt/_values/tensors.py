"""What a caller gives to be saved, as named tensors. Those that are made on demand stay so."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.arrays import SCALAR_TYPES, Piece
from tsckpt._values.nests import SEQUENCES, Escape, Nest, check_depth, child_name, is_container


class Tensors:
    """The (name, tensor) pairs in a mapping, or in an iterable of (name, value) pairs.

    Dicts, lists and tuples are in memory, and are walked at once. Any other mapping or iterable may
    load each value as it is asked for, so it is asked for one at a time.
    """

    def __init__(self, given: Any, escape: Escape = str) -> None:
        is_iterable = isinstance(given, Iterable) and not hasattr(given, "__array__")
        if isinstance(given, str | bytes) or not is_iterable:
            raise InvalidArgumentError(
                f"expected a mapping or (name, value) pairs, got {type(given).__name__}"
            )
        self._given, self._escape = given, escape
        self._nest = Nest(given, _is_held_container, escape) if _is_held_dict(given) else None

    @functools.cached_property
    def in_memory(self) -> list[Any] | None:
        """All the tensors, if they exist already, so that holding on to them costs nothing."""
        if self._nest is None:
            return None
        leaves, kinds = self._nest.leaves, self._nest.leaf_types
        if any(issubclass(kind, Piece) for kind in kinds):
            kinds = {type(leaf.array if isinstance(leaf, Piece) else leaf) for leaf in leaves}
        return leaves if all(map(_holds_its_elements, kinds)) else None

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._nest is None:
            pairs = self._given.items() if isinstance(self._given, Mapping) else self._given
            return self._one_at_a_time(pairs, None, depth=1)
        if self.in_memory is not None:
            return zip(self._nest.names, self._nest.leaves, strict=True)
        return self._with_mappings_opened(self._nest, depth=1)

    def _one_at_a_time(
        self, pairs: Iterable[Any], parent: str | None, depth: int
    ) -> Iterator[tuple[str, Any]]:
        for pair in pairs:
            if not isinstance(pair, SEQUENCES) or len(pair) != 2:
                kind = type(pair).__name__
                raise InvalidArgumentError(f"expected a (name, value) pair, got {kind}")
            name = child_name(parent, pair[0], self._escape)
            if type(pair[1]) is np.ndarray:  # there is nothing to walk
                yield name, pair[1]
            else:
                yield from self._with_mappings_opened(
                    Nest(pair[1], _is_held_container, self._escape, name, depth), depth
                )
            del pair  # so that the next need not fit in memory beside this one

    def _with_mappings_opened(self, nest: Nest, depth: int) -> Iterator[tuple[str, Any]]:
        for name, leaf in zip(nest.names, nest.leaves, strict=True):
            if not isinstance(leaf, Mapping):
                yield name, leaf
            else:
                check_depth(name, depth)
                yield from self._one_at_a_time(leaf.items(), name, depth + 1)


class HeldTensors(Tensors):
    """Named tensors that are all in memory. Unlike in a dict, a name may have several pieces."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        self._pairs, self.in_memory = pairs, [tensor for _, tensor in pairs]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._pairs)


def _is_held_dict(value: Any) -> bool:
    """A subclass with an `items` of its own may make its values on demand."""
    return isinstance(value, dict) and type(value).items in (dict.items, OrderedDict.items)


def _is_held_container(value: Any) -> bool:
    return _is_held_dict(value) or (isinstance(value, SEQUENCES) and is_container(value))


def _holds_its_elements(kind: type) -> bool:
    return issubclass(kind, (*SCALAR_TYPES, list, tuple)) or hasattr(kind, "__dlpack__")
