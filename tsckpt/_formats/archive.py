"""Reads a zip archive in a `SourceFile`: its directory, and the bytes of its members."""

import contextlib
import io
import os
import struct
import sys
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from tokenize import TokenError
from typing import Any, NamedTuple

from tsckpt._core.errors import AS_SENTENCE, CheckpointError, DataLossError, Subject
from tsckpt._formats.cache import DecodedCache
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import SEGMENT_BYTES

_MAX_GAP_BYTES = 16 << 10  # a longer skip forward resets the read-ahead
_ARCHIVE = Subject("the archive")
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the two fields that follow it
_END_SIGNATURE = b"PK\x05\x06"
_END_RECORD = struct.Struct("<10xH10x")  # has the count of members; a comment may follow it
_MAX_SHORT = 0xFFFF
# What zipfile and NumPy raise for malformed input.
_PARSE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, TokenError, struct.error),
    *(RuntimeError, ValueError, TypeError, LookupError, OverflowError),
)
_MAX_SPOOLED_MEMBERS = 4


class ReadAhead:
    """A read-ahead buffer for short reads that mostly go forward. It is not thread-safe."""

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
    """The range `start:stop` of a source file, as a file object for zipfile and pickle."""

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
    """One file in an archive. Its first `skipped` bytes are under its CRC, but are not returned."""

    source: SourceFile
    info: zipfile.ZipInfo
    archive_start: int = 0
    skipped: int = 0

    @property
    def is_compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED

    @property
    def size(self) -> int:
        """The uncompressed size, without the skipped bytes."""
        return self.info.file_size - self.skipped

    def in_file(self, subject: Subject) -> ByteRange:
        """Return the byte range of an uncompressed member. Reading it checks no CRC."""
        return ByteRange(self.source, self.start(subject) + self.skipped, self.size, None, subject)

    def segments(self, subject: Subject) -> Iterator[bytes]:
        """Yield the uncompressed bytes in segments, and check the CRC at the end.

        No segment splits an element, whatever the dtype.
        """
        if self.info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise subject.error(DataLossError, self.source.path, "is packed in an unknown way")
        # Bypass ZipFile, whose lock a forked process could inherit in the locked state.
        stored = SeekableSource(self.source, subject, self.start(subject), self.source.size)
        with wrap_parse_errors(self.source.path, "is damaged", subject):
            file, done = zipfile.ZipExtFile(stored, "r", self.info), 0
            file.read(self.skipped)
            while data := file.read(SEGMENT_BYTES):
                done += len(data)
                if done < self.size and len(data) < SEGMENT_BYTES:
                    break
                yield data
            if done != self.size:
                raise ValueError(f"it has {done} of its {self.size} bytes")

    def start(self, subject: Subject, file: ReadAhead | None = None) -> int:
        """Return the offset in the source file at which the member's stored bytes begin."""
        offset = self.archive_start + self.info.header_offset
        header = (file or self.source).read(offset, _LOCAL_HEADER.size, subject)
        return offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(header)))


def open_archive(source: SourceFile, start: int, stop: int) -> zipfile.ZipFile:
    """Read the directory of the archive at `start:stop`. Call this inside `wrap_parse_errors`."""
    file = SeekableSource(source, _ARCHIVE, start, stop)
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):
            raise
        raise ValueError(f"it is cut off, or its directory is damaged ({error})") from None
    # zipfile takes any end record near the end, such as that of an archive within a cut-off one.
    if min((info.header_offset for info in archive.infolist()), default=0):
        raise ValueError("it is cut off, or its directory is damaged")
    _check_member_count(file, stop - start, len(archive.infolist()))
    return archive


def _check_member_count(file: SeekableSource, size: int, found: int) -> None:
    """Raise unless zipfile found as many members as the end record declares.

    The directory has no checksum, and zipfile silently skips members that damage to it hides.
    """
    for tail_size in _END_RECORD.size, _END_RECORD.size + _MAX_SHORT:
        file.seek(max(size - tail_size, 0))
        if (tail := file.read()).startswith(_END_SIGNATURE):
            break
    start = tail.rindex(_END_SIGNATURE, 0, len(tail) - _END_RECORD.size + len(_END_SIGNATURE))
    (declared,) = _END_RECORD.unpack_from(tail, start)
    if declared not in (found & _MAX_SHORT, _MAX_SHORT):  # the field is too short for a large count
        raise ValueError(f"its directory lists {found} of its {declared} members")


def member_names(source: SourceFile) -> list[str]:
    """Return the members' names, to identify an archive. Without a directory, just the first."""
    with contextlib.suppress(DataLossError), wrap_parse_errors(source.path, "is damaged", _ARCHIVE):
        return open_archive(source, 0, source.size).namelist()
    if source.size < _LOCAL_HEADER.size:
        return []
    length, _ = _LOCAL_HEADER.unpack(source.read(0, _LOCAL_HEADER.size, _ARCHIVE))
    file = SeekableSource(source, _ARCHIVE, _LOCAL_HEADER.size, source.size)
    return [file.read(length).decode(errors="replace")]


@contextlib.contextmanager
def wrap_parse_errors(path: str, fault: str, subject: Subject) -> Iterator[None]:
    """Turn the errors that parsers raise for malformed input into a `DataLossError`."""
    callers_error = sys.exception()
    try:
        yield
    except _PARSE_ERRORS as error:
        if isinstance(error, CheckpointError) and error.path is not None:
            raise
        if isinstance(cause := error.__context__, OSError) and cause is not callers_error:
            raise cause from None  # an I/O error, which zipfile reports as a bad file
        reason = f"{fault}: {error!s:.200}"
        raise subject.error(DataLossError, path, reason, AS_SENTENCE) from None


@contextlib.contextmanager
def wrap_missing_fields() -> Iterator[None]:
    """Turn a failed lookup in a parsed record into a ValueError, for `wrap_parse_errors`."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        raise ValueError(f"it lacks a field ({error})") from None


class ProcessLock:
    """A lock for each process, as a forked child could wait for ever on its parent's."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


class MemberCache:
    """A cache of one checkpoint's recently decompressed members, for partial reads.

    A member can be decompressed only from its start, so the result is reused for the next part.
    """

    def __init__(self) -> None:
        self.in_memory = DecodedCache()
        self._spooled: dict[Member, ByteRange] = {}
        self._lock = ProcessLock()

    def spooled(self, member: Member, subject: Subject) -> ByteRange:
        """Return a member's bytes in a temporary file, decompressing it unless it is cached."""
        with self._lock():  # so that two threads do not decompress the same member
            elements = self._spooled.pop(member, None) or _spool(member, subject)
            self._spooled[member] = elements
            if len(self._spooled) > _MAX_SPOOLED_MEMBERS:
                del self._spooled[next(iter(self._spooled))]
        return elements

    def clear(self) -> None:
        self.in_memory.clear()
        self._spooled = {}


def _spool(member: Member, subject: Subject) -> ByteRange:
    source = temporary_file(member.segments(subject), member.source.path)
    return ByteRange(source, 0, member.size, None, subject)


def temporary_file(segments: Iterable[bytes], path: str) -> SourceFile:
    """Write a temporary file, which is unlinked at once but held open. Its errors name `path`."""
    with contextlib.closing(temporary_staging()) as staging:
        output = Output(staging.create_spool())
        for data in segments:
            output.write(data)
        source = SourceFile(staging.fs, output.finish())
    source.path = path
    return source
