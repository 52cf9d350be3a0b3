"""Reads a checksummed range of a file, or any selection from it, straight into the user's array.

The formats hold one CRC for a whole range. CRCs of its chunks combine into that one, so threads
can share a range, and once the chunks' CRCs are known, any part can be checked by itself.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tsckpt import _copy
from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.selection import Window
from tsckpt._core.types import Array, Buffer
from tsckpt._kernels import _crc32c
from tsckpt._kernels._plan import Copy
from tsckpt._storage.source import Source
from tsckpt._transfer.workers import SEGMENT_BYTES, Scratch, Work

CHUNK_BYTES = 64 << 10
_TASK_BYTES = 2 << 20  # a huge page, so that threads seldom fault on the same one
_COLD_SEGMENT_BYTES = 4 << 20  # a disk or a network is fastest with long reads
_COLD_DIRECT_SEGMENT_BYTES = 16 << 20  # and these need no buffer
_PAGE_BYTES = 4096  # skipping less than this saves nothing

_Check = Callable[[int, memoryview], None]


class ChunkCrcs(NamedTuple):
    """The CRC of each chunk of a range."""

    size: int  # of each chunk but the last
    packed: bytes


def swap_bytes(buffer: memoryview, unit: int) -> None:
    np.frombuffer(buffer, f"u{unit}").byteswap(inplace=True)


class ByteRange:
    """Bytes that a file has been found to have room for, and their CRC if the format has one."""

    def __init__(
        self,
        source: Source,
        offset: int,
        size: int,
        crc: int | None,
        subject: Subject,
        chunks: ChunkCrcs | None = None,
    ) -> None:
        source.require(offset, size, subject)
        self.source, self.offset, self.size, self.crc = source, offset, size, crc
        self.subject = subject
        self._chunks = chunks

    def offer(self, chunks: ChunkCrcs) -> None:
        """Takes chunk CRCs from the file, if they combine into the CRC of the whole."""
        fits_segments = chunks.size >= _PAGE_BYTES and SEGMENT_BYTES % chunks.size == 0
        if fits_segments and len(chunks.packed) == 4 * len(range(0, self.size, chunks.size)):
            crc = _crc32c.combine_chunks(chunks.packed, chunks.size, self.size)
            self._chunks = chunks if crc == self.crc else None

    def about(self, subject: Subject) -> "ByteRange":
        return ByteRange(self.source, self.offset, self.size, self.crc, subject)

    def copy_to(self, out: Array | None) -> Copy:
        detail, tensor = self.subject
        assert tensor is not None
        return Copy(
            tensor, self.source, self.offset, self.size, self.crc, out, detail, self._chunks
        )

    def damage(self, fault: str, start: int = 0, size: int | None = None) -> DataLossError:
        size = self.size if size is None else size
        return self.source.damage(self.subject, fault, self.offset + start, size)

    def peek(self, start: int, size: int) -> bytearray:
        """Up to `size` bytes, unchecked."""
        return self.source.read(self.offset + start, min(size, self.size - start), self.subject)

    def after(self, size: int, crc: int) -> "ByteRange":
        """The rest of the range after `size` bytes with that CRC. Checking it checks them too."""
        assert self.crc is not None
        rest = self.size - size
        crc = _crc32c.without_head(self.crc, crc, rest)
        return ByteRange(self.source, self.offset + size, rest, crc, self.subject)

    def between(self, head: Buffer, tail: Buffer) -> "ByteRange":
        """The range without its first and last bytes. Checking it checks them too."""
        assert self.crc is not None
        crc = _crc32c.without_tail(self.crc, _crc32c.crc32c(tail), len(tail))
        front = ByteRange(self.source, self.offset, self.size - len(tail), crc, self.subject)
        return front.after(len(head), _crc32c.crc32c(head))

    @property
    def is_checked(self) -> bool:
        return self._chunks is not None

    def verify(self) -> Work:
        """Without a CRC, this still finds bytes that are gone or cannot be read."""
        segments = self._segments(self._segment_bytes(None))
        if self.crc is None:
            return self._transfer(iter(segments), None, None)
        check = self._compare if self._chunks else self._collector(segments)
        return self._transfer(iter(segments), check, None)

    def read(self, window: Window, verify: bool, swap_unit: int = 1) -> Work:
        target = _Target(window, swap_unit)
        if not verify or self.crc is None:
            return self._transfer(self._spans(target, _PAGE_BYTES, 1), None, target)
        if self._chunks is None:
            segments = self._segments(self._segment_bytes(target))
            return self._transfer(iter(segments), self._collector(segments), target)
        spans = self._spans(target, self._chunks.size, self._chunks.size)
        return self._transfer(spans, self._compare, target)

    def read_bytes(self, start: int, out: Buffer, verify: bool) -> Work:
        if not len(out):
            return self.verify() if verify and not self.is_checked else iter(())
        wanted = range(start, start + len(out))
        return self.read(Window((self.size,), (wanted,), np.frombuffer(out, np.uint8)), verify)

    def _segment_bytes(self, target: "_Target | None") -> int:
        is_short_part = self._chunks and target and target.size <= SEGMENT_BYTES
        last = target.scatter.last if target else self.size - 1
        is_direct = target and target.direct(0, self.size)
        if self.size <= SEGMENT_BYTES or is_short_part or self.source.is_cached(self.offset + last):
            return _TASK_BYTES if is_direct else SEGMENT_BYTES
        return _COLD_DIRECT_SEGMENT_BYTES if is_direct else _COLD_SEGMENT_BYTES

    def _segments(self, segment: int) -> list[tuple[int, int]]:
        return list(itertools.pairwise([*range(0, max(self.size, 1), segment), self.size]))

    def _spans(self, target: "_Target", granule: int, unit: int) -> Iterator[tuple[int, int]]:
        """The ranges that hold the selection, widened to multiples of `unit`."""
        stop, segment = 0, self._segment_bytes(target)
        while span := target.scatter.next_span(stop, granule, segment):
            stop = min(span[1] + -span[1] % unit, self.size)
            yield span[0] - span[0] % unit, stop

    def _transfer(
        self, spans: Iterator[tuple[int, int]], check: _Check | None, target: "_Target | None"
    ) -> Work:
        def move(start: int, stop: int, scratch: Scratch) -> int:
            direct = target.direct(start, stop) if target else None
            buffer = direct or scratch.take(stop - start)
            self.source.read_into(self.offset + start, buffer, self.subject)
            if check:
                check(start, buffer)
            if target is None:
                return 0
            return len(direct) if direct else target.fill(buffer, start)

        def move_all(group: list[tuple[int, int]], scratch: Scratch) -> int:
            return sum(move(start, stop, scratch) for start, stop in group)

        own_scratch, min_threaded_bytes = Scratch(), self.source.abilities.min_threaded_bytes
        for _, neighbours in itertools.groupby(spans, lambda span: span[0] // _TASK_BYTES):
            group = list(neighbours)
            if not min_threaded_bytes:  # each read is worth a thread of its own
                yield from (functools.partial(move, *span) for span in group)
            elif sum(stop - start for start, stop in group) < min_threaded_bytes:
                yield move_all(group, own_scratch)
            else:
                yield functools.partial(move_all, group)

    def _collector(self, segments: list[tuple[int, int]]) -> _Check:
        """A check for a pass over all segments. The last to finish judges the whole."""
        found = {start: b"" for start, _ in segments}
        finished = itertools.count(1)

        def collect(start: int, buffer: memoryview) -> None:
            found[start] = _crc32c.chunk_crcs(buffer, CHUNK_BYTES)
            if next(finished) == len(found):
                crcs = b"".join(found.values())
                if _crc32c.combine_chunks(crcs, CHUNK_BYTES, self.size) != self.crc:
                    raise self.damage("fails its checksum")
                self._chunks = ChunkCrcs(CHUNK_BYTES, crcs)

        return collect

    def _compare(self, start: int, buffer: memoryview) -> None:
        assert self._chunks is not None
        size, packed = self._chunks
        if not packed.startswith(_crc32c.chunk_crcs(buffer, size), start // size * 4):
            raise self.damage("fails its checksum", start, len(buffer))


class _Target:
    """Takes a payload's bytes into a window: in place where they need no rearranging."""

    def __init__(self, window: Window, swap_unit: int) -> None:
        self.scatter = _copy.Scatter(window.out, window.shape, window.ranges)
        self.size, self._swap_unit = window.out.nbytes, swap_unit
        self._run = memoryview(b"")
        if self.scatter.is_one_run and swap_unit == 1:
            self._run = window.out.reshape(-1).view(np.uint8).data

    def direct(self, start: int, stop: int) -> memoryview | None:
        first = self.scatter.first
        if first <= start and stop <= first + len(self._run):
            return self._run[start - first : stop - first]
        return None

    def fill(self, buffer: memoryview, start: int) -> int:
        if self._swap_unit > 1:
            swap_bytes(buffer, self._swap_unit)
        return self.scatter.fill(buffer, start)
