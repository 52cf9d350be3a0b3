"""The parts of a read plan that formats share: slice lookup, raw payloads and batches."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from tsckpt._core.boxes import BoxTree, find_gap
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._core.selection import Region, positions_within
from tsckpt._core.slices import WHOLE, Box, box_of, format_extents, shape_of, whole_box
from tsckpt._core.types import Array
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.engine._engine import Copy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Batch, Extract, Payload, Work
from tsckpt._transfer.workers import SEGMENT_BYTES


class SliceLayout:
    """The boxes of one tensor's stored slices, which may leave gaps.

    A job's checkpoint has a slice for each rank, and a rank needs few of them. So Python works only
    on those that a selection touches. The methods raise `DataLossError` for malformed slices, and
    for any among those that overlap. The caller adds context.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry, self._tree = entry, _tree_of(entry) if entry.slices else None

    def box(self, number: int) -> Box:
        return self._tree.box(number) if self._tree else whole_box(self._entry.shape)

    def all_boxes(self) -> list[Box]:
        numbers = list(range(len(self._entry.slices) or 1))
        self._require_disjoint(numbers)
        return list(map(self.box, numbers))

    def touching(self, ranges: Box) -> list[int]:
        """Return the numbers of the slices that hold any element of a selection."""
        if not all(ranges):
            return []
        if self._tree is None:
            return [0]
        self._require_disjoint(nearby := self._tree.touching(ranges))
        return [number for number in nearby if all(positions_within(ranges, self.box(number)))]

    def find_gap(self, ranges: Box, touching: list[int]) -> Box | None:
        """Return a part of the selection that none of the `touching` slices covers, if any."""
        if self._tree is None:
            return None
        parts = [positions_within(ranges, self.box(number)) for number in touching]
        gap = find_gap(parts, whole_box(shape_of(ranges)))
        if gap is None:
            return None
        return tuple(
            range(axis[part.start], axis[part.stop - 1] + 1)
            for axis, part in zip(ranges, gap, strict=True)
        )

    def _require_disjoint(self, numbers: list[int]) -> None:
        if (
            self._tree
            and len(numbers) > 1
            and (found := self._tree.subtree(numbers).find_overlap())
        ):
            first, second = (format_extents(self._entry.slices[numbers[i]]) for i in found)
            raise DataLossError(f"has slices that overlap: {first} and {second}")


def _tree_of(entry: Entry) -> BoxTree:
    """Return the tree of an entry's slices, doing in NumPy what `box_of` does for each."""
    slices, shape, flat = (
        entry.slices,
        np.array(entry.shape, np.int64),
        itertools.chain.from_iterable,
    )
    if set(map(len, slices)) == {len(shape)}:
        numbers = np.fromiter(flat(flat(slices)), np.int64, 2 * len(slices) * len(shape))
        extents = numbers.reshape(len(slices), len(shape), 2)
        start, length = extents[..., 0], extents[..., 1]
        length = np.where((start == WHOLE[0]) & (length == WHOLE[1]), shape, length)
        if ((start >= 0) & (length >= 0) & (length <= shape - start)).all():
            return BoxTree(start, start + length)
    try:
        return BoxTree.of([box_of(extents, entry.shape) for extents in slices])
    except InvalidArgumentError as error:  # which names the slice
        raise DataLossError(f"is malformed: {error.reason}") from None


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
