"""Staging on a file system that can rename, where a failed commit is rolled back."""

import contextlib
import errno
import itertools
import os
import tempfile
from collections.abc import Callable

from tsckpt._core.errors import Subject
from tsckpt._storage.base import FileSystem, Permissions
from tsckpt._storage.listing import Listing
from tsckpt._storage.local.filesystem import LocalFileSystem
from tsckpt._storage.paths import folder_of, join, name_of
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import (
    FindReplaced,
    FindTarget,
    Reservation,
    StagedFile,
    Staging,
    Transaction,
    UploadTarget,
)
from tsckpt._storage.staging.locks import ALIVE, CommitLock, Lease

_COPY_BLOCK_BYTES = 1 << 20
_FOLDER_ATTEMPTS = 5
_PROBED_OFFSET = 64 << 10


class RenamingStaging(Staging):
    """Writes files under hidden names, and publishes them by renaming."""

    def __init__(self, fs: FileSystem, prefix: str, durable: bool) -> None:
        super().__init__(fs, prefix, durable)
        self._find_replaced: FindReplaced | None = None
        self._permissions: Permissions | None = None
        self._made_folders: list[str] = []  # to be removed again, unless a commit succeeds
        self._takes_any_order: bool | None = None

    def create(self, find_target: FindTarget | None = None) -> StagedFile:
        return self._create(self.is_durable)

    def reuse(self, originals: list[SourceFile], find_targets: list[FindTarget]) -> list[str]:
        return self._reuse_at(originals, [self.new_path() for _ in originals])

    def reserve(self, count: int, find_targets: Callable[[], list[UploadTarget]]) -> Reservation:
        names, lease = [name_of(self.new_path()) for _ in range(count)], self.lease.path(ALIVE)
        return Reservation(
            names, self.permissions(), self._can_write_in_any_order(), name_of(lease)
        )

    def create_spool(self) -> StagedFile:
        return self._create(durable=False)

    def duplicate(self, original: str) -> str:
        """Stage a hard link to a file, or where there can be none, a copy."""
        if self.fs.abilities.link and self.fs.link(original, path := self.new_path()):
            return path
        source, copy = SourceFile(self.fs, original), self.create()
        source.require(0, 0, subject := Subject("data to be kept"))
        if permissions := self.fs.permissions(original):
            self.fs.set_permissions(copy.path, permissions)
        for start in range(0, source.size, _COPY_BLOCK_BYTES):
            size = min(_COPY_BLOCK_BYTES, source.size - start)
            copy.write_at(start, memoryview(source.read(start, size, subject)))
        copy.finish()
        return copy.path

    def adopt(self, original: str) -> str:
        path = self.duplicate(original)
        if self.is_durable:  # whoever wrote it may not have synced it
            self.fs.sync_file(path)
        return path

    def inherit_permissions(self, find_replaced: FindReplaced) -> None:
        self._find_replaced = find_replaced

    def permissions(self) -> Permissions | None:
        """Return the strictest permissions among the files that are being replaced."""
        if find_replaced := self._find_replaced:
            found = filter(None, map(self.fs.permissions, find_replaced(self.listing)))
            self._permissions = min(
                found, key=lambda permissions: permissions.mode.bit_count(), default=None
            )
            self._find_replaced = None
        return self._permissions

    def sync_folder(self, folder: str | None = None) -> None:
        if self.is_durable:
            self.fs.sync_folder(self.folder if folder is None else folder)

    def transact(self, body: Callable[[Transaction], object]) -> None:
        super().transact(body)
        self._made_folders.clear()

    def _create(self, durable: bool) -> StagedFile:
        path = self.new_path()
        file = StagedFile(
            self.fs, path, self.fs.create(path), durable, self._can_write_in_any_order
        )
        self._files.append(file)
        file.restrict_to(self.permissions())
        return file

    def _can_write_in_any_order(self) -> bool:
        """Return whether the mount takes writes that are not sequential.

        That is tried on a file of its own, since a mount that refuses may also drop the file.
        """
        if self._takes_any_order is None:
            probe = self.fs.create(path := self.new_path())
            try:
                probe.write_some(_PROBED_OFFSET, memoryview(b"\0"))
                probe.close()
                self._takes_any_order = self.fs.abilities.write_in_any_order
            except OSError:
                probe.abandon()
                self._takes_any_order = False
            with contextlib.suppress(OSError):
                self.fs.remove(path)
        return self._takes_any_order

    def _take_lease(self) -> None:
        for attempt in itertools.count(1):
            try:
                self._lease = self._lease or Lease(self.fs, self.folder, self._device())
                self._make_folder(self.folder)
                return self._lease.prove_alive()
            except FileNotFoundError:  # another writer has removed the folder, as it was empty
                if attempt == _FOLDER_ATTEMPTS:
                    raise

    def _device(self) -> int:
        """Return the id of the device that the folder is on, or will be on."""
        folder = self.folder
        while not (stat := self.fs.stat(folder)) and folder != folder_of(folder):
            folder = folder_of(folder)
        return stat.device if stat else 0

    def _make_folder(self, folder: str) -> None:
        if self.fs.stat(folder) is None:
            if (parent := folder_of(folder)) != folder:
                self._make_folder(parent)
            self._made_folders.append(folder)
            try:
                self.fs.make_folder(folder)
            except FileExistsError:
                self._made_folders.pop()
            self.sync_folder(parent)

    def _has_lock_file(self) -> bool:
        return True

    def _new_transaction(self, listing: Listing, lock: CommitLock) -> Transaction:
        return _RenamingTransaction(self, listing, lock)

    def _clean_up(self, lease: Lease) -> None:
        self._abandon_files()
        for path in self._paths:
            with contextlib.suppress(OSError):
                self.fs.remove(path)
        self._paths = []
        lease.close()
        for folder in reversed(self._made_folders):
            with contextlib.suppress(OSError):  # it is not empty if another writer is using it
                self.fs.remove_folder(folder)
        self._made_folders = []


