"""A range of a file, with its checksum.

The formats store one CRC for a whole range. The CRCs of its chunks combine into that one, so
several threads can verify a range together. Once the chunk CRCs are known, any part of the range
can be verified without reading the rest.
"""

from typing import NamedTuple

import numpy as np

from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.selection import Region
from tsckpt._core.types import Buffer
from tsckpt._kernels.encoding import _crc32c
from tsckpt._kernels.engine._engine import Copy
from tsckpt._storage.source import SourceFile
from tsckpt._transfer import copying
from tsckpt._transfer.workers import ONE_THREAD, SEGMENT_BYTES

_MIN_CHUNK_BYTES = 4096


class ChunkCrcs(NamedTuple):
    """The CRC of each chunk of a range."""

    size: int  # of each chunk but the last
    packed: bytes


class ByteRange:
    """A range of a source file, and its CRC if the format has one.

    The constructor raises unless the range lies within the file. `subject` is what errors name.
    """

    def __init__(
        self, source: SourceFile, offset: int, size: int, crc: int | None, subject: Subject
    ) -> None:
        source.require(offset, size, subject)
        self.source, self.offset, self.size, self.crc = source, offset, size, crc
        self.subject = subject
        self.chunks: ChunkCrcs | None = None

    def adopt_chunk_crcs(self, chunks: ChunkCrcs) -> None:
        """Adopt chunk CRCs that the file stores, if they combine into the CRC of the range."""
        fits_segments = chunks.size >= _MIN_CHUNK_BYTES and SEGMENT_BYTES % chunks.size == 0
        if fits_segments and len(chunks.packed) == 4 * len(range(0, self.size, chunks.size)):
            crc = _crc32c.combine_chunks(chunks.packed, chunks.size, self.size)
            self.chunks = chunks if crc == self.crc else None

    def set_chunk_crcs(self, chunk_size: int, packed: bytes) -> None:
        """Record the chunk CRCs that the engine computed while verifying the whole range."""
        self.chunks = ChunkCrcs(chunk_size, packed)

    def with_subject(self, subject: Subject) -> "ByteRange":
        """Return the same range, with another subject for its errors."""
        return ByteRange(self.source, self.offset, self.size, self.crc, subject)

    def copy_to(self, region: Region | None, swap_unit: int = 1) -> Copy:
        """Return a `Copy` of this range into `region`.

        With no region the bytes are read and verified, but not kept. Even without a CRC, that
        detects a truncated file.
        """
        return Copy(self, region, swap_unit if region else 1)

    def damage(self, fault: str, start: int = 0, size: int | None = None) -> DataLossError:
        """Return the error for damage to `size` bytes from `start`, or to the whole range."""
        size = self.size if size is None else size
        return self.source.damage(self.subject, fault, self.offset + start, size)

    def peek(self, start: int, size: int) -> bytearray:
        """Read up to `size` bytes from `start`, without verifying them."""
        return self.source.read(self.offset + start, min(size, self.size - start), self.subject)

    def after(self, size: int, crc: int) -> "ByteRange":
        """Return the rest of the range after its first `size` bytes, whose CRC is `crc`.

        The result's CRC is derived from this range's, so verifying it verifies those bytes too.
        """
        assert self.crc is not None
        rest = self.size - size
        crc = _crc32c.without_head(self.crc, crc, rest)
        return ByteRange(self.source, self.offset + size, rest, crc, self.subject)

    def between(self, head: Buffer, tail: Buffer) -> "ByteRange":
        """Return the range without `head` and `tail`, its first and last bytes.

        The result's CRC is derived from this range's, so verifying it verifies those bytes too.
        """
        assert self.crc is not None
        crc = _crc32c.without_tail(self.crc, _crc32c.crc32c(tail), len(tail))
        front = ByteRange(self.source, self.offset, self.size - len(tail), crc, self.subject)
        return front.after(len(head), _crc32c.crc32c(head))

    def check(self) -> None:
        """Verify the whole range on the calling thread, unless its chunk CRCs are known."""
        if self.chunks is None:
            copying.run([self.copy_to(None)], True, ONE_THREAD)

    def read_into(self, start: int, out: Buffer, verify: bool) -> None:
        """Fill `out` with the bytes from `start`, on the calling thread."""
        if len(out):
            wanted = range(start, start + len(out))
            region = Region((self.size,), (wanted,), np.frombuffer(out, np.uint8))
            copying.run([self.copy_to(region)], verify, ONE_THREAD)
        elif verify:
            self.check()
