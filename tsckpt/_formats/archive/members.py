"""A `SourceFile` as the file object that Python's own parsers want.

An archive's directory, and the bytes of its members.

Keeps compressed members unpacked, since each can be unpacked only from its start.
"""

import contextlib
import io
import os
import struct
import sys
import threading
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any, NamedTuple

from tsckpt._core.errors import AS_SENTENCE, CheckpointError, DataLossError, Subject
from tsckpt._formats.cache import DecodedCache
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import SEGMENT_BYTES

_MAX_GAP_BYTES = 16 << 10
ARCHIVE = Subject("the archive")
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the two fields that follow it
_END_MARK = b"PK\x05\x06"
_END_RECORD = struct.Struct("<10xH10x")  # has the count of members; a comment may follow it
_MAX_SHORT = 0xFFFF
# What zipfile and NumPy raise for malformed input.
_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, TokenError, struct.error),
    *(RuntimeError, ValueError, TypeError, LookupError, OverflowError),
)
_MAX_SPOOLED_MEMBERS = 4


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


class Member(NamedTuple):
    """One file in an archive. The first `skipped` bytes are checked with it, but not wanted."""

    source: SourceFile
    info: zipfile.ZipInfo
    archive_start: int = 0
    skipped: int = 0

    @property
    def is_compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED

    @property
    def size(self) -> int:
        """Once it is unpacked."""
        return self.info.file_size - self.skipped

    def in_file(self, subject: Subject) -> ByteRange:
        """The bytes of a member that is not compressed, unchecked."""
        return ByteRange(self.source, self.start(subject) + self.skipped, self.size, None, subject)

    def segments(self, subject: Subject) -> Iterator[bytes]:
        """Its bytes, in whole elements of any dtype. The CRC is compared at their end."""
        if self.info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise subject.error(DataLossError, self.source.path, "is packed in an unknown way")
        # Not through the ZipFile, whose lock a forked process could find held.
        packed = SeekableSource(self.source, subject, self.start(subject), self.source.size)
        with as_damage(self.source.path, "is damaged", subject):
            file, done = zipfile.ZipExtFile(packed, "r", self.info), 0
            file.read(self.skipped)
            while data := file.read(SEGMENT_BYTES):
                done += len(data)
                if done < self.size and len(data) < SEGMENT_BYTES:
                    break
                yield data
            if done != self.size:
                raise ValueError(f"it has {done} of its {self.size} bytes")

    def start(self, subject: Subject, file: ReadAhead | None = None) -> int:
        """Where in the source its stored bytes begin."""
        offset = self.archive_start + self.info.header_offset
        header = (file or self.source).read(offset, _LOCAL_HEADER.size, subject)
        return offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(header)))


def open_archive(source: SourceFile, start: int, stop: int) -> zipfile.ZipFile:
    """Reads the directory of the archive that lies there. Call it within `as_damage`."""
    file = SeekableSource(source, ARCHIVE, start, stop)
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):
            raise
        raise ValueError(f"it is cut off, or its directory is damaged ({error})") from None
    _check_member_count(file, stop - start, len(archive.infolist()))
    return archive


def _check_member_count(file: SeekableSource, size: int, found: int) -> None:
    """The directory has no checksum, and zipfile passes over members that damage to it hides."""
    for tail_size in _END_RECORD.size, _END_RECORD.size + _MAX_SHORT:
        file.seek(max(size - tail_size, 0))
        if (tail := file.read()).startswith(_END_MARK):
            break
    start = tail.rindex(_END_MARK, 0, len(tail) - _END_RECORD.size + len(_END_MARK))
    (stated,) = _END_RECORD.unpack_from(tail, start)
    if stated not in (found & _MAX_SHORT, _MAX_SHORT):  # the field is too short for a large count
        raise ValueError(f"its directory lists {found} of its {stated} members")


def member_names(source: SourceFile) -> list[str]:
    """To tell what an archive is. If its directory is lost, that is only its first name."""
    with contextlib.suppress(DataLossError), as_damage(source.path, "is damaged", ARCHIVE):
        return open_archive(source, 0, source.size).namelist()
    if source.size < _LOCAL_HEADER.size:
        return []
    length, _ = _LOCAL_HEADER.unpack(source.read(0, _LOCAL_HEADER.size, ARCHIVE))
    file = SeekableSource(source, ARCHIVE, _LOCAL_HEADER.size, source.size)
    return [file.read(length).decode(errors="replace")]


@contextlib.contextmanager
def as_damage(path: str, fault: str, subject: Subject) -> Iterator[None]:
    callers_error = sys.exception()
    try:
        yield
    except _FAULTS as error:
        if isinstance(error, CheckpointError) and error.path is not None:
            raise
        if isinstance(cause := error.__context__, OSError) and cause is not callers_error:
            raise cause from None  # zipfile calls any file bad that it cannot read
        reason = f"{fault}: {error!s:.200}"
        raise subject.error(DataLossError, path, reason, AS_SENTENCE) from None


class ProcessLock:
    """A lock of which a forked process has its own, as it could wait for ever for its parent's."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


class Unpacked:
    """The members of one checkpoint that were last decompressed, for the next part of each."""

    def __init__(self) -> None:
        self.in_memory = DecodedCache()
        self._spooled: dict[Member, ByteRange] = {}
        self._lock = ProcessLock()

    def spooled(self, member: Member, subject: Subject) -> ByteRange:
        with self._lock():  # threads wait for the one that is at it
            elements = self._spooled.pop(member, None) or _spool(member, subject)
            self._spooled[member] = elements
            if len(self._spooled) > _MAX_SPOOLED_MEMBERS:
                del self._spooled[next(iter(self._spooled))]
        return elements

    def clear(self) -> None:
        self.in_memory.clear()
        self._spooled = {}


def _spool(member: Member, subject: Subject) -> ByteRange:
    """The file is removed at once, and lasts for as long as it is held open."""
    with contextlib.closing(temporary_staging()) as staging:
        output = Output(staging.create_spool())
        for data in member.segments(subject):
            output.write(data)
        return ByteRange(SourceFile(staging.fs, output.finish()), 0, member.size, None, subject)
