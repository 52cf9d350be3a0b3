"""Pairs up the values of two checkpoints, even if their formats name and store them differently.

For example, DCP's "model.w" is V2's "model/w". A list of numbers may be one tensor in one
checkpoint, and a separate value for each item in the other.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._formats.registry import format_of
from tsckpt._values import leaf_types
from tsckpt._values.keys import child_name
from tsckpt._values.leaf_types import LeafType, is_array_leaf_type
from tsckpt._values.tree_spec import SEQUENCE_KINDS, Branch, Constant, Leaf, TreeSpec, tensor_name
from tsckpt.tools._common.names import Aliases
from tsckpt.tools._common.plain_values import (
    SEQUENCES,
    as_tensor,
    leaves_in,
    plain_nodes_in,
    read_plain,
)

_MAX_SPLIT_ELEMENTS = 1 << 20  # a larger tensor is not split to compare it with plain values


class NamedValue(NamedTuple):
    """A tensor, a plain value, or an item within either, with its names."""

    name: str  # the name to report
    path: str  # its keys in the state, joined with "/"
    value: Any  # for a whole tensor, a `StoredTensor`
    origin: str  # the name, before any renaming, of the tensor or constant that holds it
    leaf_type: LeafType = leaf_types.ARRAY  # only meaningful for a tensor

    def read_if_plain(self, source: Checkpoint) -> Any:
        """Return the value. If it is a tensor that stores a plain value, read that value."""
        if isinstance(self.value, StoredTensor) and not is_array_leaf_type(self.leaf_type):
            return read_plain(source, self.origin, self.leaf_type)
        return self.value


class CheckpointValues:
    """The values of one checkpoint: its tensors, and the constants in its tree spec."""

    def __init__(self, source: Checkpoint) -> None:
        self.source, self.aliases = source, Aliases(source)
        self.constants: dict[str, Any] = {}  # path -> value
        self.tree_spec = reader_of(source).read_tree_spec() or Branch()
        for path, node in plain_nodes_in(self.tree_spec):
            if isinstance(node, Constant):
                self._add_constant(path, node.value if is_array_leaf_type(node.leaf_type) else node)
            elif isinstance(node, Branch) and node.kind in SEQUENCE_KINDS:
                self._add_constant(path, [])  # an empty dict does not count, as DCP drops those

    @functools.cached_property
    def _leaves(self) -> dict[str, tuple[str, LeafType]]:
        """The path and the leaf type of each tensor, by name."""
        leaves = ((path, one) for path, one in leaves_in(self.tree_spec) if isinstance(one, Leaf))
        return {tensor_name(leaf, path): (path, leaf.leaf_type) for path, leaf in leaves}

    def items(self, new_names: Mapping[str, str], view: Checkpoint) -> Iterator[NamedValue]:
        """Yield the values in `new_names`, under their new names.

        Tensors come from `view`, which is the checkpoint or a transposed view of it.
        """
        for name, new in new_names.items():
            if name in self.constants:
                yield NamedValue(new, new, self.constants[name], name)
            else:
                path, leaf_type = self._leaves.get(name, (name, leaf_types.ARRAY))
                yield NamedValue(new, path if new == name else new, view[name], name, leaf_type)

    def names_of(self, item: NamedValue | None) -> tuple[str, ...]:
        """Return every name by which a glob may select the item."""
        if item is None:
            return ()
        dotted = item.path.replace("/", ".")  # its name in a format that joins keys with dots
        return item.name, item.path, dotted, *self.aliases.names_of(item.origin)

    def _add_constant(self, path: str, value: Any) -> None:
        while path in self.constants or path in self.source:  # the keys 1 and "1" collide
            path += "~"
        self.constants[path] = value


def moved_fields(
    one: TreeSpec, other: TreeSpec | None, path: str | None = None, new_path: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yield the old and the new name of each value whose named-tuple field changed position.

    A named tuple's items are named by position, so reordering its fields renames them.
    """
    if not isinstance(one, Branch):
        if path != new_path:
            yield _name_of(one, path), _name_of(other, new_path)
        return
    counterpart = other if isinstance(other, Branch) else Branch()
    new_keys = dict(zip(counterpart.fields or (), counterpart.children, strict=False))
    for key, child in one.children.items():
        new_key = new_keys.get(one.fields[key], one.fields[key]) if one.fields and new_keys else key
        if isinstance(child, Branch) or (path, key) != (new_path, new_key):
            paths = child_name(path, key), child_name(new_path, new_key)
            yield from moved_fields(child, counterpart.children.get(new_key), *paths)


