"""A dataset's components: the tensors, in memory or in a checkpoint, that its rows come from."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tsckpt._api.stored import StoredTensor
from tsckpt._core import dtypes
from tsckpt._core.dtypes import VARIANT
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._values.arrays import to_array
from tsckpt._values.keys import check_depth, child_name
from tsckpt._values.leaf_types import has_only_scalars
from tsckpt._values.variant import TENSOR_TYPE, Variant, copy_objects

_GAP_WORTH_READING_BYTES = 64 << 10
_MAX_READ_BYTES = 8 << 20
_HASHED_BYTES = 16 << 20
_TYPICAL_OBJECT_BYTES = 4096
_ROWS_SAMPLED = 64


class Component:
    """One tensor of a dataset. Its first axis is the rows."""

    def __init__(self, name: str, value: Any) -> None:
        self.label = f"component {name!r}" if name else "the component"
        self._tensor: Array | StoredTensor
        try:
            if isinstance(value, StoredTensor):
                self._tensor, self.dtype = value, dtypes.resolve(value.dtype_name)
            else:
                self._tensor, self.dtype = to_array(
                    _stack_list(value) if isinstance(value, list) else value
                )
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.label}: {error}") from error.__cause__
        if not self._tensor.shape:
            raise InvalidArgumentError(f"{self.label} is a scalar, which has no rows")
        self.name, self.length, self.row_shape = name, len(self._tensor), self._tensor.shape[1:]
        stored_row_bytes = self._tensor.nbytes // max(self.length, 1)  # counts long strings
        self.row_bytes = max(math.prod(self.row_shape) * self.dtype.itemsize, stored_row_bytes, 1)

    def take(self, rows: Array) -> Array:
        """Return copies of the rows at those indices, with the shape `rows.shape + row_shape`."""
        if isinstance(self._tensor, StoredTensor):
            return self._read(self._tensor, rows.reshape(-1)).reshape(*rows.shape, *self.row_shape)
        # `take` is faster, but it first copies the whole of a strided or unaligned array.
        taken = self._tensor.take(rows, axis=0) if self._tensor.flags.carray else self._tensor[rows]
        taken = taken.astype(self.dtype.numpy, copy=False)
        return copy_objects(taken) if self.dtype is VARIANT else taken

    def _read(self, stored: StoredTensor, rows: Array) -> Array:
        """Read rows from a checkpoint, with one read for each group of nearby rows."""
        order = np.argsort(rows, kind="stable")
        ascending = rows[order]
        is_far = (np.diff(ascending) - 1) * self.row_bytes > _GAP_WORTH_READING_BYTES
        is_new_block = np.diff(ascending * self.row_bytes // _MAX_READ_BYTES) > 0
        breaks = (np.flatnonzero(is_far | is_new_block) + 1).tolist()
        taken = np.empty((len(rows), *self.row_shape), self.dtype.numpy)
        for start, stop in itertools.pairwise([0, *breaks, len(rows)]):
            first, last = ascending[start], ascending[stop - 1]
            taken[order[start:stop]] = stored[first : last + 1][ascending[start:stop] - first]
        return copy_objects(taken) if self.dtype is VARIANT else taken

    def describe(self) -> bytes:
        """Return a line that identifies the data: its name, dtype, shape and a hash of its values.

        For a large tensor, the hash covers only some evenly spaced rows.
        """
        # The rows depend only on the shape, so the hash is the same in memory and on disk.
        item_bytes = _TYPICAL_OBJECT_BYTES if self.dtype.kind == "O" else self.dtype.itemsize
        max_rows = _HASHED_BYTES // max(math.prod(self.row_shape) * item_bytes, 1)
        count = self.length if self.length <= max_rows else min(max(max_rows, 1), _ROWS_SAMPLED)
        rows, digest = np.arange(count) * (self.length - 1) // max(count - 1, 1), hashlib.sha256()
        for start in range(0, count, step := max(_MAX_READ_BYTES // self.row_bytes, 1)):
            _hash(digest, self.take(rows[start : start + step]))
        shape = (self.length, *self.row_shape)
        return f"{self.name!a}: {self.dtype.name} {shape} {digest.hexdigest()[:16]}".encode()


class _Node(NamedTuple):
    """A container in a tree spec: its class, keys and children, without its values."""

    kind: type[Any]
    keys: Sequence[Any]
    children: Sequence["_Node | None"]  # None for a leaf


def _flatten(
    value: Any, leaves: list[tuple[str, Any]], name: str | None = None, depth: int = 0
) -> _Node | None:
    """Append each leaf and its name to `leaves`, and return the tree spec of the containers.

    As in tf.data, and unlike in `save`, a list is always one tensor and a tuple never is.
    """
    if not isinstance(value, tuple | Mapping):
        leaves.append((name or "", value))
        return None
    check_depth(name or "", depth)
    pairs = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    children = [_flatten(child, leaves, child_name(name, key), depth + 1) for key, child in pairs]
    return _Node(type(value), [key for key, _ in pairs], children)


class Components:
    """A tree of components that all have the same number of rows."""

    def __init__(self, tree: Any) -> None:
        leaves: list[tuple[str, Any]] = []
        self._tree_spec = _flatten(tree, leaves)
        self.all = list(itertools.starmap(Component, leaves))
        if not self.all:
            raise InvalidArgumentError("a dataset needs at least one component")
        first = self.all[0]
        for other in self.all:
            if other.length != first.length:
                raise InvalidArgumentError(
                    f"{other.label} has {other.length} rows, but {first.label} has {first.length}"
                )
        self.length, self.row_bytes = first.length, sum(one.row_bytes for one in self.all)

    def map(self, function: Callable[[Component], Any]) -> Any:
        """Return the tree with `function(component)` in the place of each component."""
        return next(_zip_tree(self._tree_spec, (iter([function(one)]) for one in self.all)))

    def elements(self, rows: Array) -> Iterator[Any]:
        """Iterate over elements, one for each entry along the first axis of the indices `rows`."""
        return _zip_tree(self._tree_spec, (iter(one.take(rows)) for one in self.all))

    @functools.cached_property
    def description(self) -> bytes:
        """The text by which an iterator's saved state identifies this data."""
        return b"\n".join(sorted(component.describe() for component in self.all))


