"""Reads and writes the payload of a V2 string tensor.

    payload = a varint length for each string, uint32 M, all the strings' bytes
    L       = the lengths as uint32s, except that one of 2**32 or more is a uint64
    M       = the masked CRC of L

The entry's CRC is of L, M and the strings' bytes.
"""

import numpy as np

from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._formats.tensorflow.strings import batches, string_stream
from tsckpt._kernels.encoding import _crc32c, _strings, _wire
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.plan import Payload, Work
from tsckpt._transfer.workers import Scratch
from tsckpt._values.arrays import lengths_of

_MAX_VARINT_BYTES = 10
_BATCH_BYTES = 16 << 20


def write_strings(output: Output, strings: Array) -> int:
    """Append the payload to `output`, and return its CRC."""
    lengths = lengths_of(strings)
    varints = np.empty(_MAX_VARINT_BYTES * len(lengths), np.uint8)
    output.write(varints[: _wire.encode(lengths, "u", 8, varints)].tobytes())
    masked_crc, crc = _checksums(lengths, is_big_endian=False)
    output.write(masked_crc)
    stream = string_stream(strings, lengths)
    return _crc32c.combine(crc, output.stream(stream), stream.size)


def _checksums(lengths: Array, is_big_endian: bool) -> tuple[bytes, int]:
    """Return M, and the CRC of L and M, as the module's docstring defines them."""
    order, crc, done = ">" if is_big_endian else "<", 0, 0
    for wide in [*np.flatnonzero(lengths >> np.uint64(32)), len(lengths)]:
        crc = _crc32c.crc32c(lengths[done:wide].astype(f"{order}u4"), crc)
        crc = _crc32c.crc32c(lengths[wide : wide + 1].astype(f"{order}u8"), crc)
        done = wide + 1
    masked_crc = np.array(_crc32c.mask(crc), f"{order}u4").tobytes()
    return masked_crc, _crc32c.crc32c(masked_crc, crc)


class StringPayload(Payload):
    """A string tensor. After a partial read, it remembers where each string starts."""

    def __init__(self, byte_range: ByteRange, count: int, is_big_endian: bool) -> None:
        self._range, self._count, self._is_big_endian = byte_range, count, is_big_endian
        self._parsed: tuple[Array, ByteRange] | None = None

    def read(self, region: Region, verify: bool) -> Work:
        offsets, text = parsed = self._parsed or self._parse()
        self._parsed = None if region.is_whole else parsed
        starts, stops = region.pick(offsets[:-1]).ravel(), region.pick(offsets[1:]).ravel()
        in_place = region.out.flags.c_contiguous
        strings = region.out.reshape(-1) if in_place else np.empty(len(starts), object)
        scratch = Scratch()
        for batch in batches(starts, stops, _BATCH_BYTES):
            base = int(starts[batch.start])
            data = scratch.take(int(stops[batch.stop - 1]) - base)
            text.read_into(base, data, verify)
            _strings.split(data, base, starts[batch], stops[batch], strings[batch])
            yield strings[batch].nbytes
        if not in_place:
            region.out[...] = strings.reshape(region.out.shape)

    def verify(self) -> Work:
        if self._range.size:
            yield self._parse()[1].copy_to(None)

    def _parse(self) -> tuple[Array, ByteRange]:
        """Return the strings' boundary offsets, and the byte range that they index."""
        byte_range = self._range
        head = byte_range.peek(0, _MAX_VARINT_BYTES * self._count + 4)
        offsets = np.zeros(self._count + 1, np.uint64)
        lengths = np.empty(self._count, np.uint64)
        try:
            used = _wire.decode(head, "u", 8, lengths)
        except ValueError as error:
            raise byte_range.damage(f"has malformed string lengths: {error}") from None
        masked_crc, crc = _checksums(lengths, self._is_big_endian)
        if masked_crc != head[used : used + 4]:
            raise byte_range.damage("fails the checksum of its string lengths", 0, used + 4)
        text = byte_range.after(used + 4, crc)
        np.cumsum(lengths, out=offsets[1:])
        if offsets[-1] != text.size or (offsets[1:] < lengths).any():  # or the sum wrapped
            raise byte_range.damage("has string lengths that do not add up to its size")
        return offsets, text
