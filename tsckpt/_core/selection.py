"""Translation of NumPy's basic indexing into one ascending range for each axis."""

import operator
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import (
    Box,
    Shape,
    TensorSlice,
    box_of,
    extents_of,
    shape_of,
    view,
    whole_box,
)
from tsckpt._core.types import Array


class BadIndexError(InvalidArgumentError, IndexError):
    """An index is out of range or of an unsupported kind."""


class Selection(NamedTuple):
    """The elements of a tensor that an index selects, and how they are arranged in the result."""

    ranges: Box  # one for each axis of the tensor: ascending, perhaps with a step
    shape: Shape  # the shape of the result
    to_axes: tuple[Any, ...] = (...,)  # `result[to_axes]` is a view that lines up with `ranges`
    is_element: bool = False  # whether NumPy would return a scalar, not an array

    @classmethod
    def of(cls, box: Box) -> "Selection":
        """Return the selection of a box, with all of its axes kept."""
        return cls(box, shape_of(box))


class Region(NamedTuple):
    """The elements that a read needs from one stored slice, and the array that they go to."""

    shape: Shape  # the shape of the stored slice
    ranges: Box  # the wanted indices, relative to the stored slice
    out: Array

    @classmethod
    def whole(cls, out: Array) -> "Region":
        """Return the region that reads all of a stored slice into `out`."""
        return cls(out.shape, whole_box(out.shape), out)

    @property
    def is_whole(self) -> bool:
        return self.out.shape == self.shape

    def transposed(self) -> "Region":
        """Return the same region for a slice that is stored with its axes reversed."""
        return Region(self.shape[::-1], self.ranges[::-1], self.out.T)

    def pick(self, elements: Array) -> Array:
        """Return a view of this region in `elements`, which holds the whole stored slice."""
        return view(elements.reshape(self.shape), self.ranges)

    def flat_indices(self) -> Array:
        """Return the ascending C-order positions of this region's elements in the stored slice."""
        indices = np.zeros((), np.int64)
        for dim, axis in zip(self.shape, self.ranges, strict=True):
            indices = indices[..., None] * dim + np.arange(axis.start, axis.stop, axis.step)
        return indices.reshape(-1)


def select(index: Any, shape: Shape) -> Selection:
    """Resolve a basic index or a `TensorSlice` against a tensor's shape."""
    if index is ...:
        return Selection(whole_box(shape), shape)
    if isinstance(index, TensorSlice):
        return Selection.of(box_of(extents_of(index), shape))

    items = index if isinstance(index, tuple) else (index,)
    dims = iter(shape)
    ranges: list[range] = []
    result: list[int] = []
    to_axes: list[Any] = []
    for item in without_ellipsis(items, len(shape)):
        if item is None:
            result.append(1)
            to_axes.append(0)
        elif isinstance(item, slice):
            indices = _slice_range(item, next(dims))
            direction = slice(None, None, 1 if indices.step > 0 else -1)
            ranges.append(indices[direction])
            result.append(len(indices))
            to_axes.append(direction)
        else:
            position = _position(item, next(dims), axis=len(ranges))
            ranges.append(range(position, position + 1))
            to_axes.append(None)
    is_element = not result and not any(item is ... for item in items)
    return Selection(tuple(ranges), tuple(result), (*to_axes, ...), is_element)


def without_ellipsis(items: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """Expand an index's ellipsis, or its missing trailing axes, into full slices."""
    ellipses = [i for i, item in enumerate(items) if item is ...]
    used = sum(item is not None and item is not ... for item in items)
    if len(ellipses) > 1:
        raise BadIndexError("an index can have only one ellipsis")
    if used > rank:
        raise BadIndexError(f"{used} indices are too many for {rank} axes")
    at = ellipses[0] if ellipses else len(items)
    return (*items[:at], *[slice(None)] * (rank - used), *items[at + 1 :])


def _slice_range(item: slice, dim: int) -> range:
    """Return the indices that a slice selects, with a step of 1 if there are fewer than two."""
    try:
        indices = range(dim)[item]
    except (TypeError, ValueError) as error:
        raise BadIndexError(str(error)) from None
    return indices if len(indices) > 1 else range(indices.start, indices.start + len(indices))


def _position(item: Any, dim: int, axis: int) -> int:
    """Validate an integer index, and return it as a non-negative position."""
    try:
        if isinstance(item, bool | np.bool_):
            raise TypeError
        position = operator.index(item)
    except TypeError:
        raise BadIndexError(
            f"an index is made of integers, slices, ... and None, not {type(item).__name__}; "
            "only t[...] also takes a list"
        ) from None
    if not -dim <= position < dim:
        raise BadIndexError(f"index {position} is out of range for axis {axis} of size {dim}")
    return position % dim


def positions_within(ranges: Box, box: Box) -> Box:
    """Return, for each axis, the positions in `ranges` of the indices that lie within `box`."""
    return tuple(
        range(_count_below(wanted, stored.start), _count_below(wanted, stored.stop))
        for wanted, stored in zip(ranges, box, strict=True)
    )


def _count_below(indices: range, bound: int) -> int:
    return len(range(indices.start, min(indices.stop, bound), indices.step))


def region(ranges: Box, out: Array, box: Box) -> Region:
    """Return the region that the stored slice `box` contributes to reading `ranges` into `out`.

    None of the ranges may be empty.
    """
    pairs = list(zip(ranges, box, strict=True))
    if not all(stored.start <= wanted[0] and wanted[-1] < stored.stop for wanted, stored in pairs):
        positions = positions_within(ranges, box)
        pairs = [
            (wanted[part.start : part.stop], stored)
            for (wanted, stored), part in zip(pairs, positions, strict=True)
        ]
        out = view(out, positions)
    within = [
        range(wanted.start - stored.start, wanted.stop - stored.start, wanted.step)
        for wanted, stored in pairs
    ]
    return Region(shape_of(box), tuple(within), out)
