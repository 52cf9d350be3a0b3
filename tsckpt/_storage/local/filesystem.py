"""This operating system's calls, and the errors by which it says "not there" and "cannot".

An open local file.

The local file system.
"""

import contextlib
import errno
import glob
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, Self, TypeVar

from tsckpt._core.errors import was_replaced
from tsckpt._kernels.engine._job import Descriptor
from tsckpt._storage.base import (
    Abilities,
    Access,
    FileStat,
    FileSystem,
    LockFile,
    ReadableFile,
    WritableFile,
)
from tsckpt._storage.paths import URL
from tsckpt._storage.retry import TRANSIENT, TRANSIENT_IN_READS, retried

__all__ = ["ABSENT", "UNSUPPORTED", "calls", "ignoring"]

ABSENT = [errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG]
_KERNELS_ENOTSUPP = 524  # which NFS and Lustre let slip
UNSUPPORTED = [
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, _KERNELS_ENOTSUPP),
    *(errno.ENOTTY, errno.ESPIPE, errno.EPERM),
]

if sys.platform == "win32":
    from tsckpt._storage.local import windows as calls

    ABSENT.append(errno.EINVAL)  # no name there can have the "?" or "*" of a pattern
else:
    from tsckpt._storage.local import posix as calls


@contextlib.contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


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


class LocalFileSystem(FileSystem):
    """The local file system. Relative paths keep their meaning if the working folder changes."""

    abilities = Abilities(
        rename=True,
        link=True,
        lock=True,
        map=True,
        direct_io=calls.HAS_DIRECT_IO,
        write_in_any_order=True,
        create_whole=False,
        publish_by_rename=False,
        exact_names=False,  # a disk may ignore case
        follow_paths_outside=True,
        reads_at_once=None,
        min_threaded_bytes=128 << 10,
    )

    def __init__(self, working_folder: str) -> None:
        self._working_folder = working_folder

    def _full(self, path: str) -> str:
        return os.path.join(self._working_folder, path)

    def reaches(self, path: str) -> bool:
        return not URL.match(path)

    def stat(self, path: str) -> FileStat | None:
        try:
            return stat_of(retried(lambda: os.stat(self._full(path)), TRANSIENT_IN_READS))
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise

    def is_within(self, path: str, folder: str) -> bool:
        parent, outer = (os.path.realpath(self._full(p)) for p in (os.path.dirname(path), folder))
        return PurePath(parent).is_relative_to(outer)

    def names_in(self, folder: str, starts: tuple[str, ...] = ("",)) -> list[str]:
        with ignoring(*ABSENT):
            names = retried(lambda: os.listdir(self._full(folder)), TRANSIENT_IN_READS)
            return names if "" in starts else [name for name in names if name.startswith(starts)]
        return []

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self._working_folder))

    def open(self, path: str) -> LocalFile | None:
        with ignoring(*ABSENT):
            return LocalFile(self._full(path), os.O_RDONLY)
        return None

    def read_start(self, path: str, size: int) -> bytes | None:
        if (file := self.open(path)) is None or not (stat := file.stat()).is_file:
            return None
        return file.read_start(min(size, stat.size))

    def create(self, path: str) -> LocalFile:
        return LocalFile(self._full(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def touch(self, path: str) -> None:
        try:
            LocalFile(self._full(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL).close()
        except FileExistsError:
            os.utime(self._full(path))

    def access(self, path: str) -> Access | None:
        with ignoring(*ABSENT):
            return retried(lambda: calls.access_of(self._full(path)), TRANSIENT_IN_READS)
        return None

    def grant(self, path: str, access: Access) -> None:
        with ignoring(*UNSUPPORTED, errno.EACCES):
            retried(lambda: calls.grant(self._full(path), access))

    def open_lock(self, path: str) -> LocalFile:
        try:
            return LocalFile(self._full(path), os.O_RDWR)
        except PermissionError:  # another user's lock file; only NFS needs it to be writable
            return LocalFile(self._full(path), os.O_RDONLY)

    def link(self, source: str, target: str) -> bool:
        """Mounts refuse in many ways. If the cause is a fault, copying will meet that too."""
        try:
            os.link(os.path.realpath(self._full(source)), self._full(target))
        except OSError:
            return False
        return True

    def rename(self, source: str, target: str) -> None:
        moved = self.stat(source)

        def attempt() -> None:
            try:
                os.replace(self._full(source), self._full(target))
            except OSError as error:
                # If the server's answer was lost, NFS reports a failure for what it did.
                may_be_done = moved and error.errno in (errno.ENOENT, *TRANSIENT)
                if not may_be_done or self.stat(source) or self.stat(target) != moved:
                    raise

        retried(attempt)

    def remove(self, path: str) -> None:
        with ignoring(*ABSENT):
            retried(lambda: os.unlink(self._full(path)))

    def make_folder(self, folder: str) -> None:
        retried(lambda: os.mkdir(self._full(folder)))

    def remove_folder(self, folder: str) -> None:
        os.rmdir(self._full(folder))

    def sync_file(self, path: str) -> None:
        with contextlib.closing(LocalFile(self._full(path), calls.SYNC_FLAGS)) as file:
            file.sync()

    def sync_folder(self, folder: str) -> None:
        with ignoring(*UNSUPPORTED, errno.EACCES, errno.EBADF, errno.EISDIR, errno.EROFS):
            retried(lambda: self.sync_file(folder))
