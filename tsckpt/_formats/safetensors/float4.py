"""Packs and unpacks F4: two elements in each byte, low half first. NumPy gives each a byte."""

import numpy as np

from tsckpt._core.boxes import cut, volume
from tsckpt._core.selection import Region, positions_within, region
from tsckpt._core.slices import Box
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Stream
from tsckpt._transfer.plan import Payload, Work
from tsckpt._transfer.workers import Scratch

_ELEMENTS_AT_ONCE = 1 << 20


class Float4Payload(Payload):
    """Unpacks the rows that a region touches, a few at a time."""

    def __init__(self, stored: ByteRange) -> None:
        self._stored = stored

    def read(self, wanted: Region, verify: bool) -> Work:
        rows = range(wanted.ranges[0][0], wanted.ranges[0][-1] + 1)
        for box in cut((rows, *map(range, wanted.shape[1:])), _ELEMENTS_AT_ONCE):
            if all(positions_within(wanted.ranges, box)):
                yield self._read_box(wanted, box)

    def verify(self) -> Work:
        yield self._stored.copy_to(None)

    def _read_box(self, wanted: Region, box: Box) -> int:
        """Unpack one contiguous box, copy its wanted part out, and return that part's size."""
        first = int(np.ravel_multi_index([axis.start for axis in box], wanted.shape))
        count = volume(box)
        pairs = np.frombuffer(self._stored.peek(first // 2, (first % 2 + count + 1) // 2), np.uint8)
        halves = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1)[first % 2 :][:count]
        part = region(wanted.ranges, wanted.out, box)
        part.out.view(np.uint8)[...] = part.pick(halves)
        return part.out.nbytes


def packed(elements: Stream) -> Stream:
    """Return a stream that packs a stream of one element per byte into two per byte."""

    def fill(start: int, out: memoryview, scratch: Scratch) -> None:
        elements.fill(2 * start, buffer := scratch.take(2 * len(out)), scratch.second)
        halves = np.frombuffer(buffer, np.uint8)
        np.bitwise_or(halves[::2] & 15, halves[1::2] << 4, out=np.frombuffer(out, np.uint8))

    return elements._replace(size=elements.size // 2, content=fill)
