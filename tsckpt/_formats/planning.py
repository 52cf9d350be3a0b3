"""The parts of a read plan that formats share: slice lookup, raw payloads and batches."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tsckpt._core.boxes import BoxTree, find_gap
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._core.selection import Region, positions_within
from tsckpt._core.slices import Box, box_of, format_extents, shape_of, whole_box
from tsckpt._core.types import Array
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.engine._plan import Copy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Batch, Extract, Payload, Work
from tsckpt._transfer.workers import SEGMENT_BYTES


class SliceLayout:
    """The boxes of one tensor's stored slices. They never overlap, but may leave gaps."""

    def __init__(self, entry: Entry) -> None:
        """Raise `DataLossError` for malformed or overlapping slices. The caller adds context."""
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
        """Return the numbers of the slices that hold any element of a selection."""
        if not all(ranges):
            return []
        if self._tree is None:
            return [0]
        nearby = self._tree.touching(ranges)
        return [number for number in nearby if all(positions_within(ranges, self.boxes[number]))]

    def find_gap(self, ranges: Box, touching: list[int]) -> Box | None:
        """Return a part of the selection that none of the `touching` slices covers, if any."""
        if self._tree is None:
            return None
        parts = [positions_within(ranges, self.boxes[number]) for number in touching]
        gap = find_gap(parts, whole_box(shape_of(ranges)))
        if gap is None:
            return None
        return tuple(
            range(axis[part.start], axis[part.stop - 1] + 1)
            for axis, part in zip(ranges, gap, strict=True)
        )


class RawPayload(Payload):
    """Numbers stored as they lie in memory, in C order. Most formats store them this way.

    A `swap_unit` above 1 is the size of each number whose bytes must be reversed.
    """

    def __init__(self, byte_range: ByteRange, swap_unit: int = 1) -> None:
        self._range, self._swap_unit = byte_range, swap_unit

    def read(self, region: Region, verify: bool) -> Work:
        yield self.as_copy(region)

    def verify(self) -> Work:
        yield self.as_copy(None)

    def plain_bytes(self) -> ByteRange | None:
        return self._range if self._swap_unit == 1 else None

    def as_copy(self, region: Region | None) -> Copy:
        return self._range.copy_to(region, self._swap_unit)


# Takes a name and `verify`. Returns all elements in C order, or None if it has no fast path.
Decoder: TypeAlias = Callable[[str, bool], Array | None]


class SmallTensorBatch(Batch):
    """Many small tensors decoded in one loop, for formats whose bytes cannot just be copied.

    Each is given as its name, its size, and the array to fill or None to only verify it. A tensor
    that `decode` declines or fails on falls back to its ordinary payload.
    """

    def __init__(
        self,
        tensors: list[tuple[str, int, Array | None]],
        decode: Decoder,
        open_payload: Callable[[str], Payload],
    ) -> None:
        self._tensors, self._decode, self._open_payload = tensors, decode, open_payload

    def run(self, verify: bool) -> Iterator[int | Extract]:
        unreported = 0
        for name, size, out in self._tensors:
            try:
                elements = self._decode(name, verify)
            except (CheckpointError, ValueError):
                elements = None
            if elements is None:
                payload = _LazyPayload(functools.partial(self._open_payload, name))
                yield Extract(name, payload, None if out is None else Region.whole(out), size)
                continue
            if out is not None:
                out[...] = elements.reshape(out.shape)
            unreported += size
            if unreported >= SEGMENT_BYTES:
                yield unreported
                unreported = 0
        yield unreported


class _LazyPayload(Payload):
    """A payload that is opened on first use, where an error is attributed to its tensor."""

    def __init__(self, open_payload: Callable[[], Payload]) -> None:
        self._open = open_payload

    def read(self, region: Region, verify: bool) -> Work:
        return self._open().read(region, verify)

    def verify(self) -> Work:
        return self._open().verify()
