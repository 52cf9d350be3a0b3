"""Reads a member of an .npz. It can be checked, or decompressed, only from its start to its end."""

import contextlib
import os
import threading
from collections.abc import Hashable

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.selection import Window
from tsckpt._formats.cache import DecodedCache
from tsckpt._formats.npz.member import Member
from tsckpt._storage.source import Source
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.plan import Payload, Work

_HELD_BYTES = 4 << 20
_MAX_SPOOLED_MEMBERS = 4


class Unpacked:
    """The members of one archive that were last decompressed, for the next part of each."""

    def __init__(self) -> None:
        self.in_memory = DecodedCache()
        self._spooled: dict[Hashable, ByteRange] = {}
        self._locks: dict[int, threading.Lock] = {}

    def spooled(self, member: Member) -> ByteRange:
        # Threads wait for the one that is at it. A forked process could wait for ever.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            elements = self._spooled.pop(member.subject, None) or _spool(member)
            self._spooled[member.subject] = elements
            if len(self._spooled) > _MAX_SPOOLED_MEMBERS:
                del self._spooled[next(iter(self._spooled))]
        return elements

    def clear(self) -> None:
        self.in_memory.clear()
        self._spooled = {}


def _spool(member: Member) -> ByteRange:
    """The file is removed at once, and lasts for as long as it is held open."""
    with contextlib.closing(temporary_staging()) as staging:
        output = Output(staging.create_spool())
        for data in member.segments():
            output.write(data)
        return ByteRange(Source(staging.fs, output.finish()), 0, member.size, None, member.subject)


class MemberPayload(Payload):
    """A whole read takes one pass. So does the first part, which later ones need not repeat."""

    def __init__(self, member: Member, dtype: DType, unpacked: Unpacked) -> None:
        self._member, self._dtype, self._unpacked = member, dtype, unpacked
        self._swap_unit = 1 if member.dtype.isnative else dtype.swap_unit
        self._is_checked = False

    def read(self, window: Window, verify: bool) -> Work:
        member = self._member
        is_held = member.is_compressed and member.size <= _HELD_BYTES and not window.is_whole
        if is_held or self._dtype is STRING:
            return self._read_from_memory(window)
        if member.is_fortran:
            window = Window(window.shape[::-1], window.ranges[::-1], window.out.T)
        if window.is_whole and (verify or member.is_compressed):
            return self._read_in_one_pass(window)
        return self._read_in_place(window, verify)

    def verify(self) -> Work:
        return (0 for _ in self._member.segments())

    def plain_bytes(self) -> ByteRange | None:
        member = self._member
        is_rearranged = member.is_fortran or self._swap_unit > 1 or self._dtype is STRING
        return None if member.is_compressed or is_rearranged else member.in_file()

    def _read_from_memory(self, window: Window) -> Work:
        cache, key = self._unpacked.in_memory, self._member.subject
        if (array := cache.get(key)) is None:
            array = self._member.array()
            if not window.is_whole:
                cache.put(key, array, self._member.size)
        window.out[...] = window.pick(array)
        yield window.out.nbytes

    def _read_in_one_pass(self, window: Window) -> Work:
        scatter, position = _copy.Scatter(window.out, window.shape, window.ranges), 0
        for data in self._member.segments():
            if self._swap_unit > 1:
                data = np.frombuffer(data, f"u{self._swap_unit}").byteswap().tobytes()
            yield scatter.fill(data, position)
            position += len(data)

    def _read_in_place(self, window: Window, verify: bool) -> Work:
        if self._member.is_compressed:
            elements = self._unpacked.spooled(self._member)
        else:
            if verify and not self._is_checked:
                yield from self.verify()
                self._is_checked = True
            elements = self._member.in_file()
        yield elements.copy_to(window, self._swap_unit)
