"""The local file system."""

import contextlib
import errno
import glob
import os
from pathlib import PurePath

from tsckpt._storage.base import Abilities, Access, FileStat, FileSystem
from tsckpt._storage.local.file import LocalFile, stat_of
from tsckpt._storage.local.system import ABSENT, UNSUPPORTED, calls, ignoring
from tsckpt._storage.paths import URL
from tsckpt._storage.retry import TRANSIENT, TRANSIENT_IN_READS, retried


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
