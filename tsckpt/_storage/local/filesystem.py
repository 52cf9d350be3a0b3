"""The local file system and its open files. `calls` is the module for this operating system."""

import contextlib
import errno
import glob
import mmap
import os
import stat
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, Self, TypeVar

from tsckpt._core.errors import replaced_file_error
from tsckpt._kernels.engine._engine import Descriptor
from tsckpt._storage.base import (
    Abilities,
    FileStat,
    FileSystem,
    LockFile,
    Permissions,
    ReadableFile,
    WritableFile,
)
from tsckpt._storage.paths import URL
from tsckpt._storage.retry import TRANSIENT, TRANSIENT_IN_READS, retried

__all__ = ["LocalFile", "LocalFileSystem", "calls"]

# The errors that mean "no such file", and those that mean "this mount cannot do that".
_ABSENT = [errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG]
_ENOTSUPP = 524  # internal to Linux, but NFS and Lustre leak it
_UNSUPPORTED = [
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, _ENOTSUPP),
    *(errno.ENOTTY, errno.ESPIPE, errno.EPERM),
]
# A virus scanner, an indexer or an SMB client that has a file open denies its rename for a moment.
_TRANSIENT_IN_RENAMES = TRANSIENT | {errno.EACCES, errno.EPERM}

if sys.platform == "win32":
    from tsckpt._storage.local import windows as calls

    _ABSENT.append(errno.EINVAL)  # for a name with a wildcard, which Windows forbids
else:
    from tsckpt._storage.local import posix as calls

_T = TypeVar("_T")

# The open descriptors, by mode.
_read_descriptors: set[int] = set()
_write_descriptors: set[int] = set()


class _IgnoreErrno:
    """Suppresses an `OSError` whose errno is one of `codes`.

    In Python 3.12 and 3.13, a generator that did so would leave a reference cycle through the
    frames of all callers, which keeps their arrays and files until the next collection.
    """

    def __init__(self, *codes: int) -> None:
        self._codes = codes

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, OSError) and error.errno in self._codes


def _to_file_stat(status: os.stat_result) -> FileStat:
    kinds = stat.S_ISREG(status.st_mode), stat.S_ISDIR(status.st_mode)
    return FileStat(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, *kinds)


