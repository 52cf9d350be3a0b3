"""Where a tensor's stored slices lie within it."""

from tsckpt._core.boxes import BoxTree, find_gap
from tsckpt._core.errors import DataLossError, InvalidArgumentError
from tsckpt._core.selection import positions_within
from tsckpt._core.slices import Box, box_of, format_extents, shape_of, whole_box
from tsckpt._kernels.encoding._index import Entry


class Layout:
    """The boxes of one tensor's stored slices, which do not overlap. There may be gaps."""

    def __init__(self, entry: Entry) -> None:
        """Raises `DataLossError`, with no context, if the entry's slices cannot be right."""
        self._tree: BoxTree | None = None
        if not entry.slices:
            self.boxes = [whole_box(entry.shape)]
            return
        try:
            self.boxes = [box_of(extents, entry.shape) for extents in entry.slices]
        except InvalidArgumentError as error:
            raise DataLossError(f"is malformed: {error.reason}") from None
        self._tree = BoxTree(self.boxes)
        if overlap := self._tree.find_overlap():
            first, second = (format_extents(entry.slices[i]) for i in overlap)
            raise DataLossError(f"has slices that overlap: {first} and {second}")

    def touching(self, ranges: Box) -> list[int]:
        """The numbers of the slices that hold any of a selection."""
        if not all(ranges):
            return []
        if self._tree is None:
            return [0]
        near = self._tree.touching(ranges)
        return [number for number in near if all(positions_within(ranges, self.boxes[number]))]

    def find_gap(self, ranges: Box, touching: list[int]) -> Box | None:
        """A part of the selection that none of the slices that touch it holds."""
        if self._tree is None:
            return None
        shares = [positions_within(ranges, self.boxes[number]) for number in touching]
        gap = find_gap(shares, whole_box(shape_of(ranges)))
        if gap is None:
            return None
        return tuple(
            range(axis[share.start], axis[share.stop - 1] + 1)
            for axis, share in zip(ranges, gap, strict=True)
        )
