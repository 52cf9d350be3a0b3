"""Refuses what TensorFlow would write and then be unable to read: repeats, conflicts, overlaps."""

from typing import NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.boxes import BoxTree, find_gap
from tsckpt._core.errors import AS_SENTENCE, InvalidArgumentError, about
from tsckpt._core.names import decode_name
from tsckpt._core.slices import Box, Shape, extents_for, format_extents, whole_box


class _Sliced(NamedTuple):
    """A tensor whose slices are being counted."""

    dtype: int
    shape: Shape
    boxes: dict[Box, None]  # an ordered set

    def __str__(self) -> str:
        return f"{dtypes.name_of(self.dtype)} {self.shape}"

    def quote(self, box: Box) -> str:
        return repr(format_extents(extents_for(box, self.shape)))

    def check(self, allow_gaps: bool, gap_hint: str) -> None:
        boxes = list(self.boxes)
        if len(boxes) > 1 and (overlap := BoxTree(boxes).find_overlap()):
            first, second = (self.quote(boxes[i]) for i in overlap)
            raise InvalidArgumentError(f"has slices that overlap: {first} and {second}")
        if not allow_gaps and (gap := find_gap(boxes, whole_box(self.shape))):
            raise InvalidArgumentError(
                f"has a gap: no slice covers {self.quote(gap)}", hint=gap_hint
            )


def name_is_taken() -> InvalidArgumentError:
    return InvalidArgumentError("that name is taken already")


class Ledger:
    """What a checkpoint has been given so far.

    The `record` methods leave it to the caller to name the tensor in their errors.
    """

    def __init__(self) -> None:
        self.names: set[bytes] = set()
        self._sliced: dict[bytes, _Sliced] = {}
        self._slice_count = 0

    def __len__(self) -> int:
        """The whole tensors and slices that have been recorded."""
        return len(self.names) - len(self._sliced) + self._slice_count

    def record_whole(self, name: bytes) -> None:
        if name in self.names:
            raise name_is_taken()
        self.names.add(name)

    def record_slice(
        self, name: bytes, dtype: int, shape: Shape, box: Box, may_repeat: bool = False
    ) -> None:
        if name in self.names and name not in self._sliced:
            raise InvalidArgumentError("that name is taken already, by a whole tensor")
        self.names.add(name)
        this = _Sliced(dtype, shape, {})
        tensor = self._sliced.setdefault(name, this)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise InvalidArgumentError(f"this slice is of {this}, but an earlier one of {tensor}")
        if all(box) and box in tensor.boxes and not may_repeat:
            raise InvalidArgumentError(f"the slice {tensor.quote(box)} is given twice")
        tensor.boxes[box] = None
        self._slice_count += 1

    def check(self, path: str, allow_gaps: bool, gap_hint: str = "") -> None:
        for name, tensor in self._sliced.items():
            with about(path, decode_name(name), AS_SENTENCE):
                tensor.check(allow_gaps, gap_hint)
