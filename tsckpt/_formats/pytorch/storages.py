"""Reads and verifies storages: ranges of bytes, of which any number of tensors are views."""

import abc
from collections.abc import Callable

from zlib_ng import zlib_ng

from tsckpt._core.errors import Subject
from tsckpt._formats.archive import Member, MemberCache, ProcessLock
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import Scratch

_BLOCK_BYTES = 1 << 20  # small enough to still be in the CPU's cache when checksummed
COUNT_BYTES = 8  # before each storage of a legacy file


class Storage(abc.ABC):
    """One storage. Creating it reads nothing. Each method takes the subject for its errors."""

    source: SourceFile
    size: int
    crc: int | None = None
    is_compressed = False

    @property
    def has_crc(self) -> bool:
        return self.crc is not None

    @abc.abstractmethod
    def in_file(self, subject: Subject) -> ByteRange:
        """Return the range of its uncompressed bytes. Reading that range checks no CRC."""

    def check(self, subject: Subject, scratch: Scratch) -> None:
        """Raise if the storage is damaged. If it has a CRC, the first call reads all of it."""
        self.in_file(subject)

    def read_checked(self, out: memoryview, subject: Subject) -> None:
        """Read the whole storage into `out`, and raise if it is damaged."""
        self.in_file(subject).read_into(0, out, verify=False)

    @abc.abstractmethod
    def forget(self) -> None:
        """Discard the result of earlier checks, so that the next one reads the file again."""


class LegacyStorage(Storage):
    """A storage in a legacy file. Only the element count before it can be checked."""

    def __init__(self, source: SourceFile, offset: int, count: int, size: int) -> None:
        self.source, self.size, self._offset, self._count = source, size, offset, count
        self._is_checked = False

    def in_file(self, subject: Subject) -> ByteRange:
        stored = ByteRange(self.source, self._offset + COUNT_BYTES, self.size, None, subject)
        if not self._is_checked:
            count = int.from_bytes(self.source.read(self._offset, COUNT_BYTES, subject), "little")
            if count != self._count:
                raise stored.damage(f"has a storage of {count} elements, and not {self._count}")
            self._is_checked = True
        return stored

    def forget(self) -> None:
        self._is_checked = False


class ZipStorage(Storage):
    """A storage in a zip member. PyTorch can be told to write 0 instead of its CRC."""

    def __init__(self, member: Member, cache: MemberCache) -> None:
        self.source, self.size = member.source, member.size
        self.crc, self.is_compressed = member.info.CRC or None, member.is_compressed
        self._member, self._cache, self._lock = member, cache, ProcessLock()
        self._start: int | None = None
        self._found_crc: int | None = None

    def in_file(self, subject: Subject) -> ByteRange:
        if self.is_compressed:
            return self._cache.spooled(self._member, subject).with_subject(subject)
        if self._start is None:
            self._start = self._member.start(subject)
        return ByteRange(self.source, self._start, self.size, None, subject)

    def check(self, subject: Subject, scratch: Scratch) -> None:
        with self._lock():  # other views of it wait, rather than repeat the scan
            if self._found_crc is None:
                self._found_crc = self._scan(subject, lambda _, size: scratch.take(size))
        self._check_crc(self._found_crc, subject)

    def read_checked(self, out: memoryview, subject: Subject) -> None:
        self._found_crc = crc = self._scan(subject, lambda at, size: out[at : at + size])
        self._check_crc(crc, subject)

    def forget(self) -> None:
        self._found_crc = None

    def _scan(self, subject: Subject, buffer_for: Callable[[int, int], memoryview]) -> int:
        """Read the storage block by block into `buffer_for(start, size)`, and return its CRC."""
        crc = start = 0
        if self.is_compressed:
            for data in self._member.segments(subject):  # which checks the CRC itself
                buffer_for(start, len(data))[:] = data
                start += len(data)
            return self._member.info.CRC
        stored = self.in_file(subject)
        for start in range(0, self.size, _BLOCK_BYTES):
            block = buffer_for(start, min(_BLOCK_BYTES, self.size - start))
            self.source.read_into(stored.offset + start, block, subject)
            crc = zlib_ng.crc32(block, crc)
        return crc

    def _check_crc(self, crc: int, subject: Subject) -> None:
        if self.has_crc and crc != self.crc:
            raise self.in_file(subject).damage("fails its checksum")
