"""Writes an uncompressed zip archive to an `Output`, as PKWARE's APPNOTE specifies it.

    member       a local header, the bytes, and a descriptor with their CRC and size
    directory    a record for each member
    end          zip64's end record and its locator if a field is too short, and the end record

Nothing is written twice, so the file may be an upload. `zipfile` would checksum and write on one
thread, and cannot align members.
"""

import struct

from zlib_ng import zlib_ng

from tsckpt._transfer.output import Output, Stream
from tsckpt._transfer.workers import Scratch

ALIGNMENT = 64  # of each member's bytes, so that they can be mapped
MAX_NAME_BYTES = 0xFFFF
_ZIP64_SIZE = 0xFFFFFFFF  # from here on, a size or an offset is in zip64's extra field
_ZIP64_COUNT = 0xFFFF
_VERSION, _ZIP64_VERSION = 20, 45
# The flags (a descriptor follows; the name is UTF-8), no compression, and the first day of 1980.
_METHOD_AND_TIME = struct.pack("<4H", 1 << 3 | 1 << 11, 0, 0, 0x21)
_EXTRA_HEADER = struct.Struct("<HH")  # an id and a size
_ZIP64_ID, _PADDING_ID = 1, 0x4246  # the second is PyTorch's
_LOCAL_HEADER = struct.Struct("<4sH8s3I2H")
_DIRECTORY_RECORD = struct.Struct("<4s2H8s3I2H10xI")
_ZIP64_END = struct.Struct("<4sQ2H8x4Q")


class ArchiveWriter:
    """Appends members one at a time, and checksums each on the threads that write it."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._directory, self._count = bytearray(), 0

    def add(self, name: str, *streams: Stream) -> None:
        """Write a member that consists of those streams, which are consumed before this returns."""
        key, offset, crc = name.encode(), self._output.size, 0
        size = sum(stream.size for stream in streams)
        self._output.write(_local_header(key, offset, size))
        for stream in streams:
            crc = self._write_stream(stream, crc)
        layout = "<4sIQQ" if size >= _ZIP64_SIZE else "<4sIII"
        self._output.write(struct.pack(layout, b"PK\x07\x08", crc, size, size))
        self._directory += _directory_record(key, offset, size, crc)
        self._count += 1

    def finish(self) -> str:
        """Write the directory, complete the file, and return its path."""
        output, count = self._output, self._count
        start, size = output.size, len(self._directory)
        output.write(memoryview(self._directory))
        if count >= _ZIP64_COUNT or start + size >= _ZIP64_SIZE:
            fields = _ZIP64_VERSION, _ZIP64_VERSION, count, count, size, start
            output.write(_ZIP64_END.pack(b"PK\x06\x06", _ZIP64_END.size - 12, *fields))
            output.write(struct.pack("<4s4xQI", b"PK\x06\x07", start + size, 1))
        count = min(count, _ZIP64_COUNT)
        output.write(struct.pack("<4s4x2H2I2x", b"PK\x05\x06", count, count, *_short(size, start)))
        return output.finish()

    def _write_stream(self, stream: Stream, crc: int) -> int:
        """Write a stream, and return the CRC of the bytes that `crc` covers, followed by it."""
        segments: list[tuple[int, int, int]] = []  # the start, size and CRC of each

        def fill(start: int, out: memoryview, scratch: Scratch) -> None:
            stream.fill(start, out, scratch)
            # Of the copy, so that it is right even if the array changes meanwhile.
            segments.append((start, len(out), zlib_ng.crc32(out)))

        self._output.stream(stream._replace(content=fill))
        for _, size, own in sorted(segments):
            crc = zlib_ng.crc32_combine(crc, own, size)
        return crc


def _local_header(name: bytes, offset: int, size: int) -> bytes:
    """Return the header of a member at `offset`, padded so that the member's bytes are aligned."""
    is_large = size >= _ZIP64_SIZE
    extra = _zip64_field([0, 0] if is_large else [])  # the real sizes are in the descriptor
    padding = -(offset + _LOCAL_HEADER.size + len(name + extra) + _EXTRA_HEADER.size) % ALIGNMENT
    extra += _EXTRA_HEADER.pack(_PADDING_ID, padding) + bytes(padding)
    version, sizes = (_ZIP64_VERSION, _short(size, size)) if is_large else (_VERSION, [0, 0])
    fields = version, _METHOD_AND_TIME, 0, *sizes, len(name), len(extra)
    return _LOCAL_HEADER.pack(b"PK\x03\x04", *fields) + name + extra


def _directory_record(name: bytes, offset: int, size: int, crc: int) -> bytes:
    extra = _zip64_field([number for number in (size, size, offset) if number >= _ZIP64_SIZE])
    version = _ZIP64_VERSION if extra else _VERSION
    fields = _METHOD_AND_TIME, crc, *_short(size, size), len(name), len(extra), *_short(offset)
    return _DIRECTORY_RECORD.pack(b"PK\x01\x02", version, version, *fields) + name + extra


def _zip64_field(numbers: list[int]) -> bytes:
    count = len(numbers)
    return struct.pack(f"<HH{count}Q", _ZIP64_ID, 8 * count, *numbers) if count else b""


def _short(*numbers: int) -> list[int]:
    """Return sizes or offsets for 32-bit fields, in which all ones refer to a zip64 field."""
    return [number if number < _ZIP64_SIZE else 0xFFFFFFFF for number in numbers]