def _name_of(node: TreeSpec | None, path: str | None) -> str:
    return tensor_name(node, path) if isinstance(node, Leaf) else path or ""


class Pairing:
    """Pairs the values of two checkpoints by path, into `pairs`, `removed` and `added`.

    If one side has a container or an array where the other has separate items, it is split into its
    items, and those are paired in turn.
    """

    def __init__(
        self, old: Checkpoint, new: Checkpoint, first: list[NamedValue], second: list[NamedValue]
    ) -> None:
        self.pairs: list[tuple[NamedValue, NamedValue]] = []
        self.removed, self.added = first, second
        separators = {format_of(reader_of(one)).separator for one in (old, new)}
        self._separator = min(separators - {"/"}, default="/")
        while self.removed and self.added:
            self._match(old, new)
            removed = self._split_containers(old, self.removed, self.added)
            added = self._split_containers(new, self.added, self.removed)
            if removed is self.removed and added is self.added:
                break
            self.removed, self.added = removed, added

    def _key(self, item: NamedValue) -> str:
        """Return the item's path, with a separator that makes both formats agree."""
        return item.path.replace("/", self._separator)

    def _match(self, old: Checkpoint, new: Checkpoint) -> None:
        """Move the items with equal keys from `removed` and `added` to `pairs`."""
        positions = {self._key(item): i for i, item in enumerate(self.added)}
        paired, removed, added = set(), [], []
        for item in self.removed:
            if (i := positions.pop(self._key(item), None)) is None:
                removed.append(item)
                continue
            paired.add(i)
            other = self.added[i]
            is_mixed = _is_mixed(item.value) or _is_mixed(other.value)
            parts = (
                (_children_of(old, item), _children_of(new, other)) if is_mixed else (None, None)
            )
            if parts[0] is None or parts[1] is None:
                self.pairs.append((item, other))
            else:
                inner = Pairing(old, new, parts[0], parts[1])
                self.pairs += inner.pairs
                removed += inner.removed
                added += inner.added
        self.removed = removed
        self.added = [item for i, item in enumerate(self.added) if i not in paired] + added

    def _split_containers(
        self, source: Checkpoint, items: list[NamedValue], others: list[NamedValue]
    ) -> list[NamedValue]:
        """Replace each item that is an ancestor of one of `others` with its children.

        An array is split only to meet plain values. If nothing is split, this returns `items`
        itself.
        """
        plain = [one for one in others if not _is_array(one)]
        ancestors = {key for one in others for key in self._ancestor_keys(one)}
        plain_ancestors = {key for one in plain for key in self._ancestor_keys(one)}
        result, has_changed = [], False
        for item in items:
            is_split = self._key(item) in (plain_ancestors if _is_array(item) else ancestors)
            parts = _children_of(source, item) if is_split else None
            result += [item] if parts is None else parts
            has_changed |= parts is not None
        return result if has_changed else items

    def _ancestor_keys(self, item: NamedValue) -> Iterator[str]:
        key, end = self._key(item), -1
        while (end := key.find(self._separator, end + 1)) >= 0:
            yield key[:end]


def _children_of(source: Checkpoint, item: NamedValue) -> list[NamedValue] | None:
    """Return the items of a container or the rows of an array, and None for anything else."""
    value = item.read_if_plain(source)
    if isinstance(value, StoredTensor) and value.ndim and value.size <= _MAX_SPLIT_ELEMENTS:
        value = value.read()
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, SEQUENCES) or (isinstance(value, np.ndarray) and value.ndim):
        pairs = list(enumerate(value))
    else:
        return None
    return [
        NamedValue(child_name(item.name, key), child_name(item.path, key), part, item.origin)
        for key, part in pairs
    ]


def _is_mixed(value: Any) -> bool:
    """Return whether a value is a container that no tensor could hold, such as `[1, "a"]`."""
    return isinstance(value, Mapping) or (
        isinstance(value, SEQUENCES) and not as_tensor(list(value))
    )


def _is_array(item: NamedValue) -> bool:
    return isinstance(item.value, StoredTensor) and is_array_leaf_type(item.leaf_type)
