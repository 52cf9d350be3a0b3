"""Keeps compressed members unpacked, since each can be unpacked only from its start."""

import contextlib
import os
import threading

from tsckpt._core.errors import Subject
from tsckpt._formats.archive.members import Member
from tsckpt._formats.cache import DecodedCache
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output

_MAX_SPOOLED_MEMBERS = 4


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
