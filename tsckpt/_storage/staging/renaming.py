"""Staging with renames, in steps that can be undone."""

import contextlib
import errno
import itertools
import os

from tsckpt._core.errors import Subject
from tsckpt._storage.base import Access, FileSystem
from tsckpt._storage.listing import Listing
from tsckpt._storage.local.filesystem import LocalFileSystem
from tsckpt._storage.paths import folder_of, join
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Changes, FindPlace, FindReplaced, Staging, Transaction
from tsckpt._storage.staging.file import StagedFile
from tsckpt._storage.staging.presence import Presence
from tsckpt._storage.staging.turn import Turn

_COPIED_AT_ONCE_BYTES = 1 << 20
_FOLDER_ATTEMPTS = 5
_PROBED_OFFSET = 64 << 10
_OWNER_MAY_WRITE = 0o600


class RenamingStaging(Staging):
    """Files are written under hidden names, and take their real names by being renamed."""

    def __init__(self, fs: FileSystem, prefix: str, durable: bool) -> None:
        super().__init__(fs, prefix, durable)
        self._find_replaced: FindReplaced | None = None
        self._access: Access | None = None
        self._made_folders: list[str] = []
        self._takes_any_order: bool | None = None

    def create(self, find_place: FindPlace | None = None) -> StagedFile:
        return self._create(self.is_durable)

    def create_spool(self) -> StagedFile:
        return self._create(durable=False)

    def duplicate(self, original: str) -> str:
        """A staged hard link to a file, or where there can be none, a copy."""
        if self.fs.abilities.link and self.fs.link(original, path := self.new_path()):
            return path
        source, copy, subject = (
            SourceFile(self.fs, original),
            self.create(),
            Subject("data to be kept"),
        )
        source.require(0, 0, subject)
        if access := self.fs.access(original):
            self.fs.grant(copy.path, access)
        for start in range(0, source.size, _COPIED_AT_ONCE_BYTES):
            size = min(_COPIED_AT_ONCE_BYTES, source.size - start)
            copy.write_at(start, memoryview(source.read(start, size, subject)))
        copy.finish()
        return copy.path

    def adopt(self, original: str) -> str:
        path = self.duplicate(original)
        if self.is_durable:  # whoever wrote it may not have synced it
            self.fs.sync_file(path)
        return path

    def inherit_access(self, find_replaced: FindReplaced) -> None:
        self._find_replaced = find_replaced

    def access(self) -> Access | None:
        """For a new file that replaces none of its own name: the strictest of the old ones'."""
        if find_replaced := self._find_replaced:
            accesses = filter(None, map(self.fs.access, find_replaced(self.listing.fs)))
            self._access = min(accesses, key=lambda access: access.mode.bit_count(), default=None)
            self._find_replaced = None
        return self._access

    def sync_folder(self, folder: str | None = None) -> None:
        if self.is_durable:
            self.fs.sync_folder(self.folder if folder is None else folder)

    def _create(self, durable: bool) -> StagedFile:
        path = self.new_path()
        file = StagedFile(
            self.fs, path, self.fs.create(path), durable, self._can_write_in_any_order
        )
        self._files.append(file)
        if access := self.access():
            self.fs.grant(path, access._replace(mode=access.mode | _OWNER_MAY_WRITE))
        return file

    def _can_write_in_any_order(self) -> bool:
        """Is tried on a file of its own, since a mount that refuses may also drop the file."""
        if self._takes_any_order is None:
            probe = self.fs.create(self.new_path())
            try:
                probe.write_some(_PROBED_OFFSET, memoryview(b"\0"))
                probe.close()
                self._takes_any_order = self.fs.abilities.write_in_any_order
            except OSError:
                probe.abandon()
                self._takes_any_order = False
        return self._takes_any_order

    def _begin(self) -> None:
        for attempt in itertools.count(1):
            try:
                self._presence = self._presence or Presence(self.fs, self.folder, self._device())
                self._make_folder(self.folder)
                return self._presence.show_lock()
            except FileNotFoundError:  # another writer has removed it, as it was empty
                if attempt == _FOLDER_ATTEMPTS:
                    raise

    def _device(self) -> int:
        """That the folder is on, or will be."""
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

    def _shows_its_turn(self) -> bool:
        return True

    def _new_transaction(self, listing: Listing, turn: Turn) -> Transaction:
        return _UndoableTransaction(self, listing, turn)

    def _transact(self, changes: Changes, transaction: Transaction) -> None:
        super()._transact(changes, transaction)
        self._made_folders.clear()

    def _clear_up(self, presence: Presence) -> None:
        self._abandon_files()
        for path in self._paths:
            with contextlib.suppress(OSError):
                self.fs.remove(path)
        self._paths = []
        presence.close()
        for folder in reversed(self._made_folders):
            with contextlib.suppress(OSError):  # as it does if another writer is using it
                self.fs.remove_folder(folder)
        self._made_folders = []


def temporary_staging() -> Staging:
    """In this machine's folder for temporary files."""
    import tempfile  # slow to import, and seldom needed

    prefix = join(tempfile.gettempdir(), "spool")
    return RenamingStaging(LocalFileSystem(os.sep), prefix, durable=False)


class _UndoableTransaction(Transaction):
    """Logs its steps, so that undoing can walk back through the same states and syncs."""

    def __init__(self, staging: RenamingStaging, listing: Listing, turn: Turn) -> None:
        super().__init__(listing, turn)
        self._staging = staging
        # Renames that reverse each step, and None for a sync. Each is logged before its step, so
        # that no interrupt can come between the two, and has no source if the step never happened.
        self._log: list[tuple[str, str] | None] = []
        self._is_settled, self._is_synced = False, True

    def _put(self, staged: str, path: str) -> None:
        if self.fs.is_folder(path):
            raise IsADirectoryError(
                errno.EISDIR, "A folder is in the way of a checkpoint file", path
            )
        if access := self.fs.access(path) or self._staging.access():
            self.fs.grant(staged, access)
        if not self._is_settled:
            is_taken = self.fs.is_file(path)
            self._log.append((self._staging.duplicate(path), path) if is_taken else (path, staged))
        self._is_synced = False
        self.fs.rename(staged, path)

    def _remove(self, path: str) -> None:
        if self.fs.is_file(path):
            self._is_synced = False
            if self._is_settled:
                self.fs.remove(path)
            else:
                self._log.append((aside := self._staging.new_path(), path))
                self.fs.rename(path, aside)

    def sync(self) -> None:
        if not self._is_synced:
            self._log.append(None)
            self._staging.sync_folder()
            self._is_synced = True

    def settle(self) -> None:
        self._log, self._is_settled = [], True

    def undo(self) -> None:
        unsynced = False
        for step in [*reversed(self._log), None]:
            if step is None and unsynced:
                self._staging.sync_folder()
                unsynced = False
            elif step and self.fs.is_file(step[0]):
                self.fs.rename(*step)
                unsynced = True
