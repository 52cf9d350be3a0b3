"""Staging where there is no rename and no lock, as on an object store."""

import contextlib
import os
import time
from collections.abc import Iterator

from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.staging.base import STAGED_NAME, Staging, Transaction
from tsckpt._storage.staging.file import StagedFile
from tsckpt._storage.staging.renaming import temporary_staging

_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600


class CopyingStaging(Staging):
    """Files are uploaded under hidden names, and take their real names by being copied."""

    def __init__(self, fs: FileSystem, folder: str, durable: bool) -> None:
        super().__init__(fs, folder, durable)
        self._spools = temporary_staging()

    def create_spool(self) -> StagedFile:
        return self._spools.create_spool()

    def duplicate(self, original: str) -> str:
        return original  # putting it will not use it up

    def adopt(self, original: str) -> str:
        if os.path.dirname(original) != self.folder:
            return original
        self.fs.copy(original, path := self.new_path())  # the commit may overwrite the original
        return path

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Undoing would mean copying the old data, and each step leaves a whole checkpoint."""
        yield _FinalTransaction(self.fs)

    def sweep(self) -> None:
        """There are no locks to tell the dead by, so this goes by age."""
        with contextlib.suppress(OSError):
            for name in filter(STAGED_NAME.fullmatch, self.fs.names_in(self.folder)):
                stamp = self.fs.stamp(path := join(self.folder, name))
                if stamp and 0 < stamp.modified / 1e9 < time.time() - _ABANDONED_AFTER_SECONDS:
                    self.fs.remove(path)

    def _clear_up(self) -> None:
        self._spools.close()
        super()._clear_up()


class _FinalTransaction(Transaction):
    """Its steps cannot be undone."""

    def __init__(self, fs: FileSystem) -> None:
        self.fs = fs

    def put(self, staged: str, path: str) -> None:
        self.fs.copy(staged, path)

    def remove(self, path: str) -> None:
        self.fs.remove(path)

    def sync(self) -> None:
        """Each step was durable by the time that it ended."""
