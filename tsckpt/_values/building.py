"""Builds new values from a checkpoint's tree spec alone, with no template."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tsckpt._core.errors import DataLossError
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.keys import EnumName, child_names
from tsckpt._values.leaf_types import LeafType
from tsckpt._values.read_queue import ReadQueue, Thunk
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import (
    ARRAY,
    NONE,
    SIMPLE_LEAF_SET,
    Branch,
    Constant,
    Leaf,
    distinct_leaves,
)

if TYPE_CHECKING:
    from tsckpt._values.handlers.base import Registry

_LEAF_TYPE = operator.attrgetter("leaf_type")


def as_numpy(leaf_type: str) -> str:
    """Map any array's leaf type to NumPy's. Pass this as a `Builder`'s `array_leaf_type`."""
    return leaf_types.ARRAY


class Builder:
    """Queues the reads for a saved value, and returns a thunk that assembles the value.

    `array_leaf_type` maps the leaf type that an array was saved with to the one that is wanted. If
    it is None, each array returns to its framework and device, where this process has them.
    """

    def __init__(
        self, reads: ReadQueue, handlers: Registry, array_leaf_type: Callable[[str], str] | None
    ) -> None:
        self.reads, self.handlers, self.array_leaf_type = reads, handlers, array_leaf_type
        self.tied: dict[Hashable, Thunk] = {}  # so that tied weights come back as one tensor

    def new(self, saved: Cursor) -> Thunk:
        """Plan the whole value that is saved at a cursor."""
        node = saved.node
        assert node is not None
        leaf_type = node.kind if isinstance(node, Branch) else self._wanted(node)
        return self.handlers.for_leaf_type(leaf_type).new(self, saved, leaf_type)

    def new_children(self, saved: Cursor, keys: Collection[Any]) -> Thunk:
        """Plan a dict of the children at `keys`, in that order."""
        values = self.new_values(saved, keys)
        return lambda: dict(zip(keys, values(), strict=True))

    def new_values(self, saved: Cursor, keys: Collection[Any]) -> Thunk:
        """Plan a list of the children at `keys`. Scalars are read in bulk."""
        children = saved.as_branch.children
        nodes = list(children.values() if keys is children else map(children.__getitem__, keys))
        if (leaves := distinct_leaves(nodes)) and leaves <= SIMPLE_LEAF_SET:
            tags = list(map(_LEAF_TYPE, nodes if len(leaves) > 1 else leaves))
            return self._scalars(child_names(saved.prefix, keys), tags)
        if leaves == {ARRAY} and self._wanted(ARRAY) == leaf_types.ARRAY:
            self.consume(names := child_names(saved.prefix, keys))
            arrays = list(map(self.reads.array, names))
            return lambda: [array() for array in arrays]
        simple, others = [], {}
        for key, node in zip(keys, nodes, strict=True):
            if is_simple_leaf(node):
                simple.append(key)
            elif node is not NONE:
                others[key] = self.new(saved.exact_child(key))
        scalars = self.new_children(saved, simple) if simple else dict
        return lambda: list(
            map((scalars() | {key: new() for key, new in others.items()}).get, keys)
        )

    def scalar(self, name: str, leaf_type: LeafType) -> Thunk:
        """Plan a scalar, or nested lists of scalars, from one tensor."""
        convert = functools.partial(convert_leaf, self.reads.path, name, leaf_type)
        return self.reads.array(name, convert)

    def with_members(self, value: Any, saved: Cursor) -> Any:
        """Return a key or a constant with each `EnumName` in it resolved by `member`."""
        if type(value) is EnumName:
            return self.member(value, saved, value.value)
        if type(value) in (tuple, list, set, frozenset):
            return type(value)(self.with_members(item, saved) for item in value)
        return value

    def with_scalar_members(self, value: Any, leaf_type: LeafType, saved: Cursor) -> Any:
        """Return a scalar or nested lists, with enum members where the leaf type has them."""
        if not isinstance(leaf_type, str):
            items = zip(value, itertools.cycle(leaf_type[1:]))
            return type(value)(self.with_scalar_members(item, own, saved) for item, own in items)
        if not leaf_type.startswith(leaf_types.SCALAR_ENUM):
            return value
        name = EnumName.parse(leaf_type.removeprefix(leaf_types.SCALAR_ENUM))
        return self.member(name, saved, value)

    def with_member_keys(self, children: dict[Any, Any], saved: Cursor) -> dict[Any, Any]:
        """Return a dict with the enum names in its keys resolved by `member`."""
        if set(map(type, children)) <= {int, str}:
            return children
        return {self.with_members(key, saved): value for key, value in children.items()}

    def member(self, name: EnumName, saved: Cursor, value: Any = None) -> Any:
        """Resolve a saved enum member.

        With no template to supply the class, return a plain value.
        """
        return str(name) if value is None else value

    def placeholder(self, constant: Constant, saved: Cursor) -> Any:
        """Return the stand-in for a function, or for a pickled object that was not unpickled."""
        return None

    def consume(self, names: Iterable[str]) -> None:
        """Mark saved values as used. Only a restore into a template keeps track of that."""

    def _wanted(self, node: Leaf | Constant) -> LeafType:
        """Return the leaf type to build a node as, which selects its handler."""
        if not leaf_types.is_array_leaf_type(node.leaf_type):
            return node.leaf_type
        if isinstance(node, Constant) and not isinstance(node.value, np.ndarray):
            return leaf_types.CONSTANT
        return self.array_leaf_type(str(node.leaf_type)) if self.array_leaf_type else node.leaf_type

    def _scalars(self, names: list[str], tags: list[str]) -> Thunk:
        self.consume(names)
        values, path = self.reads.scalars(names), self.reads.path

        def convert() -> list[Any]:
            try:
                return leaf_types.python_values(values(), tags)
            except ValueError as error:
                raise contradiction(path, names[0], tags[0], error) from None

        return convert


def is_simple_leaf(node: Any) -> bool:
    """Return whether a node is a Python scalar that is stored under its own path."""
    return type(node) is Leaf and node in SIMPLE_LEAF_SET


def convert_leaf(path: str, name: str, leaf_type: LeafType, array: Array) -> Any:
    """Convert an array to its leaf type, or raise `DataLossError` if it does not fit."""
    try:
        return leaf_types.in_leaf_type(array, leaf_type)
    except ValueError as error:
        raise contradiction(path, name, leaf_type, error) from None


def contradiction(path: str, name: str, leaf_type: LeafType, error: object) -> DataLossError:
    """Return the error for a tensor that does not fit its leaf type in the tree spec."""
    reason = f"it is not what the structure says, {leaf_type!r:.100}: {error}"
    return DataLossError(reason, path=path, tensor=name)
