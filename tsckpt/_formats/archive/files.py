"""A `SourceFile` as the file object that Python's own parsers want."""

import io
import os
from typing import Any

from tsckpt._core.errors import Subject
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.workers import SEGMENT_BYTES

_MAX_GAP_BYTES = 16 << 10


class ReadAhead:
    """Serves short reads that mostly go forward from a few long ones. For one thread."""

    def __init__(self, source: SourceFile) -> None:
        self._source, self._start, self._data = source, 0, memoryview(b"")

    def read(self, offset: int, size: int, subject: Subject) -> memoryview:
        start = offset - self._start
        if not 0 <= start <= len(self._data) - size:
            is_next = 0 <= start <= len(self._data) + _MAX_GAP_BYTES
            ahead = min(2 * len(self._data), SEGMENT_BYTES) if is_next else 0
            count = max(size, min(ahead, self._source.size - offset))
            self._data = memoryview(self._source.read(offset, count, subject))
            self._start, start = offset, 0
        return self._data[start : start + size]


class SeekableSource(io.RawIOBase):
    """The stretch of a source from `start` to `stop`, as a file of its own."""

    def __init__(self, source: SourceFile, subject: Subject, start: int, stop: int) -> None:
        self._file, self._subject = ReadAhead(source), subject
        self._start, self.size, self._position = start, stop - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        rest = self.size - self._position
        size = rest if size < 0 else min(size, rest)
        if size <= 0:
            return b""
        self._position += size
        return bytes(self._file.read(self._start + self._position - size, size, self._subject))

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
