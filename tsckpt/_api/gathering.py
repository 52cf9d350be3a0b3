"""Reads the rows, or other positions along one axis, that an array of indices picks."""

import math
from typing import Any

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._core.selection import BadIndexError, select, without_ellipsis
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._kernels._plan import Request


def has_array(index: Any) -> bool:
    return any(map(_is_array, index if isinstance(index, tuple) else (index,)))


def gather(handle: Handle, name: str, index: Any) -> Array:
    """Reads each wanted position once. NumPy then arranges them, as it would the whole tensor."""
    catalog, given = handle.require_open(), index if isinstance(index, tuple) else (index,)
    shape = catalog.entry(name).shape
    axes = [item for item in without_ellipsis(given, len(shape)) if item is not None]
    axis, *others = (number for number, item in enumerate(axes) if _is_array(item))
    if others:
        raise BadIndexError("an index can have only one list or array; read the tensor first")
    positions = _positions(axes[axis], shape, axis)
    wanted, places = np.unique(positions.reshape(-1), return_inverse=True)
    axes[axis] = slice(None)
    select(tuple(axes), shape)  # refuses what is out of range
    axes = [item if isinstance(item, slice) else slice(item, item + 1 or None) for item in axes]
    sizes = list(select(tuple(axes), shape).shape)
    sizes[axis] = len(wanted)
    if math.prod(sizes):  # nothing is allocated on an index's word
        first = select((*axes[:axis], int(wanted[0]), *axes[axis + 1 :]), shape)
        catalog.payloads(name, first.ranges)
    picked = np.empty(sizes, catalog.dtype(name).numpy)

    def request(first: int, stop: int) -> Request:
        axes[axis] = slice(int(wanted[first]), int(wanted[stop - 1]) + 1)
        out = picked[(slice(None),) * axis + (slice(first, stop),)]
        return Request(name, select(tuple(axes), shape), out)

    firsts = np.flatnonzero(np.diff(wanted, prepend=-2) > 1)  # of the runs of neighbours
    runs = list(map(request, firsts.tolist(), [*firsts[1:].tolist(), len(wanted)]))
    for requests in _in_two_rounds(runs, axis, catalog.entry(name).slices):
        handle.read(requests)
    arranged = (places.reshape(positions.shape) if _is_array(i) else _of_picked(i) for i in given)
    result: Array = picked[tuple(arranged)]
    return result


def _in_two_rounds(runs: list[Request], axis: int, slices: Any) -> list[list[Request]]:
    """The first read of a stored slice may check all of it, which the later ones then need not."""
    starts = np.unique([0, *(extents[axis][0] for extents in slices)])
    ends = (run.selection.ranges[axis][-1] for run in runs)
    numbers = np.searchsorted(starts, list(ends), "right")
    is_first = np.diff(numbers, prepend=0) > 0
    return [[run for run, first in zip(runs, is_first, strict=True) if first == b] for b in (1, 0)]


def _positions(item: Any, shape: Shape, axis: int) -> Array:
    try:
        positions = np.asarray(item)
    except ValueError as error:
        raise BadIndexError(str(error)) from None
    dim = shape[axis]
    if positions.dtype == bool and positions.shape == (dim,):
        return np.flatnonzero(positions)
    if positions.size and positions.dtype.kind not in "iu":
        raise BadIndexError(f"a list in an index must be of integers, or of {dim} bools")
    if (outside := positions[(positions < -dim) | (positions >= dim)]).size:
        raise BadIndexError(f"index {outside[0]} is out of range for axis {axis} of size {dim}")
    result: Array = positions.astype(np.int64) % max(dim, 1)
    return result


def _of_picked(item: Any) -> Any:
    """What is left to do of it, once only the wanted elements have been read."""
    if item is None or item is ...:
        return item
    return slice(None) if isinstance(item, slice) else 0


def _is_array(item: Any) -> bool:
    return isinstance(item, list | range) or bool(getattr(item, "ndim", 0))