class LocalFile(ReadableFile, WritableFile, LockFile):
    """An open file. It closes with its last reference, so never while a thread is using it."""

    _last_stat: FileStat | None = None
    _buffered: "LocalFile | None" = None  # the original, if this one is for direct I/O

    def __init__(self, path: str, flags: int) -> None:
        self.path, self._flags = path, flags
        numbers = _write_descriptors if flags & (os.O_WRONLY | os.O_RDWR) else _read_descriptors
        self._open = retried(lambda: Descriptor(calls.open_file(path, flags), numbers))

    @property
    def _descriptor(self) -> int:
        return self._open.number

    def close(self) -> None:
        try:
            self._open.close()
        except OSError as error:  # a network or bucket mount may report failed writes only here
            error.filename = self.path
            raise

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self.close()

    def stat(self) -> FileStat:
        self._last_stat = _to_file_stat(self._retry_read(lambda: self._call(os.fstat)))
        return self._last_stat

    def can_stay_open(self) -> bool:
        """Return whether both tsckpt and the whole process are well under the descriptor limit.

        A new descriptor gets the lowest free number, which shows how many the process uses.
        """
        limit = calls.max_open_files()
        return len(_read_descriptors) <= limit // 2 and self._descriptor <= limit * 3 // 4

    def descriptor(self) -> int | None:
        return self._descriptor if calls.HAS_POSITIONED_IO else None

    def direct(self) -> Self | None:
        with contextlib.suppress(OSError):
            direct_file = type(self)(*calls.direct_open_args(self._descriptor, self._flags))
            direct_file.path, direct_file._buffered = self.path, self
            return direct_file
        return None

    def read_some(self, offset: int, buffer: memoryview) -> int:
        return self._retry_read(lambda: self._read_or_write(calls.read_at, buffer, offset))

    def _retry_read(self, call: Callable[[], _T]) -> _T:
        """Return `call()`, retrying after transient errors and reopening a stale NFS handle."""

        def attempt() -> _T:
            try:
                return call()
            except OSError as error:
                if error.errno == errno.ESTALE:
                    self._reopen()
                raise

        return retried(attempt, TRANSIENT_IN_READS)

    def _reopen(self) -> None:
        """Reopen the file under the same descriptor, or raise if it has been replaced.

        An NFS handle goes stale when another host replaces the file, and may after a failover.
        """
        known = (self._buffered or self)._last_stat
        try:
            reopened = LocalFile(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise replaced_file_error(self.path) from None
        if known not in (None, _to_file_stat(os.fstat(reopened._descriptor))):
            raise replaced_file_error(self.path)
        os.dup2(reopened._descriptor, self._descriptor, inheritable=False)

    def is_cached(self, offset: int) -> bool:
        return calls.is_cached(self._descriptor, offset)

    def write_some(self, offset: int, data: memoryview) -> int:
        return self._read_or_write(calls.write_at, data, offset)

    def _read_or_write(self, function: Callable[..., int], memory: memoryview, offset: int) -> int:
        """Read or write, and fall back to the buffered file if direct I/O is refused.

        A file system may open a file for direct I/O, and then reject a call's alignment.
        """
        try:
            return self._call(function, memory, offset)
        except OSError as error:
            if error.errno != errno.EINVAL or self._buffered is None:
                raise
        return self._buffered._call(function, memory, offset)

    def _call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call `function` on the descriptor, and add the path to any `OSError`."""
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
        with _IgnoreErrno(*_UNSUPPORTED):
            self._call(calls.write_back, offset, size, True)

    def sync(self) -> None:
        with _IgnoreErrno(*_UNSUPPORTED):  # a mount without sync handles durability itself
            self._call(calls.sync)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def try_lock(self) -> bool:
        try:
            calls.try_lock(self._descriptor)
        except OSError:  # mounts without locks return many different errors
            return False
        return True


def _release_writable_files() -> None:
    """Point the writable descriptors at /dev/null, in a forked child.

    A child that outlives its parent must hold neither its locks nor its disk space. The descriptors
    are not closed, because the objects that own them will do that.
    """
    if _write_descriptors:
        devnull = os.open(os.devnull, os.O_RDONLY)
        for number in list(_write_descriptors):
            os.dup2(devnull, number, inheritable=False)
        os.close(devnull)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_writable_files)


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
        writes_at_once=1,
        copy_on_server=False,
        min_threaded_bytes=128 << 10,
    )

    def __init__(self, working_folder: str) -> None:
        self._working_folder = working_folder

    def _full(self, path: str) -> str:
        return os.path.join(self._working_folder, path)

    def serves(self, path: str) -> bool:
        return not URL.match(path)

    def stat(self, path: str) -> FileStat | None:
        try:
            return _to_file_stat(retried(lambda: os.stat(self._full(path)), TRANSIENT_IN_READS))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def is_within(self, path: str, folder: str) -> bool:
        parent, outer = (os.path.realpath(self._full(p)) for p in (os.path.dirname(path), folder))
        return PurePath(parent).is_relative_to(outer)

    def names_in(self, folder: str, starts: tuple[str, ...] = ("",)) -> list[str]:
        with _IgnoreErrno(*_ABSENT):
            names = retried(lambda: os.listdir(self._full(folder)), TRANSIENT_IN_READS)
            return names if "" in starts else [name for name in names if name.startswith(starts)]
        return []

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self._working_folder))

    def open(self, path: str) -> LocalFile | None:
        with _IgnoreErrno(*_ABSENT):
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

    def permissions(self, path: str) -> Permissions | None:
        with _IgnoreErrno(*_ABSENT):
            return retried(lambda: calls.permissions_of(self._full(path)), TRANSIENT_IN_READS)
        return None

    def set_permissions(self, path: str, permissions: Permissions) -> None:
        with _IgnoreErrno(*_UNSUPPORTED, errno.EACCES):
            retried(lambda: calls.set_permissions(self._full(path), permissions))

    def open_lock(self, path: str) -> LocalFile:
        try:
            return LocalFile(self._full(path), os.O_RDWR)
        except PermissionError:  # another user's lock file; only NFS needs it to be writable
            return LocalFile(self._full(path), os.O_RDONLY)

    def link(self, source: str, target: str) -> bool:
        """Return False on any error, since mounts refuse hard links in many ways.

        If the cause is a real I/O error, the copy that the caller falls back to will raise it.
        """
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
                # If the server's reply was lost, NFS reports failure for a rename that succeeded.
                may_be_done = moved and error.errno in (errno.ENOENT, *TRANSIENT)
                if not may_be_done or self.stat(source) or self.stat(target) != moved:
                    raise

        retried(attempt, _TRANSIENT_IN_RENAMES)

    def remove(self, path: str) -> None:
        with _IgnoreErrno(*_ABSENT):
            retried(lambda: os.unlink(self._full(path)))

    def make_folder(self, folder: str) -> None:
        retried(lambda: os.mkdir(self._full(folder)))

    def remove_folder(self, folder: str) -> None:
        os.rmdir(self._full(folder))

    def sync_file(self, path: str) -> None:
        with contextlib.closing(LocalFile(self._full(path), calls.SYNC_FLAGS)) as file:
            file.sync()

    def sync_folder(self, folder: str) -> None:
        with _IgnoreErrno(*_UNSUPPORTED, errno.EACCES, errno.EBADF, errno.EISDIR, errno.EROFS):
            retried(lambda: self.sync_file(folder))
