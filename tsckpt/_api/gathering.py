"""Indexing of a stored tensor with a list or array along one axis, as in `t[[3, 7, 0]]`."""

import itertools
import math
from typing import Any

import numpy as np

from tsckpt._core.selection import BadIndexError, select, without_ellipsis
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._formats.reader import FormatReader
from tsckpt._kernels.engine._plan import Request

_WIDE_READ_BYTES = 32 << 20


def has_array(index: Any) -> bool:
    """Return whether an index contains a list or array, and so needs `gather`."""
    return any(map(_is_array, index if isinstance(index, tuple) else (index,)))


def gather(reader: FormatReader, name: str, index: Any) -> Array:
    """Read `tensor[index]`, where one item of the index is a list or array.

    Each distinct position is read once. NumPy then indexes the compact result, so that the axes are
    arranged as they would be for the whole tensor.
    """
    reader.require_open()
    given = index if isinstance(index, tuple) else (index,)
    shape = reader.entry(name).shape
    axes = [item for item in without_ellipsis(given, len(shape)) if item is not None]
    axis, *others = (number for number, item in enumerate(axes) if _is_array(item))
    if others:
        raise BadIndexError("an index can have only one list or array; read the tensor first")
    positions = _positions(axes[axis], shape, axis)
    wanted, places = np.unique(positions.reshape(-1), return_inverse=True)
    axes[axis] = slice(None)
    select(tuple(axes), shape)  # refuses what is out of range
    slices = [item if isinstance(item, slice) else slice(item, item + 1 or None) for item in axes]
    picked = _read(reader, name, slices, axis, wanted)
    arranged = (places.reshape(positions.shape) if _is_array(i) else _of_picked(i) for i in given)
    result: Array = picked[tuple(arranged)]
    return result


def _read(reader: FormatReader, name: str, slices: list[slice], axis: int, wanted: Array) -> Array:
    """Read `slices` of a tensor, but along `axis` only the ascending positions in `wanted`."""
    entry = reader.entry(name)

    def request(start: int, stop: int, out: Array | None = None) -> Request:
        index = (*slices[:axis], slice(int(start), int(stop)), *slices[axis + 1 :])
        return Request(name, select(index, entry.shape), out)

    sizes = list(select(tuple(slices), entry.shape).shape)
    sizes[axis] = len(wanted)
    if not math.prod(sizes):
        return np.empty(sizes, reader.dtype(name).numpy)
    stored = reader.payloads(name, request(wanted[0], wanted[0] + 1).selection.ranges)
    picked = np.empty(sizes, reader.dtype(name).numpy)  # now that the files can back it
    outermost = next((a for a in stored[0][1].stored_order(len(sizes)) if sizes[a] > 1), axis)
    if outermost == axis:
        firsts = np.flatnonzero(np.diff(wanted, prepend=-2) > 1)  # of the runs of neighbours
    else:  # each read passes over all of the tensor, so it takes in many positions
        per_read = max(_WIDE_READ_BYTES * len(wanted) // picked.nbytes, 1)
        firsts = np.flatnonzero(np.diff((wanted - wanted[0]) // per_read, prepend=-1))
    runs = []
    for first, stop in itertools.pairwise([*firsts, len(wanted)]):
        out, own = picked[(slice(None),) * axis + (slice(first, stop),)], wanted[first:stop]
        if own[-1] - own[0] < len(own):
            runs.append(request(own[0], own[-1] + 1, out))
        else:
            out[...] = reader.read([request(own[0], own[-1] + 1)])[0].take(own - own[0], axis)
    for requests in _in_two_rounds(runs, axis, entry.slices):
        reader.read(requests)
    return picked


def _in_two_rounds(runs: list[Request], axis: int, slices: Any) -> list[list[Request]]:
    """Split the requests into the first one for each stored slice, and all the others.

    The first read of a stored slice may verify all of it, which the later reads can then skip.
    """
    starts = np.unique([0, *(extents[axis][0] for extents in slices)])
    numbers = np.searchsorted(starts, [run.selection.ranges[axis][-1] for run in runs], "right")
    is_first = np.diff(numbers, prepend=0) > 0
    return [list(itertools.compress(runs, flags)) for flags in (is_first, ~is_first)]


def _positions(item: Any, shape: Shape, axis: int) -> Array:
    """Validate a list, array or boolean mask, and return it as non-negative positions."""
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
    """Return what remains to apply of an index item once only its elements have been read."""
    if item is None or item is ...:
        return item
    return slice(None) if isinstance(item, slice) else 0


def _is_array(item: Any) -> bool:
    return isinstance(item, list | range) or bool(getattr(item, "ndim", 0))
