"""An open local file."""

import contextlib
import errno
import mmap
import os
import stat
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tsckpt._storage.base import LockFile, ReadableFile, Stamp, WritableFile
from tsckpt._storage.local.system import UNSUPPORTED, calls, ignoring

_T = TypeVar("_T")


def stamp_of(status: os.stat_result) -> Stamp:
    kinds = stat.S_ISREG(status.st_mode), stat.S_ISDIR(status.st_mode)
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, *kinds)


class LocalFile(ReadableFile, WritableFile, LockFile):
    """An open file. It closes with its last reference, so never under a thread that is using it."""

    _descriptor = -1
    _buffered: "LocalFile | None" = None  # the original, if this one is for direct I/O

    def __init__(self, path: str, flags: int) -> None:
        self.path, self._flags = path, flags
        self._descriptor = calls.open_file(path, flags)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def abandon(self) -> None:
        self.close()

    __del__ = close

    def stamp(self) -> Stamp:
        return stamp_of(os.fstat(self._descriptor))

    def descriptor(self) -> int | None:
        return self._descriptor if calls.HAS_POSITIONED_IO else None

    def direct(self) -> Self | None:
        with contextlib.suppress(OSError):
            twin = type(self)(*calls.direct_twin(self._descriptor, self._flags))
            twin.path, twin._buffered = self.path, self
            return twin
        return None

    def read_some(self, offset: int, buffer: memoryview) -> int:
        return self._move(calls.read_at, buffer, offset)

    def is_cached(self, offset: int) -> bool:
        return calls.is_cached(self._descriptor, offset)

    def write_some(self, offset: int, data: memoryview) -> int:
        return self._move(calls.write_at, data, offset)

    def _move(self, function: Callable[..., int], memory: memoryview, offset: int) -> int:
        """A file system may open a file for direct I/O, and then refuse a call's alignment."""
        try:
            return self._call(function, memory, offset)
        except OSError as error:
            if error.errno != errno.EINVAL or self._buffered is None:
                raise
        return self._buffered._call(function, memory, offset)

    def _call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return function(self._descriptor, *arguments)
        except OSError as error:
            error.filename = self.path
            raise

    def reserve(self, offset: int, size: int) -> None:
        calls.reserve(self._descriptor, offset, size)

    def start_writeback(self, offset: int, size: int) -> None:
        calls.write_back(self._descriptor, offset, size, False)

    def await_writeback(self, offset: int, size: int) -> None:
        with ignoring(*UNSUPPORTED):
            self._call(calls.write_back, offset, size, True)

    def sync(self) -> None:
        self._call(calls.sync)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def lock(self, wait: bool) -> bool:
        try:
            calls.lock(self._descriptor, wait)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            return wait
        return True

    def unlock(self) -> None:
        with contextlib.suppress(OSError):
            calls.unlock(self._descriptor)
