"""New files wait under hidden names, and take their real names in steps that can be undone.

.tsckpt-<token>.lock    locked for as long as its writer lives
.tsckpt-<token>.<n>     that writer's staged files, and what it has moved aside
.tsckpt.lock            locked by the one writer that is changing real names in this folder
"""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator

from tsckpt._core.errors import Subject
from tsckpt._storage.local import File, FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import Source
from tsckpt._transfer.output import Output, Stream
from tsckpt._transfer.workers import Meter

STAGED_NAME = re.compile(r"(\.tsckpt-[0-9a-f]{16})\.(?:lock|[0-9]+)")
_FOLDER_ATTEMPTS = 5


class _Lock:
    """A lock file that is removed on release, so that none is left beside the checkpoint."""

    def __init__(self, fs: FileSystem, path: str) -> None:
        self._fs, self._path = fs, path
        self._file: File | None = None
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
            if self._is_wanted and not self._file:
                self._file = self._fs.open(self._path)
            file = self._file
            if file and (self._is_held or file.lock(wait=False)) and self._is_in_place(file):
                self._fs.remove(self._path)
        if self._file:
            self._file.unlock()
        self._file, self._is_wanted, self._is_held = None, False, False

    def _is_in_place(self, file: File) -> bool:
        return self._fs.stamp(self._path) == file.stamp()


class Staging:
    """One writer's hidden files in one folder. Nothing is touched until the first is needed."""

    def __init__(
        self, fs: FileSystem, folder: str, durable: bool, threads: int, meter: Meter
    ) -> None:
        self.fs, self.folder, self.threads, self.meter = fs, folder, threads, meter
        self._durable = durable
        self._stem = join(folder, f".tsckpt-{os.urandom(8).hex()}")
        self._alive = _Lock(fs, f"{self._stem}.lock")
        self._turn = _Lock(fs, join(folder, ".tsckpt.lock"))
        self._process = os.getpid()
        self._paths: list[str] = []
        self._outputs: list[Output] = []
        self._made_folders: list[str] = []

    def create(self, durable: bool = True) -> Output:
        path, durable = self.new_path(), durable and self._durable
        output = Output(self.fs.create(path), path, durable, self.threads, self.meter)
        self._outputs.append(output)
        return output

    def create_empty(self) -> str:
        output = self.create(durable=False)  # it has no data to sync
        output.finish()
        return output.path

    def create_spool(self) -> Output:
        """A file to be read back and thrown away."""
        return self.create(durable=False)

    def open_spool(self, spool: Output) -> Source:
        spool.finish()
        return Source(self.fs, spool.path)

    def duplicate(self, original: str) -> str:
        """A staged hard link to a file, or where there can be none, a copy."""
        if self.fs.link(original, path := self.new_path()):
            return path
        source, output = Source(self.fs, original), self.create()
        source.require(0, 0, Subject("data to be kept"))
        output.stream(Stream.from_file(source, 0, source.size, Subject("its data")))
        output.finish()
        return output.path

    def adopt(self, original: str) -> str:
        """Duplicates a file that whoever wrote it may not have synced."""
        path = self.duplicate(original)
        if self._durable:
            self.fs.sync_file(path)
        return path

    def new_path(self) -> str:
        if not self._paths:
            self._begin()
        self._paths.append(f"{self._stem}.{len(self._paths)}")
        return self._paths[-1]

    def sync_folder(self, folder: str | None = None) -> None:
        if self._durable:
            self.fs.sync_folder(self.folder if folder is None else folder)

    @contextlib.contextmanager
    def transaction(self) -> Iterator["Transaction"]:
        """Excludes the folder's other writers, and undoes every step if one fails."""
        transaction = Transaction(self)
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

    def close(self) -> None:
        """Removes whatever did not take a real name. A later writer sweeps what this cannot."""
        if os.getpid() != self._process:  # a forked child must leave its parent's files alone
            return
        try:
            self._remove_own_files()
        except KeyboardInterrupt:
            self.close()
            raise

    def _remove_own_files(self) -> None:
        self._turn.release()
        for output in self._outputs:
            with contextlib.suppress(OSError):
                output.abandon()
        for path in self._paths:
            with contextlib.suppress(OSError):
                self.fs.remove(path)
        self._alive.release()
        for folder in reversed(self._made_folders):
            with contextlib.suppress(OSError):  # as it does if another writer is using it
                self.fs.remove_folder(folder)
        self._outputs, self._paths, self._made_folders = [], [], []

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


class Transaction:
    """Changes to a folder's real names. Undoing walks back through the same states and syncs."""

    def __init__(self, staging: Staging) -> None:
        self._staging, self.fs = staging, staging.fs
        # Renames that reverse each step, and None for a sync. Each is logged before its step, so
        # that no interrupt can come between the two, and has no source if the step never happened.
        self._log: list[tuple[str, str] | None] = []

    def put(self, staged: str, path: str) -> None:
        """Gives a staged file its real name, atomically replacing any file of that name."""
        if self.fs.is_file(path):
            self._log.append((self._staging.duplicate(path), path))
        elif self.fs.is_folder(path):
            raise IsADirectoryError(21, "A folder is in the way of a checkpoint file", path)
        else:
            self._log.append((path, staged))
        self.fs.rename(staged, path)

    def remove(self, path: str) -> None:
        if self.fs.is_file(path):
            aside = self._staging.new_path()
            self._log.append((aside, path))
            self.fs.rename(path, aside)

    def sync(self) -> None:
        """No later step can reach the disk before an earlier one."""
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
