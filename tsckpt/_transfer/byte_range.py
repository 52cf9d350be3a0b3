"""A checksummed range of a file.

The formats hold one CRC for a whole range. CRCs of its chunks combine into that one, so threads
can share a range, and once the chunks' CRCs are known, any part can be checked by itself.
"""

from typing import NamedTuple

import numpy as np

from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.selection import Region
from tsckpt._core.types import Buffer
from tsckpt._kernels.encoding import _crc32c
from tsckpt._kernels.engine._plan import Copy
from tsckpt._storage.source import SourceFile
from tsckpt._transfer import copying
from tsckpt._transfer.workers import ONE_THREAD, SEGMENT_BYTES

_MIN_CHUNK_BYTES = 4096


class ChunkCrcs(NamedTuple):
    """The CRC of each chunk of a range."""

    size: int  # of each chunk but the last
    packed: bytes


class ByteRange:
    """Bytes that a file has been found to have room for, and their CRC if the format has one."""

    def __init__(
        self, source: SourceFile, offset: int, size: int, crc: int | None, subject: Subject
    ) -> None:
        source.require(offset, size, subject)
        self.source, self.offset, self.size, self.crc = source, offset, size, crc
        self.subject = subject
        self.chunks: ChunkCrcs | None = None

    def offer(self, chunks: ChunkCrcs) -> None:
        """Takes chunk CRCs from the file, if they combine into the CRC of the whole."""
        fits_segments = chunks.size >= _MIN_CHUNK_BYTES and SEGMENT_BYTES % chunks.size == 0
        if fits_segments and len(chunks.packed) == 4 * len(range(0, self.size, chunks.size)):
            crc = _crc32c.combine_chunks(chunks.packed, chunks.size, self.size)
            self.chunks = chunks if crc == self.crc else None

    def learn(self, chunk_size: int, packed: bytes) -> None:
        """Takes chunk CRCs from the engine, which has checked all of the range."""
        self.chunks = ChunkCrcs(chunk_size, packed)

    def about(self, subject: Subject) -> "ByteRange":
        return ByteRange(self.source, self.offset, self.size, self.crc, subject)

    def copy_to(self, region: Region | None, swap_unit: int = 1) -> Copy:
        """With no window it is only checked, which even without a CRC finds bytes that are gone."""
        return Copy(self, region, swap_unit if region else 1)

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

    def check(self) -> None:
        """In this thread, unless all of it has been found sound before."""
        if self.chunks is None:
            copying.run([self.copy_to(None)], True, ONE_THREAD)

    def read_into(self, start: int, out: Buffer, verify: bool) -> None:
        """In this thread."""
        if len(out):
            wanted = range(start, start + len(out))
            region = Region((self.size,), (wanted,), np.frombuffer(out, np.uint8))
            copying.run([self.copy_to(region)], verify, ONE_THREAD)
        elif verify:
            self.check()
