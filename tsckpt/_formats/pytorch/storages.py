"""A storage is a run of bytes in the file, of which any number of tensors are views."""

import abc
import zlib
from collections.abc import Callable

from tsckpt._core.errors import Subject
from tsckpt._formats.archive.members import Member, ProcessLock, Unpacked
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import Scratch

_STEP_BYTES = 1 << 20  # that are still in the CPU's cache when they are checksummed
COUNT_BYTES = 8  # before each storage of a legacy file


class Storage(abc.ABC):
    """Making one reads nothing. Its methods take the subject that their errors are to name."""

    source: SourceFile
    size: int
    has_crc = is_compressed = False

    @abc.abstractmethod
    def in_file(self, subject: Subject) -> ByteRange:
        """Unchecked."""

    def check(self, subject: Subject, scratch: Scratch) -> None:
        """Raises if it is damaged. That takes one pass over all of it, the first time."""
        self.in_file(subject)

    def read_checked(self, out: memoryview, subject: Subject) -> None:
        """All of it."""
        self.in_file(subject).read_into(0, out, verify=False)

    def forget(self) -> None:
        """Makes the next check a new one."""
        return None


class LegacyStorage(Storage):
    """It follows the count of its elements, which is all that there is to check."""

    def __init__(self, source: SourceFile, offset: int, count: int, size: int) -> None:
        self.source, self.size, self._offset, self._count = source, size, offset, count
        self._is_in_place = False

    def in_file(self, subject: Subject) -> ByteRange:
        stored = ByteRange(self.source, self._offset + COUNT_BYTES, self.size, None, subject)
        if not self._is_in_place:
            stated = int.from_bytes(self.source.read(self._offset, COUNT_BYTES, subject), "little")
            if stated != self._count:
                raise stored.damage(f"has a storage of {stated} elements, and not {self._count}")
            self._is_in_place = True
        return stored

    def forget(self) -> None:
        self._is_in_place = False


class ZipStorage(Storage):
    """A member of the archive. PyTorch can be told to write 0 in the place of its CRC."""

    def __init__(self, member: Member, unpacked: Unpacked) -> None:
        self.source, self.size = member.source, member.size
        self.has_crc, self.is_compressed = bool(member.info.CRC), member.is_compressed
        self._member, self._unpacked, self._lock = member, unpacked, ProcessLock()
        self._start: int | None = None
        self._found_crc: int | None = None

    def in_file(self, subject: Subject) -> ByteRange:
        if self.is_compressed:
            return self._unpacked.spooled(self._member, subject).about(subject)
        if self._start is None:
            self._start = self._member.start(subject)
        return ByteRange(self.source, self._start, self.size, None, subject)

    def check(self, subject: Subject, scratch: Scratch) -> None:
        with self._lock():  # its other views wait, and do not make the same pass
            if self._found_crc is None:
                self._found_crc = self._pass_over(subject, lambda _, size: scratch.take(size))
        self._judge(self._found_crc, subject)

    def read_checked(self, out: memoryview, subject: Subject) -> None:
        self._found_crc = crc = self._pass_over(subject, lambda at, size: out[at : at + size])
        self._judge(crc, subject)

    def forget(self) -> None:
        self._found_crc = None

    def _pass_over(self, subject: Subject, room: Callable[[int, int], memoryview]) -> int:
        """Puts each stretch into `room(start, size)`, and gives the CRC of all."""
        crc = start = 0
        if self.is_compressed:
            for data in self._member.segments(subject):  # which checks the CRC itself
                room(start, len(data))[:] = data
                start += len(data)
            return self._member.info.CRC
        stored = self.in_file(subject)
        for start in range(0, self.size, _STEP_BYTES):
            stretch = room(start, min(_STEP_BYTES, self.size - start))
            self.source.read_into(stored.offset + start, stretch, subject)
            crc = zlib.crc32(stretch, crc)
        return crc

    def _judge(self, crc: int, subject: Subject) -> None:
        if self.has_crc and crc != self._member.info.CRC:
            raise self.in_file(subject).damage("fails its checksum")
