"""The local file system."""

import contextlib
import errno
import glob
import os
from pathlib import PurePath

from tsckpt._storage.base import Abilities, FileSystem, Stamp
from tsckpt._storage.local.file import LocalFile, stamp_of
from tsckpt._storage.local.system import ABSENT, UNSUPPORTED, calls, ignoring
from tsckpt._storage.paths import URL


class LocalFileSystem(FileSystem):
    """The local file system. Relative paths keep their meaning if the working folder changes."""

    abilities = Abilities(
        rename=True,
        link=True,
        lock=True,
        map=True,
        direct_io=calls.HAS_DIRECT_IO,
        write_in_any_order=True,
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

    def stamp(self, path: str) -> Stamp | None:
        try:
            return stamp_of(os.stat(self._full(path)))
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise

    def is_within(self, path: str, folder: str) -> bool:
        parent, outer = (os.path.realpath(self._full(p)) for p in (os.path.dirname(path), folder))
        return PurePath(parent).is_relative_to(outer)

    def names_in(self, folder: str) -> list[str]:
        with ignoring(*ABSENT):
            return os.listdir(self._full(folder))
        return []

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self._working_folder))

    def max_open_files(self) -> int:
        return calls.max_open_files()

    def open(self, path: str) -> LocalFile | None:
        with ignoring(*ABSENT):
            return LocalFile(self._full(path), os.O_RDONLY)
        return None

    def create(self, path: str) -> LocalFile:
        return LocalFile(self._full(path), os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def open_lock(self, path: str) -> LocalFile:
        try:
            return LocalFile(self._full(path), os.O_RDWR | os.O_CREAT)
        except PermissionError:  # another user's lock file; only NFS needs it to be writable
            return LocalFile(self._full(path), os.O_RDONLY | os.O_CREAT)

    def link(self, source: str, target: str) -> bool:
        with ignoring(*UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK):
            os.link(os.path.realpath(self._full(source)), self._full(target))
            return True
        return False

    def rename(self, source: str, target: str) -> None:
        os.replace(self._full(source), self._full(target))

    def remove(self, path: str) -> None:
        with ignoring(*ABSENT):
            os.unlink(self._full(path))

    def make_folder(self, folder: str) -> None:
        os.mkdir(self._full(folder))

    def remove_folder(self, folder: str) -> None:
        os.rmdir(self._full(folder))

    def sync_file(self, path: str) -> None:
        with contextlib.closing(LocalFile(self._full(path), calls.SYNC_FLAGS)) as file:
            file.sync()

    def sync_folder(self, folder: str) -> None:
        with ignoring(*UNSUPPORTED):
            self.sync_file(folder)
