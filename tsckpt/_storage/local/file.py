"""An open local file."""

import contextlib
import errno
import mmap
import os
import stat
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tsckpt._core.errors import was_replaced
from tsckpt._kernels.engine._job import Descriptor
from tsckpt._storage.base import FileStat, LockFile, ReadableFile, WritableFile
from tsckpt._storage.local.system import UNSUPPORTED, calls, ignoring
from tsckpt._storage.retry import TRANSIENT_IN_READS, retried

_T = TypeVar("_T")

# The descriptors that are open.
_readable: set[int] = set()
_writable: set[int] = set()


def stat_of(status: os.stat_result) -> FileStat:
    kinds = stat.S_ISREG(status.st_mode), stat.S_ISDIR(status.st_mode)
    return FileStat(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, *kinds)


class LocalFile(ReadableFile, WritableFile, LockFile):
    """An open file. It closes with its last reference, so never under a thread that is using it."""

    _last_stat: FileStat | None = None
    _buffered: "LocalFile | None" = None  # the original, if this one is for direct I/O

    def __init__(self, path: str, flags: int) -> None:
        self.path, self._flags = path, flags
        numbers = _writable if flags & (os.O_WRONLY | os.O_RDWR) else _readable
        self._open = retried(lambda: Descriptor(calls.open_file(path, flags), numbers))

    @property
    def _descriptor(self) -> int:
        return self._open.number

    def close(self) -> None:
        try:
            self._open.close()
        except OSError as error:  # a share or a bucket's mount may report failed writes here
            error.filename = self.path
            raise

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self.close()

    def stat(self) -> FileStat:
        self._last_stat = stat_of(self._reading(lambda: self._call(os.fstat)))
        return self._last_stat

    def can_stay_open(self) -> bool:
        """A new descriptor is the lowest free one, so it tells how many the program uses."""
        limit = calls.max_open_files()
        return len(_readable) <= limit // 2 and self._descriptor <= limit * 3 // 4

    def descriptor(self) -> int | None:
        return self._descriptor if calls.HAS_POSITIONED_IO else None

    def direct(self) -> Self | None:
        with contextlib.suppress(OSError):
            twin = type(self)(*calls.direct_twin(self._descriptor, self._flags))
            twin.path, twin._buffered = self.path, self
            return twin
        return None

    def read_some(self, offset: int, buffer: memoryview) -> int:
        return self._reading(lambda: self._move(calls.read_at, buffer, offset))

    def _reading(self, call: Callable[[], _T]) -> _T:
        def attempt() -> _T:
            try:
                return call()
            except OSError as error:
                if error.errno == errno.ESTALE:
                    self._reopen()
                raise

        return retried(attempt, TRANSIENT_IN_READS)

    def _reopen(self) -> None:
        """NFS forgets an open file that another host replaced, and may after a fail-over."""
        known = (self._buffered or self)._last_stat
        try:
            again = LocalFile(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise was_replaced(self.path) from None
        if known not in (None, stat_of(os.fstat(again._descriptor))):
            raise was_replaced(self.path)
        os.dup2(again._descriptor, self._descriptor, inheritable=False)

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
        with ignoring(*UNSUPPORTED):  # such a mount decides by itself when bytes are safe
            self._call(calls.sync)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def try_lock(self) -> bool:
        try:
            calls.try_lock(self._descriptor)
        except OSError:  # mounts without locks say so in many ways
            return False
        return True


def _let_go_of_writable_files() -> None:
    """A forked worker that outlives its parent must keep neither its locks nor its disk space.

    The numbers stay taken, since their objects will close them.
    """
    if _writable:
        nothing = os.open(os.devnull, os.O_RDONLY)
        for number in list(_writable):
            os.dup2(nothing, number, inheritable=False)
        os.close(nothing)


calls.after_fork_in_child(_let_go_of_writable_files)
