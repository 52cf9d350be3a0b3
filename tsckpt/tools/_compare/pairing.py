"""Pairs up the values of two checkpoints, however their formats name and store them."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._formats.registry import format_of
from tsckpt._values import leaf_types
from tsckpt._values.keys import child_name
from tsckpt._values.tree_spec import SEQUENCE_KINDS, Branch, Constant, Leaf, TreeSpec, tensor_name
from tsckpt.tools._common.plain_values import (
    SEQUENCES,
    as_tensor,
    leaves_in,
    plain_nodes_in,
    read_plain,
)

_MAX_SPLIT_ELEMENTS = 1 << 20  # of a tensor that is compared with separate plain values


class Item(NamedTuple):
    """A tensor, a plain value, or an item within either."""

    name: str  # as it is reported
    path: str  # the keys on the way to it, joined with "/"
    value: Any  # for a whole tensor, a `StoredTensor`
    origin: str  # the name, before any renaming, of the tensor or constant that holds it
    leaf_type: leaf_types.LeafType = leaf_types.ARRAY  # of a tensor

    def plain(self, source: Checkpoint) -> Any:
        """Return the value, having read it if it is a tensor that stands for a plain one."""
        if isinstance(self.value, StoredTensor) and not leaf_types.is_array_leaf_type(
            self.leaf_type
        ):
            return read_plain(source, self.origin, self.leaf_type)
        return self.value


class Side:
    """The values of one checkpoint. Its structure may say what it has beside its tensors."""

    def __init__(self, source: Checkpoint) -> None:
        self.source = source
        self.constants: dict[str, Any] = {}  # by path
        self.tree_spec = reader_of(source).read_tree_spec() or Branch()
        for path, node in plain_nodes_in(self.tree_spec):
            if isinstance(node, Constant):
                self._add(
                    path, node.value if leaf_types.is_array_leaf_type(node.leaf_type) else node
                )
            elif isinstance(node, Branch) and node.kind in SEQUENCE_KINDS:
                self._add(path, [])  # an empty dict does not count, as DCP drops those

    @functools.cached_property
    def _leaves(self) -> dict[str, tuple[str, leaf_types.LeafType]]:
        """The path and the form of each tensor."""
        leaves = ((path, one) for path, one in leaves_in(self.tree_spec) if isinstance(one, Leaf))
        return {tensor_name(leaf, path): (path, leaf.leaf_type) for path, leaf in leaves}

    def items(self, new_names: Mapping[str, str], shown: Checkpoint) -> Iterator[Item]:
        """Yield those in `new_names`. The tensors are from `shown`, which may transpose some."""
        for name, new in new_names.items():
            if name in self.constants:
                yield Item(new, new, self.constants[name], name)
            else:
                path, leaf_type = self._leaves.get(name, (name, leaf_types.ARRAY))
                yield Item(new, path if new == name else new, shown[name], name, leaf_type)

    def _add(self, path: str, value: Any) -> None:
        while path in self.constants or path in self.source:  # as with the keys 1 and "1"
            path += "~"
        self.constants[path] = value


def moved_fields(
    one: TreeSpec, other: TreeSpec | None, path: str | None = None, new_path: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yield both names of each value whose field has moved in the other's named tuple."""
    if not isinstance(one, Branch):
        if path != new_path:
            yield _name_of(one, path), _name_of(other, new_path)
        return
    twin = other if isinstance(other, Branch) else Branch()
    places = dict(zip(twin.fields or (), twin.children, strict=False))
    for key, child in one.children.items():
        new_key = places.get(one.fields[key], one.fields[key]) if one.fields and places else key
        if isinstance(child, Branch) or (path, key) != (new_path, new_key):
            paths = child_name(path, key), child_name(new_path, new_key)
            yield from moved_fields(child, twin.children.get(new_key), *paths)


def _name_of(node: TreeSpec | None, path: str | None) -> str:
    return tensor_name(node, path) if isinstance(node, Leaf) else path or ""


class Pairing:
    """Pairs items by their paths, and splits a list where the other side has its items apart."""

    def __init__(
        self, old: Checkpoint, new: Checkpoint, first: list[Item], second: list[Item]
    ) -> None:
        self.pairs: list[tuple[Item, Item]] = []
        self.removed, self.added = first, second
        separators = {format_of(reader_of(one)).separator for one in (old, new)}
        self._separator = min(separators - {"/"}, default="/")
        while self.removed and self.added:
            self._match(old, new)
            removed = self._split(old, self.removed, self.added)
            added = self._split(new, self.added, self.removed)
            if removed is self.removed and added is self.added:
                break
            self.removed, self.added = removed, added

    def _key(self, item: Item) -> str:
        return item.path.replace("/", self._separator)

    def _match(self, old: Checkpoint, new: Checkpoint) -> None:
        positions = {self._key(item): i for i, item in enumerate(self.added)}
        paired, removed, added = set(), [], []
        for item in self.removed:
            if (i := positions.pop(self._key(item), None)) is None:
                removed.append(item)
                continue
            paired.add(i)
            other = self.added[i]
            is_mixed = _is_mixed(item.value) or _is_mixed(other.value)
            parts = (_parts_of(old, item), _parts_of(new, other)) if is_mixed else (None, None)
            if parts[0] is None or parts[1] is None:
                self.pairs.append((item, other))
            else:
                inner = Pairing(old, new, parts[0], parts[1])
                self.pairs += inner.pairs
                removed += inner.removed
                added += inner.added
        self.removed = removed
        self.added = [item for i, item in enumerate(self.added) if i not in paired] + added

    def _split(self, source: Checkpoint, items: list[Item], others: list[Item]) -> list[Item]:
        """Split those items that others lie within. Return the same list if there are none."""
        plain = [one for one in others if not _is_array(one)]
        scopes = {scope for one in others for scope in self._scopes_of(one)}
        plain_scopes = {scope for one in plain for scope in self._scopes_of(one)}
        result, has_changed = [], False
        for item in items:
            is_split = self._key(item) in (plain_scopes if _is_array(item) else scopes)
            parts = _parts_of(source, item) if is_split else None
            result += [item] if parts is None else parts
            has_changed |= parts is not None
        return result if has_changed else items

    def _scopes_of(self, item: Item) -> Iterator[str]:
        key, end = self._key(item), -1
        while (end := key.find(self._separator, end + 1)) >= 0:
            yield key[:end]


def _parts_of(source: Checkpoint, item: Item) -> list[Item] | None:
    """Return the items in a container or the rows of an array, and None for anything else."""
    value = item.plain(source)
    if isinstance(value, StoredTensor) and value.ndim and value.size <= _MAX_SPLIT_ELEMENTS:
        value = value.read()
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, SEQUENCES) or (isinstance(value, np.ndarray) and value.ndim):
        pairs = list(enumerate(value))
    else:
        return None
    return [
        Item(child_name(item.name, key), child_name(item.path, key), part, item.origin)
        for key, part in pairs
    ]


def _is_mixed(value: Any) -> bool:
    """Return whether it is a container that no one tensor could hold, such as `[1, "a"]`."""
    return isinstance(value, Mapping) or (
        isinstance(value, SEQUENCES) and not as_tensor(list(value))
    )


def _is_array(item: Item) -> bool:
    return isinstance(item.value, StoredTensor) and leaf_types.is_array_leaf_type(item.leaf_type)
