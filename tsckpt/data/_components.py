"""A dataset's components: the tensors, in memory or in a checkpoint, that its rows come from."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tsckpt._api.stored import StoredTensor
from tsckpt._core import dtypes
from tsckpt._core.dtypes import VARIANT
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._values.arrays import to_array
from tsckpt._values.scalars import has_only_scalars
from tsckpt._values.variant import TENSOR_TYPE, Variant, unshare
from tsckpt.data._nest import Node, flatten, fold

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
                    _stacked(value) if isinstance(value, list) else value
                )
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.label}: {error}") from error.__cause__
        if not self._tensor.shape:
            raise InvalidArgumentError(f"{self.label} is a scalar, which has no rows")
        self.name, self.length, self.row_shape = name, len(self._tensor), self._tensor.shape[1:]
        stored_row_bytes = self._tensor.nbytes // max(self.length, 1)  # more, for long strings
        self.row_bytes = max(math.prod(self.row_shape) * self.dtype.itemsize, stored_row_bytes, 1)

    def take(self, rows: Array) -> Array:
        """Return copies of the rows at those indices, with the shape `rows.shape + row_shape`."""
        if isinstance(self._tensor, StoredTensor):
            return self._read(self._tensor, rows.reshape(-1)).reshape(*rows.shape, *self.row_shape)
        # `take` is the faster, but would first copy all of an array that is strided or unaligned.
        taken = self._tensor.take(rows, axis=0) if self._tensor.flags.carray else self._tensor[rows]
        taken = taken.astype(self.dtype.numpy, copy=False)
        return unshare(taken) if self.dtype is VARIANT else taken

    def _read(self, stored: StoredTensor, rows: Array) -> Array:
        """Read rows from a checkpoint, with one read for each group of nearby rows."""
        order = np.argsort(rows, kind="stable")
        ascending = rows[order]
        is_far = (np.diff(ascending) - 1) * self.row_bytes > _GAP_WORTH_READING_BYTES
        is_new_stretch = np.diff(ascending * self.row_bytes // _MAX_READ_BYTES) > 0
        breaks = (np.flatnonzero(is_far | is_new_stretch) + 1).tolist()
        taken = np.empty((len(rows), *self.row_shape), self.dtype.numpy)
        for start, stop in itertools.pairwise([0, *breaks, len(rows)]):
            first, last = ascending[start], ascending[stop - 1]
            taken[order[start:stop]] = stored[first : last + 1][ascending[start:stop] - first]
        return unshare(taken) if self.dtype is VARIANT else taken

    def describe(self) -> bytes:
        """Return a line that identifies the data: its name, dtype, shape and a hash of its values.

        For a large tensor, the hash covers only some evenly spaced rows.
        """
        # Only the shape decides which rows, so that it is the same in memory and on disk.
        item_bytes = _TYPICAL_OBJECT_BYTES if self.dtype.kind == "O" else self.dtype.itemsize
        affordable = _HASHED_BYTES // max(math.prod(self.row_shape) * item_bytes, 1)
        count = self.length if self.length <= affordable else min(max(affordable, 1), _ROWS_SAMPLED)
        rows, digest = np.arange(count) * (self.length - 1) // max(count - 1, 1), hashlib.sha256()
        for start in range(0, count, step := max(_MAX_READ_BYTES // self.row_bytes, 1)):
            _hash(digest, self.take(rows[start : start + step]))
        shape = (self.length, *self.row_shape)
        return f"{self.name!a}: {self.dtype.name} {shape} {digest.hexdigest()[:16]}".encode()


class Components:
    """A tree of components that all have the same number of rows."""

    def __init__(self, tree_spec: Any) -> None:
        leaves: list[tuple[str, Any]] = []
        self._tree_spec = flatten(tree_spec, leaves)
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
        return next(self._zip(iter([function(component)]) for component in self.all))

    def elements(self, rows: Array) -> Iterator[Any]:
        """Iterate over elements, one for each entry along the first axis of the indices `rows`."""
        return self._zip(iter(component.take(rows)) for component in self.all)

    def _zip(self, columns: Iterator[Iterator[Any]]) -> Iterator[Any]:
        """Combine one iterator for each component into an iterator of trees."""
        return fold(self._tree_spec, columns, _zip_node)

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


def _stacked(items: list[Any]) -> Array:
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


def _zip_node(node: Node, columns: list[Iterator[Any]]) -> Iterator[Any]:
    """Zip the iterators of a node's children into an iterator of that node's containers.

    Only built-in iterators are nested, so that no Python code runs for each element.
    """
    rows: Iterator[Any] = zip(*columns, strict=False) if columns else itertools.repeat(())
    if issubclass(node.kind, Mapping):
        return map(dict, map(zip, itertools.repeat(node.keys), rows))
    return itertools.starmap(node.kind, rows) if hasattr(node.kind, "_fields") else rows
