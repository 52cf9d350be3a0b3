"""One .npy array in a zip archive."""

import contextlib
import io
import os
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tsckpt._core.errors import AS_SENTENCE, CheckpointError, DataLossError, Subject
from tsckpt._core.types import Array
from tsckpt._storage.source import Source
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import SEGMENT_BYTES
from tsckpt._values.arrays import to_array

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the two fields that follow it
_MAX_GAP_BYTES = 16 << 10
# What zipfile and NumPy raise for malformed input.
_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, TokenError),
    *(RuntimeError, ValueError, TypeError, LookupError, OverflowError),
)


class ReadAhead:
    """Serves short reads that mostly go forward from a few long ones. For one thread."""

    def __init__(self, source: Source) -> None:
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


class Member(NamedTuple):
    """What the archive's directory and the array's header say."""

    source: Source
    info: zipfile.ZipInfo
    dtype: np.dtype[Any]
    is_fortran: bool
    header_size: int
    subject: Subject

    @property
    def is_compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED

    @property
    def size(self) -> int:
        """Of the elements, once they are unpacked."""
        return self.info.file_size - self.header_size

    def in_file(self) -> ByteRange:
        """The elements of a member that is not compressed, unchecked."""
        return ByteRange(
            self.source, self._start() + self.header_size, self.size, None, self.subject
        )

    def segments(self) -> Iterator[bytes]:
        """The bytes of the elements, in whole elements. The CRC is compared at their end."""
        done = 0
        with self._open() as file:
            file.read(self.header_size)
            while data := file.read(SEGMENT_BYTES):
                done += len(data)
                if done < self.size and len(data) < SEGMENT_BYTES:
                    break
                yield data
            if done != self.size:
                raise ValueError(f"it has {done} of its {self.size} bytes")

    def plain_elements(self, file: ReadAhead, verify: bool) -> Array | None:
        """All of a small member, if it needs no unpacking or rearranging, and is sound."""
        if self.is_compressed or self.is_fortran:
            return None
        data = file.read(self._start(file), self.info.file_size, self.subject)
        is_whole = self.info.compress_size == self.info.file_size
        if not is_whole or (verify and zlib.crc32(data) != self.info.CRC):
            return None
        return np.frombuffer(data, self.dtype, offset=self.header_size)

    def array(self) -> Array:
        """All of it, checked, with the dtype that reading gives."""
        with self._open() as file:
            array, dtype = to_array(npy.read_array(file))
        return np.asarray(array, dtype.numpy, order="C")

    @contextlib.contextmanager
    def _open(self) -> Iterator[zipfile.ZipExtFile]:
        """Not through the ZipFile, whose lock a forked process could find held."""
        start = self._start()
        with as_damage(self.source.path, "is damaged", self.subject.tensor):
            yield zipfile.ZipExtFile(
                SeekableSource(self.source, self.subject, start), "r", self.info
            )

    def _start(self, file: ReadAhead | None = None) -> int:
        offset = self.info.header_offset
        header = (file or self.source).read(offset, _LOCAL_HEADER.size, self.subject)
        return offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(header)))


@contextlib.contextmanager
def as_damage(path: str, fault: str, tensor: str | None = None) -> Iterator[None]:
    callers_error = sys.exception()
    try:
        yield
    except _FAULTS as error:
        if isinstance(error, CheckpointError) and error.path is not None:
            raise
        if isinstance(cause := error.__context__, OSError) and cause is not callers_error:
            raise cause from None  # zipfile calls any file bad that it cannot read
        raise DataLossError(
            f"{fault}: {error!s:.200}", path=path, tensor=tensor, wording=AS_SENTENCE
        ) from None


class SeekableSource(io.RawIOBase):
    """A Source as the file object that zipfile wants."""

    def __init__(self, source: Source, subject: Subject, position: int = 0) -> None:
        self._source, self._subject, self._position = source, subject, position
        self._file = ReadAhead(source)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._source.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        rest = self._source.size - self._position
        size = rest if size < 0 else min(size, rest)
        if size <= 0:
            return b""
        self._position += size
        return bytes(self._file.read(self._position - size, size, self._subject))
