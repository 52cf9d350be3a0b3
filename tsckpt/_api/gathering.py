"""Indexing of a stored tensor with a list or array along one axis, as in `t[[3, 7, 0]]`."""

import itertools
import math
from typing import Any

import numpy as np

from tsckpt._core.selection import BadIndexError, select, without_ellipsis
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._formats.reader import FormatReader
from tsckpt._kernels.engine._engine import Request

_WIDE_READ_BYTES = 32 << 20  # the size of each read along an axis that is not stored outermost


def has_array(index: Any) -> bool:
    """Return whether an index contains a list or array, and so needs `gather`."""
    return any(map(_is_array, index if isinstance(index, tuple) else (index,)))


def gather(reader: FormatReader, name: str, index: Any) -> Array:
    """Read `tensor[index]`, where one item of the index is a list or array.

    Each distinct position is read once. NumPy then indexes the compact result, so that the axes are
    arranged as they would be for the whole tensor.
    """
    reader.require_open()
    items = index if isinstance(index, tuple) else (index,)
    shape = reader.entry(name).shape
    axes = [item for item in without_ellipsis(items, len(shape)) if item is not None]
    axis, *others = (number for number, item in enumerate(axes) if _is_array(item))
    if others:
        raise BadIndexError("an index can have only one list or array; read the tensor first")
    positions = _checked_positions(axes[axis], shape, axis)
    wanted, inverse = np.unique(positions.reshape(-1), return_inverse=True)
    axes[axis] = slice(None)
    select(tuple(axes), shape)  # raises if another axis is out of range
    slices = [item if isinstance(item, slice) else slice(item, item + 1 or None) for item in axes]
    compact = _take(reader, name, slices, axis, wanted)
    inverse = inverse.reshape(positions.shape)
    result: Array = compact[tuple(inverse if _is_array(i) else _remaining_index(i) for i in items)]
    return result


def _take(reader: FormatReader, name: str, slices: list[slice], axis: int, wanted: Array) -> Array:
    """Read `slices` of a tensor, but along `axis` only the ascending positions in `wanted`."""
    entry = reader.entry(name)

    def request(start: int, stop: int, out: Array | None = None) -> Request:
        index = (*slices[:axis], slice(int(start), int(stop)), *slices[axis + 1 :])
        return Request(name, select(index, entry.shape), out)

    sizes = list(select(tuple(slices), entry.shape).shape)
    sizes[axis] = len(wanted)
    if not math.prod(sizes):
        return np.empty(sizes, reader.dtype(name).numpy)
    # This raises unless the files can hold the tensor, so it comes before the allocation.
    stored = reader.payloads(name, request(wanted[0], wanted[0] + 1).selection.ranges)
    compact = np.empty(sizes, reader.dtype(name).numpy)
    outermost = next((a for a in stored[0][1].stored_order(len(sizes)) if sizes[a] > 1), axis)
    if outermost == axis:
        firsts = np.flatnonzero(np.diff(wanted, prepend=-2) > 1)  # where contiguous ranges start
    else:  # each read scans the whole tensor, so let it cover many positions
        per_read = max(_WIDE_READ_BYTES * len(wanted) // compact.nbytes, 1)
        firsts = np.flatnonzero(np.diff((wanted - wanted[0]) // per_read, prepend=-1))
    requests = []
    for first, stop in itertools.pairwise([*firsts, len(wanted)]):
        out, group = compact[(slice(None),) * axis + (slice(first, stop),)], wanted[first:stop]
        low, high = group[0], group[-1] + 1
        if high - low == len(group):  # contiguous, so it is read straight into the result
            requests.append(request(low, high, out))
        else:
            out[...] = reader.read([request(low, high)])[0].take(group - low, axis)
    for batch in _split_first_reads(requests, axis, entry.slices):
        reader.read(batch)
    return compact


def _split_first_reads(requests: list[Request], axis: int, slices: Any) -> list[list[Request]]:
    """Split the requests into the first one for each stored slice, and all the others.

    The first read of a stored slice may verify all of it, which the later reads can then skip.
    """
    starts = np.unique([0, *(extents[axis][0] for extents in slices)])
    numbers = np.searchsorted(starts, [one.selection.ranges[axis][-1] for one in requests], "right")
    is_first = np.diff(numbers, prepend=0) > 0
    return [list(itertools.compress(requests, flags)) for flags in (is_first, ~is_first)]


def _checked_positions(item: Any, shape: Shape, axis: int) -> Array:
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


def _remaining_index(item: Any) -> Any:
    """Return what remains to apply of an index item once only its elements have been read."""
    if item is None or item is ...:
        return item
    return slice(None) if isinstance(item, slice) else 0


def _is_array(item: Any) -> bool:
    return isinstance(item, list | range) or bool(getattr(item, "ndim", 0))
