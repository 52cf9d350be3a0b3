"""Staging with renames and locks, in steps that can be undone.

.tsckpt-<token>.lock    locked for as long as its writer lives
.tsckpt-<token>.<n>     that writer's staged files, and what it has moved aside
.tsckpt.lock            locked by the one writer that is changing real names in this folder
"""

import contextlib
import errno
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator

from tsckpt._core.errors import Subject
from tsckpt._storage.base import FileSystem, LockFile
from tsckpt._storage.local.filesystem import LocalFileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import Source
from tsckpt._storage.staging.base import STAGED_NAME, Staging, Transaction
from tsckpt._storage.staging.file import StagedFile

_COPIED_AT_ONCE_BYTES = 1 << 20
_FOLDER_ATTEMPTS = 5


class _Lock:
    """A lock file that is removed on release, so that none is left beside the checkpoint."""

    def __init__(self, fs: FileSystem, path: str) -> None:
        self._fs, self._path = fs, path
        self._file: LockFile | None = None
        self._is_wanted = self._is_held = False

    def acquire(self, wait: bool = True) -> bool:
        self._is_wanted = True
        while not self._is_held:
            self._file = self._fs.open_lock(self._path)
            if not self._file.lock(wait):
                self._file, self._is_wanted = None, False
                return False
            self._is_held = self._is_in_place(self._file)  # or its last holder removed it meanwhile
        return True

    def release(self) -> None:
        """Also clears up after an `acquire`, or a `release`, that was interrupted."""
        with contextlib.suppress(OSError):
            if self._is_wanted and not self._file and self._fs.is_file(self._path):
                self._file = self._fs.open_lock(self._path)
            file = self._file
            if file and (self._is_held or file.lock(wait=False)) and self._is_in_place(file):
                self._fs.remove(self._path)
        if self._file:
            self._file.unlock()
        self._file, self._is_wanted, self._is_held = None, False, False

    def _is_in_place(self, file: LockFile) -> bool:
        return self._fs.stamp(self._path) == file.stamp()


class RenamingStaging(Staging):
    """Files take their real names by being renamed, while a lock keeps other writers out."""

    def __init__(self, fs: FileSystem, folder: str, durable: bool) -> None:
        super().__init__(fs, folder, durable)
        self._alive = _Lock(fs, f"{self._stem}.lock")
        self._turn = _Lock(fs, join(folder, ".tsckpt.lock"))
        self._made_folders: list[str] = []

    def create_spool(self) -> StagedFile:
        return self.create(durable=False)

    def duplicate(self, original: str) -> str:
        """A staged hard link to a file, or where there can be none, a copy."""
        if self.fs.abilities.link and self.fs.link(original, path := self.new_path()):
            return path
        source, copy, subject = Source(self.fs, original), self.create(), Subject("data to be kept")
        source.require(0, 0, subject)
        for start in range(0, source.size, _COPIED_AT_ONCE_BYTES):
            size = min(_COPIED_AT_ONCE_BYTES, source.size - start)
            copy.write_at(start, memoryview(source.read(start, size, subject)))
        copy.finish()
        return copy.path

    def adopt(self, original: str) -> str:
        path = self.duplicate(original)
        if self._durable:  # whoever wrote it may not have synced it
            self.fs.sync_file(path)
        return path

    def sync_folder(self, folder: str | None = None) -> None:
        if self._durable:
            self.fs.sync_folder(self.folder if folder is None else folder)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Excludes the folder's other writers, and undoes every step if one fails."""
        transaction = _UndoableTransaction(self)
        try:
            self._turn.acquire()
            yield transaction
            self._made_folders.clear()
        except BaseException:
            with contextlib.suppress(OSError):  # every state on the way back is a whole checkpoint
                transaction.undo()
            raise
        finally:
            self._turn.release()

    def _clear_up(self) -> None:
        self._turn.release()
        super()._clear_up()
        self._alive.release()
        for folder in reversed(self._made_folders):
            with contextlib.suppress(OSError):  # as it does if another writer is using it
                self.fs.remove_folder(folder)
        self._made_folders = []

    def _begin(self) -> None:
        for attempt in itertools.count(1):
            try:
                self._make_folder(self.folder)
                self._alive.acquire()
                break
            except FileNotFoundError:  # a writer that failed took the folder that it had made
                if attempt == _FOLDER_ATTEMPTS:
                    raise
        self.sweep()

    def _make_folder(self, folder: str) -> None:
        if self.fs.stamp(folder) is None:
            parent = os.path.dirname(folder)
            if parent != folder:
                self._make_folder(parent)
            self._made_folders.append(folder)
            try:
                self.fs.make_folder(folder)
            except FileExistsError:
                self._made_folders.pop()
            self.sync_folder(parent)

    def sweep(self) -> None:
        """Removes the files of dead writers, whose locks the system has released."""
        paths_by_stem = defaultdict(list)
        for name in self.fs.names_in(self.folder):
            if match := STAGED_NAME.fullmatch(name):
                paths_by_stem[join(self.folder, match[1])].append(name)
        paths_by_stem.pop(self._stem, None)
        for stem, names in paths_by_stem.items():
            lock = _Lock(self.fs, f"{stem}.lock")
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(lock.release)
                if lock.acquire(wait=False):
                    for name in names:
                        if not name.endswith(".lock"):
                            self.fs.remove(join(self.folder, name))


def temporary_staging() -> Staging:
    """In this machine's folder for temporary files."""
    import tempfile  # slow to import, and seldom needed

    return RenamingStaging(LocalFileSystem(os.sep), tempfile.gettempdir(), durable=False)


class _UndoableTransaction(Transaction):
    """Logs its steps, so that undoing can walk back through the same states and syncs."""

    def __init__(self, staging: RenamingStaging) -> None:
        self._staging, self.fs = staging, staging.fs
        # Renames that reverse each step, and None for a sync. Each is logged before its step, so
        # that no interrupt can come between the two, and has no source if the step never happened.
        self._log: list[tuple[str, str] | None] = []

    def put(self, staged: str, path: str) -> None:
        if self.fs.is_file(path):
            self._log.append((self._staging.duplicate(path), path))
        elif self.fs.is_folder(path):
            raise IsADirectoryError(
                errno.EISDIR, "A folder is in the way of a checkpoint file", path
            )
        else:
            self._log.append((path, staged))
        self.fs.rename(staged, path)

    def remove(self, path: str) -> None:
        if self.fs.is_file(path):
            aside = self._staging.new_path()
            self._log.append((aside, path))
            self.fs.rename(path, aside)

    def sync(self) -> None:
        if self._log and self._log[-1] is not None:
            self._log.append(None)
            self._staging.sync_folder()

    def undo(self) -> None:
        unsynced = False
        for step in [*reversed(self._log), None]:
            if step is None and unsynced:
                self._staging.sync_folder()
                unsynced = False
            elif step and self.fs.is_file(step[0]):
                self.fs.rename(*step)
                unsynced = True
