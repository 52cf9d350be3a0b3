"""Finds the targets of a restore that share memory, and checks that their saved values agree."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tsckpt._core import casts, dtypes
from tsckpt._core.boxes import cut, sub_box
from tsckpt._core.errors import error_context
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Box, view, whole_box
from tsckpt._core.text import listing
from tsckpt._core.types import Array
from tsckpt._formats.reader import FormatReader
from tsckpt._kernels.engine._engine import Request
from tsckpt._values.read_queue import Memory

_COMPARED_BYTES = 16 << 20  # read at a time for a comparison


class Target(NamedTuple):
    """A region of memory, and the box of a stored tensor that will be written to it."""

    name: str
    box: Box
    memory: Memory


class Conflict(NamedTuple):
    """A target whose saved values would be overwritten by those of another."""

    name: str
    reason: str
    group: list[str]  # the names of all targets that may share the memory


def overlapping(spans: Iterable[tuple[str, int, int, int]]) -> list[list[int]]:
    """Group (device, low, high, number) spans that overlap, and return each group's numbers."""
    groups: list[list[int]] = []
    last_device, end = None, 0
    for device, low, high, number in sorted(spans):
        if low >= end or device != last_device:
            groups.append([])
            last_device, end = device, high
        groups[-1].append(number)
        end = max(end, high)
    return [sorted(group) for group in groups if len(group) > 1]


def conflicts(
    reader: FormatReader, targets: list[Target], ties: dict[str, str]
) -> Iterator[Conflict]:
    """Yield a conflict for each target that another would overwrite with different values."""
    # Tensors that are stored once need no comparing.
    distinct = list({(ties.get(one.name, one.name), *one[1:]): one for one in targets}.values())
    *others, last = distinct
    if all(one.memory == last.memory for one in others):
        differing = [one for one in others if not _have_same_values(reader, one, last)]
    else:
        pairs = zip(others, _read_into_scratch(reader, distinct), strict=False)
        differing = [one for one, array in pairs if not _have_same_values(reader, one, array)]
    for one in differing:
        names = listing([other.name for other in distinct if other is not one])
        reason = f"in into it shares memory with {names}, but was saved with other values"
        yield Conflict(one.name, reason, [other.name for other in targets])


def _read_into_scratch(reader: FormatReader, targets: list[Target]) -> list[Array]:
    """Read the targets in order into scratch memory with their layout, and return its views."""
    lows, highs = zip(*(one.memory.bounds() for one in targets), strict=True)
    low, dtype = min(lows), targets[0].memory.dtype
    unit = dtype if dtype.hasobject else np.dtype(np.uint8)
    scratch = np.zeros((max(highs) - low) // unit.itemsize, unit)
    views = []
    for target in targets:
        memory = target.memory
        offset = memory.address - low
        if unit.hasobject:
            out = as_strided(scratch[offset // unit.itemsize :], memory.shape, memory.strides)
        else:
            out = np.ndarray(memory.shape, memory.dtype, scratch, offset, memory.strides)
        views.append(out)
        for part in _parts_of(target):
            view(out, part)[...] = _read(reader, target, part)
    return views


def _have_same_values(reader: FormatReader, target: Target, other: Target | Array) -> bool:
    """Return whether a target's saved bits equal those of another target, or of an array."""
    for part in _parts_of(target):
        expected = _read(reader, other, part) if isinstance(other, Target) else view(other, part)
        if _bits(_read(reader, target, part)) != _bits(expected):
            return False
    return True


def _parts_of(target: Target) -> Iterator[Box]:
    return cut(whole_box(target.memory.shape), _COMPARED_BYTES // target.memory.dtype.itemsize)


def _read(reader: FormatReader, target: Target, part: Box) -> Array:
    """Read the values that a part of a target will get, which may be cast."""
    (array,) = reader.read([Request(target.name, Selection.of(sub_box(target.box, part)))])
    if array.dtype == target.memory.dtype:
        return array
    with error_context(reader.prefix, target.name):
        return casts.cast(array, reader.dtype(target.name), dtypes.resolve(target.memory.dtype))


def _bits(array: Array) -> Any:
    return array.tolist() if array.dtype.hasobject else array.tobytes()
