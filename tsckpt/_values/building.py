"""Builds new values from a checkpoint's structure alone, with no template."""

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
    return leaf_types.ARRAY


class Builder:
    """Asks a reader for the tensors at a place, and returns what puts the value together.

    `array_leaf_type` maps the form that an array was saved with to the one that is wanted. Without it,
    each array goes back to its framework and device, as far as this process has those.
    """

    def __init__(
        self, reads: ReadQueue, handlers: Registry, array_leaf_type: Callable[[str], str] | None
    ) -> None:
        self.reads, self.handlers, self.array_leaf_type = reads, handlers, array_leaf_type
        self.tied: dict[Hashable, Thunk] = {}  # so that tied weights come back as one tensor

    def new(self, saved: Cursor) -> Thunk:
        """Build all that is saved at a place."""
        node = saved.node
        assert node is not None
        leaf_type = node.kind if isinstance(node, Branch) else self._wanted(node)
        return self.handlers.for_leaf_type(leaf_type).new(self, saved, leaf_type)

    def new_children(self, saved: Cursor, keys: Collection[Any]) -> Thunk:
        """Build the children with those keys, as a dict in the same order."""
        values = self.new_values(saved, keys)
        return lambda: dict(zip(keys, values(), strict=True))

    def new_values(self, saved: Cursor, keys: Collection[Any]) -> Thunk:
        """Build the children with those keys, as a list. Scalars are read in bulk."""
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
        """Build a scalar, or a list of them, from a tensor."""
        convert = functools.partial(checked_in_leaf_type, self.reads.path, name, leaf_type)
        return self.reads.array(name, convert)

    def with_members(self, value: Any, saved: Cursor) -> Any:
        """Return a key or a constant, with a member for each name of an enum's in it."""
        if type(value) is EnumName:
            return self.member(value, saved, value.value)
        if type(value) in (tuple, list, set, frozenset):
            return type(value)(self.with_members(item, saved) for item in value)
        return value

    def with_scalar_members(self, value: Any, leaf_type: LeafType, saved: Cursor) -> Any:
        """Return a scalar or nested lists of them, with members where the form has an enum's."""
        if not isinstance(leaf_type, str):
            items = zip(value, itertools.cycle(leaf_type[1:]))
            return type(value)(self.with_scalar_members(item, own, saved) for item, own in items)
        if not leaf_type.startswith(leaf_types.SCALAR_ENUM):
            return value
        name = EnumName.parse(leaf_type.removeprefix(leaf_types.SCALAR_ENUM))
        return self.member(name, saved, value)

    def with_member_keys(self, children: dict[Any, Any], saved: Cursor) -> dict[Any, Any]:
        if set(map(type, children)) <= {int, str}:
            return children
        return {self.with_members(key, saved): value for key, value in children.items()}

    def member(self, name: EnumName, saved: Cursor, value: Any = None) -> Any:
        """Return an enum's member. With no template to give its class, that is a plain value."""
        return str(name) if value is None else value

    def placeholder(self, constant: Constant, saved: Cursor) -> Any:
        """Return what stands for a function, or for a pickled object that was not run."""
        return None

    def consume(self, names: Iterable[str]) -> None:
        """Note that these saved values have been taken."""

    def _wanted(self, node: Leaf | Constant) -> LeafType:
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
    """Whether a node is a Python scalar that is stored under its own path."""
    return type(node) is Leaf and node in SIMPLE_LEAF_SET


def checked_in_leaf_type(path: str, name: str, leaf_type: LeafType, array: Array) -> Any:
    try:
        return leaf_types.in_leaf_type(array, leaf_type)
    except ValueError as error:
        raise contradiction(path, name, leaf_type, error) from None


def contradiction(path: str, name: str, leaf_type: LeafType, error: object) -> DataLossError:
    """Make the error for a tensor that does not have the form that the structure gives it."""
    reason = f"it is not what the structure says, {leaf_type!r:.100}: {error}"
    return DataLossError(reason, path=path, tensor=name)