def _hash(digest: Any, array: Array) -> None:
    """Add an array to a hash. Variants are hashed by value, since one has several encodings."""
    if not array.dtype.hasobject:
        digest.update(array.astype(to_array(array)[1].numpy, copy=False).tobytes())
        return
    for item in array.reshape(-1):
        if isinstance(item, Variant) and item.type_name == TENSOR_TYPE:
            _hash(digest, item.tensor)
        else:
            encoded = item if isinstance(item, bytes) else item.to_bytes()
            digest.update(len(encoded).to_bytes(8, "little"))
            digest.update(encoded)


def _stack_list(items: list[Any]) -> Array:
    """Convert a list to one array. As in tf.data, a list is one tensor even if it holds arrays."""
    if has_only_scalars(items):
        return to_array(items)[0]
    rows = [to_array(item) for item in items]
    if len({(array.shape, dtype) for array, dtype in rows}) > 1:
        raise InvalidArgumentError(
            "a list is one tensor, but its items differ in shape or dtype; "
            "for several components, use a tuple"
        )
    return np.stack([array for array, _ in rows])


def _zip_tree(node: _Node | None, leaves: Iterator[Iterator[Any]]) -> Iterator[Any]:
    """Zip one iterator for each leaf of a tree spec into an iterator of trees.

    Only built-in iterators are nested, so that no Python code runs for each element.
    """
    if node is None:
        return next(leaves)
    columns = [_zip_tree(child, leaves) for child in node.children]
    rows: Iterator[Any] = zip(*columns, strict=False) if columns else itertools.repeat(())
    if issubclass(node.kind, Mapping):
        return map(dict, map(zip, itertools.repeat(node.keys), rows))
    return itertools.starmap(node.kind, rows) if hasattr(node.kind, "_fields") else rows