def temporary_staging() -> Staging:
    """Return a staging in this machine's folder for temporary files."""
    prefix = join(tempfile.gettempdir(), "spool")
    return RenamingStaging(LocalFileSystem(os.sep), prefix, durable=False)


class _RenamingTransaction(Transaction):
    """Keeps an undo log, so that a rollback passes back through the same states and syncs."""

    _staging: RenamingStaging

    def __init__(self, staging: RenamingStaging, listing: Listing, lock: CommitLock) -> None:
        super().__init__(staging, listing, lock)
        self._fs = staging.fs
        # The rename that reverses each operation, and None for a sync. It is logged first, so that
        # no interrupt can come between the two. If the operation never happened, it has no source.
        self._undo_log: list[tuple[str, str] | None] = []
        self._is_permanent, self._is_synced = False, True

    def make_permanent(self) -> None:
        self._undo_log, self._is_permanent = [], True

    def roll_back(self) -> None:
        is_synced = True
        for rename in [*reversed(self._undo_log), None]:
            if rename is None and not is_synced:
                self._staging.sync_folder()
                is_synced = True
            elif rename and self._fs.is_file(rename[0]):
                self._fs.rename(*rename)
                is_synced = False

    def _put(self, staged: str, path: str) -> None:
        if self.listing.is_folder(path):
            raise IsADirectoryError(
                errno.EISDIR, "A folder is in the way of a checkpoint file", path
            )
        if permissions := self._fs.permissions(path) or self._staging.permissions():
            self._fs.set_permissions(staged, permissions)
        if not self._is_permanent:
            backup = self._staging.duplicate(path) if self.listing.is_file(path) else None
            self._undo_log.append((backup, path) if backup else (path, staged))
        self._is_synced = False
        self._fs.rename(staged, path)

    def _remove(self, path: str) -> None:
        if self.listing.is_file(path):
            self._is_synced = False
            if self._is_permanent:
                self._fs.remove(path)
            else:
                self._undo_log.append((backup := self._staging.new_path(), path))
                self._fs.rename(path, backup)

    def _sync(self) -> None:
        if not self._is_synced:
            self._undo_log.append(None)
            self._staging.sync_folder()
            self._is_synced = True
