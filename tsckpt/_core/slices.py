"""Three ways to describe a rectangular part of a tensor, and the conversions between them.

A `TensorSlice` is the public form, `Extents` are what TensorFlow's files store, and a `Box` is what
the rest of the package computes with.
"""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array

Shape: TypeAlias = tuple[int, ...]
Extents: TypeAlias = tuple[tuple[int, int], ...]  # (start, length) for each axis, as stored
Box: TypeAlias = tuple[range, ...]  # the indices along each axis

WHOLE = (0, -1)  # the extent of a whole axis, which files tell apart from (0, length)
_INT64_MAX = 2**63 - 1
_NUMBER = re.compile(r"[\t-\r]*([+-]?)0*([0-9]{1,19})[\t-\r]*")


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TensorSlice:
    """A rectangular part of a tensor, as in TensorFlow. It can index a `StoredTensor`.

    It is immutable and hashable. `str()` returns the notation that `parse` reads.

    Args:
        extents: For each axis `(start, length)`, or None for the whole axis. They are kept, as a
            tuple, in the attribute of the same name.

    Raises:
        InvalidArgumentError: An extent is malformed, starts below 0 or has a length below 1.

    Example:
        >>> from tsckpt import TensorSlice
        >>> print(TensorSlice([(0, 2), None]))
        0,2:-
        >>> TensorSlice.parse("-:4,8").extents
        (None, (4, 8))
    """

    extents: tuple[tuple[int, int] | None, ...]

    def __init__(self, extents: Iterable[tuple[int, int] | None]) -> None:
        object.__setattr__(self, "extents", tuple(map(_checked_extent, extents)))

    @classmethod
    def parse(cls, text: str) -> "TensorSlice":
        """Parse TensorFlow's slice notation.

        Args:
            text: "start,length" or "-" for each axis, joined by ":". For example, "0,2:-" is the
                first two rows of a matrix.

        Returns:
            The slice.

        Raises:
            InvalidArgumentError: The text is malformed.
        """
        try:
            return cls(_parse_extent(axis) for axis in text.split(":") if axis)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"bad slice {text!r}: {error}") from None

    def __str__(self) -> str:
        return format_extents(extents_of(self))

    def __repr__(self) -> str:
        return f"TensorSlice.parse({str(self)!r})"


def _checked_extent(extent: tuple[int, int] | None) -> tuple[int, int] | None:
    if extent is None:
        return None
    if not isinstance(extent, Sequence | np.ndarray) or len(extent) != 2:
        raise InvalidArgumentError(
            f"an extent is (start, length) or None, not {extent!r}; for text, use TensorSlice.parse"
        )
    start, length = checked_ints("an extent", extent)
    if start < 0 or length < 1 or start + length > _INT64_MAX:
        raise InvalidArgumentError(
            f"the extent {start},{length} needs a start of 0 or more, a length of 1 or more, "
            "and an end below 2**63"
        )
    return start, length


def _parse_extent(text: str) -> tuple[int, int] | None:
    if text == "-":
        return None
    numbers = [_parse_number(number) for number in text.split(",") if number]
    if len(numbers) != 2:
        raise InvalidArgumentError(f"expected 'start,length' or '-', got {text!r}")
    return numbers[0], numbers[1]


def _parse_number(text: str) -> int:
    if match := _NUMBER.fullmatch(text):
        return int(match[1] + match[2])
    raise InvalidArgumentError(f"{text!r} is not a 64-bit decimal number")


def parse_shape_and_slice(text: str) -> tuple[Shape, Extents]:
    """Parse the shape and slice that TensorFlow's ops take, such as "4 16 2,2:-"."""
    *dims, spec = text.split(" ")
    try:
        if not dims:
            raise InvalidArgumentError(
                "expected the dimensions, then the slice, as in '4 16 2,2:-'"
            )
        shape = checked_shape(map(_parse_number, dims))
        extents = extents_of(TensorSlice.parse(spec))
        box_of(extents, shape)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"bad shape and slice {text!r}: {error}") from None
    return shape, extents


def checked_ints(role: str, numbers: Iterable[int]) -> tuple[int, ...]:
    """Return a sequence of integers as a tuple, or raise an error that calls it `role`."""
    try:
        return tuple(map(operator.index, numbers))
    except TypeError:
        raise InvalidArgumentError(
            f"{role} must be a sequence of whole numbers, not {numbers!r}"
        ) from None


def checked_shape(dims: Iterable[int]) -> Shape:
    """Return a shape as a tuple, and raise if it is negative or its size overflows int64."""
    shape = checked_ints("a shape", dims)
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _INT64_MAX:
        raise InvalidArgumentError(f"the shape {shape} is negative or too large")
    return shape


def extents_of(spec: TensorSlice | str) -> Extents:
    """Return the extents of a `TensorSlice`, or of its text form."""
    spec = TensorSlice.parse(spec) if isinstance(spec, str) else spec
    if not isinstance(spec, TensorSlice):
        raise InvalidArgumentError(f"expected a TensorSlice or text such as '0,2:-', got {spec!r}")
    return tuple(extent or WHOLE for extent in spec.extents)


def format_extents(extents: Extents) -> str:
    """Return extents in TensorFlow's notation, such as "0,2:-"."""
    return ":".join("-" if extent == WHOLE else "{},{}".format(*extent) for extent in extents)


def whole_box(shape: Shape) -> Box:
    return tuple(map(range, shape))


def whole_extents(shape: Shape) -> Extents:
    return (WHOLE,) * len(shape)


def box_of(extents: Extents, shape: Shape) -> Box:
    """Convert extents to a box, and raise unless they fit within `shape`."""
    if len(extents) == len(shape):
        box = tuple(
            range(dim) if extent == WHOLE else range(extent[0], extent[0] + extent[1])
            for extent, dim in zip(extents, shape, strict=True)
        )
        if all(0 <= axis.start <= axis.stop <= dim for axis, dim in zip(box, shape, strict=True)):
            return box
    raise InvalidArgumentError(
        f"the slice '{format_extents(extents)}' does not fit the shape {shape}"
    )


def extents_for(box: Box, shape: Shape) -> Extents:
    """Convert a box to extents, with `WHOLE` for each axis that it spans in full."""
    return tuple(
        WHOLE if len(axis) == dim else (axis.start, len(axis))
        for axis, dim in zip(box, shape, strict=True)
    )


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def view(array: Array, ranges: Box) -> Array:
    """Return a view of those ranges of an array. A 0-d array stays an array."""
    index: Any = (*(slice(axis.start, axis.stop, axis.step) for axis in ranges), ...)
    part: Array = array[index]
    return part
