"""Every system call that tsckpt makes on files. Tests inject faults by replacing these methods."""

import contextlib
import errno
import glob
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
_ABSENT = [errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG]
_UNSUPPORTED = [errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK]

if sys.platform == "win32":
    from tsckpt._storage import windows as system

    _ABSENT.append(errno.EINVAL)  # no name there can have the "?" or "*" of a pattern
else:
    from tsckpt._storage import posix as system


class Stamp(NamedTuple):
    """Tells a file from any that later takes its name."""

    device: int
    inode: int
    size: int
    modified: int
    is_file: bool
    is_folder: bool

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        kinds = stat.S_ISREG(status.st_mode), stat.S_ISDIR(status.st_mode)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, *kinds)


class File:
    """An open file. It closes with its last reference, so never under a thread that is using it."""

    _descriptor = -1

    def __init__(self, path: str, flags: int) -> None:
        self._path = path
        self._descriptor = system.open_file(path, flags)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close

    def stamp(self) -> Stamp:
        return Stamp.of(os.fstat(self._descriptor))

    def read_some(self, offset: int, buffer: memoryview) -> int:
        return self._call(system.read_at, buffer, offset)

    def is_cached(self, offset: int) -> bool:
        """Whether that byte is known to be in memory."""
        return system.is_cached(self._descriptor, offset)

    def write_some(self, offset: int, data: memoryview) -> int:
        return self._call(system.write_at, data, offset)

    def _call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return function(self._descriptor, *arguments)
        except OSError as error:
            error.filename = self._path
            raise

    def reserve(self, offset: int, size: int) -> None:
        """A hint that saves allocating blocks write by write. Those writes report any failure."""
        system.reserve(self._descriptor, offset, size)

    def start_writeback(self, offset: int, size: int) -> None:
        """A hint that lets the disk work before `sync`, which reports any failure."""
        system.write_back(self._descriptor, offset, size, False)

    def await_writeback(self, offset: int, size: int) -> None:
        """Waits for what `start_writeback` began. A failure shows here, and not in `sync`."""
        with _ignoring(*_UNSUPPORTED):
            self._call(system.write_back, offset, size, True)

    def sync(self) -> None:
        self._call(system.sync)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def lock(self, wait: bool) -> bool:
        """False if another holds the lock. Where there are no locks, only a waiter goes ahead."""
        try:
            system.lock(self._descriptor, wait)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            return wait
        return True

    def unlock(self) -> None:
        """Closing is not enough, since a forked child may share the descriptor."""
        with contextlib.suppress(OSError):
            system.unlock(self._descriptor)


class FileSystem:
    """The local file system. Relative paths keep their meaning if the working folder changes."""

    is_remote = False

    def __init__(self, working_folder: str) -> None:
        self._working_folder = working_folder

    def _full(self, path: str) -> str:
        return os.path.join(self._working_folder, path)

    def stamp(self, path: str) -> Stamp | None:
        try:
            return Stamp.of(os.stat(self._full(path)))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def is_file(self, path: str) -> bool:
        return (stamp := self.stamp(path)) is not None and stamp.is_file

    def is_folder(self, path: str) -> bool:
        return (stamp := self.stamp(path)) is not None and stamp.is_folder

    def is_within(self, path: str, folder: str) -> bool:
        parent, outer = (os.path.realpath(self._full(p)) for p in (os.path.dirname(path), folder))
        return PurePath(parent).is_relative_to(outer)

    def names_in(self, folder: str) -> list[str]:
        with _ignoring(*_ABSENT):
            return os.listdir(self._full(folder))
        return []

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self._working_folder))

    def max_open_files(self) -> int:
        return system.max_open_files()

    def open(self, path: str) -> File | None:
        with _ignoring(*_ABSENT):
            return File(self._full(path), os.O_RDONLY)
        return None

    def create(self, path: str) -> File:
        return File(self._full(path), os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def open_lock(self, path: str) -> File:
        try:
            return File(self._full(path), os.O_RDWR | os.O_CREAT)
        except PermissionError:  # another user's lock file; only NFS needs it to be writable
            return File(self._full(path), os.O_RDONLY | os.O_CREAT)

    def link(self, source: str, target: str) -> bool:
        """Gives a file a second name. False if that cannot be done here."""
        with _ignoring(*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK):
            os.link(os.path.realpath(self._full(source)), self._full(target))
            return True
        return False

    def rename(self, source: str, target: str) -> None:
        os.replace(self._full(source), self._full(target))

    def remove(self, path: str) -> None:
        with _ignoring(*_ABSENT):
            os.unlink(self._full(path))

    def make_folder(self, folder: str) -> None:
        os.mkdir(self._full(folder))

    def remove_folder(self, folder: str) -> None:
        os.rmdir(self._full(folder))

    def sync_file(self, path: str) -> None:
        with contextlib.closing(File(self._full(path), system.SYNC_FLAGS)) as file:
            file.sync()

    def sync_folder(self, folder: str) -> None:
        with _ignoring(*_UNSUPPORTED):
            self.sync_file(folder)


@contextlib.contextmanager
def _ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise
