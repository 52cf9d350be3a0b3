"""Staging on a storage that cannot rename, such as an object store.

A small file waits in memory, and the commit uploads it to its final name. A large one is uploaded
early: straight to its final name, if it has an `UploadTarget`. If it has none, it goes to a hidden
name, and the commit copies it.

Final names may change only under the commit lock, so that is when an early upload is completed.
The ranks of a group are the exception, as they cannot all take the lock: see reserved.py.
"""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterable

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.future import map_on_threads
from tsckpt._storage.base import FileStat, FileSystem, WritableFile
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import folder_of, name_of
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
from tsckpt._storage.staging.locks import REVOKED, CommitLock, Lease, WriteConflictError
from tsckpt._storage.staging.operations import Link, Operation, Put, Write
from tsckpt._storage.staging.renaming import temporary_staging

MAX_HELD_FILE_BYTES = 8 << 20  # of one file that waits in memory
_MAX_HELD_BYTES = 32 << 20  # of all data files that wait in memory
_MAX_INCOMPLETE_UPLOADS = 32


class CopyingStaging(Staging):
    """Publishes files by uploading or copying them.

    A rollback would have to copy the old data, so there is none. The order of the operations alone
    keeps a whole checkpoint in place.
    """

    def __init__(self, fs: FileSystem, prefix: str, durable: bool) -> None:
        super().__init__(fs, prefix, durable)
        self._spools = temporary_staging()
        self._pending: dict[str, _PendingFile] = {}  # by staged path
        self._held_bytes = 0
        self._hidden: list[str] = []  # the hidden paths that exist on the store
        self._early: set[str] = set()  # final paths that are uploaded to, but not yet committed
        self._index_stats: dict[str, FileStat | None] = {}  # as of the first early upload
        self._incomplete: dict[str, _PendingFile] = {}  # fully written uploads, by staged path

    def create(self, find_target: FindTarget | None = None) -> StagedFile:
        path = self.new_path()
        self._pending[path] = pending = _PendingFile(self, path, find_target)
        self._files.append(StagedFile(self.fs, path, pending, self.is_durable, lambda: False))
        return self._files[-1]

    def reuse(self, originals: list[SourceFile], find_targets: list[FindTarget]) -> list[str]:
        paths = [self._choose_path(self.new_path(), find_target) for find_target in find_targets]
        staged: list[str] = []
        self.transact(lambda _: staged.extend(self._reuse_at(originals, paths)))
        return staged

    def reserve(self, count: int, find_targets: Callable[[], list[UploadTarget]]) -> Reservation:
        if not (self.may_upload_early and not self.listing.refusal and (targets := find_targets())):
            self._hidden += (paths := [self.new_path() for _ in range(count)])
            return Reservation(list(map(name_of, paths)))
        names = [name_of(self._take(target)) for target in targets]
        absent = [path for path, stat in self._index_stats.items() if stat is None]
        return Reservation(names, rivals=tuple(map(name_of, [self.lease.path(REVOKED), *absent])))

    def create_spool(self) -> StagedFile:
        return self._spools.create_spool()

    def duplicate(self, original: str) -> str:
        return original  # a `Put` here copies, and so never uses up its source

    def adopt(self, original: str) -> str:
        if folder_of(original) != self.folder:
            return original
        self._hidden.append(path := self.new_path())
        self.fs.copy(original, path)  # the commit may overwrite the original
        return path

    def inherit_permissions(self, find_replaced: FindReplaced) -> None:
        """Do nothing, since a bucket's policy goes by names."""

    def transact(self, body: Callable[[Transaction], object]) -> None:
        for file in self._incomplete.values():
            file.upload().sync()  # first, as Ctrl-C cannot end a transaction
        try:
            super().transact(body)
        finally:
            self.fs.invalidate_listings(self.folder)

    def close(self) -> None:
        self._spools.close()
        super().close()

    def begin_upload(self, file: "_PendingFile") -> WritableFile:
        """Open the upload of a file that is too large to wait in memory."""
        file.path = self._choose_path(file.staged, file.find_target)
        return self.fs.create(file.path)

    def end_file(self, file: "_PendingFile") -> None:
        """Keep a fully written file in memory, or else upload the rest of it.

        Completing an upload is left to the commit. So its last part is sent while the next file is
        written, and a checkpoint of a few shards takes the lock only once.
        """
        if file.content is not None:
            has_room = self._held_bytes + len(file.content) <= _MAX_HELD_BYTES
            # Without the right to list, only a successful copy proves that we may read, and so
            # that we would have seen an old checkpoint.
            if file.find_target is None or (has_room and not self.listing.refusal):
                self._held_bytes += len(file.content)
                return
        file.upload().end_writes()
        self._incomplete[file.staged] = file
        is_parallel = self.fs.abilities.writes_at_once > 1
        if file.find_target is None or not (is_parallel or file.path in self._early):
            self.complete_uploads([file.staged])
        elif len(self._incomplete) > (_MAX_INCOMPLETE_UPLOADS if is_parallel else 1):
            self.transact(lambda _: self.complete_uploads(list(self._incomplete)[:-1]))

    def complete_uploads(self, staged: Iterable[str]) -> None:
        """Complete those of the staged files' uploads that are still open."""
        files = [self._incomplete.pop(path) for path in staged if path in self._incomplete]
        map_on_threads(lambda file: file.upload().close(), files, self.fs.abilities.writes_at_once)

    def put(self, staged: str, path: str) -> None:
        """Make a staged file appear at a final name, whether it is in memory or on the store."""
        file = self._pending.get(staged)
        if file and file.content is not None:
            self._write_atomically(path, functools.partial(self.fs.put, content=file.content))
        elif (source := file.path if file else staged) != path:
            self._write_atomically(path, functools.partial(self.fs.copy, source))
        self._early.discard(path)

    def _choose_path(self, hidden: str, find_target: FindTarget | None) -> str:
        """Return where a new file is to go: its final name if that is safe, or else `hidden`."""
        may_be_early = self.may_upload_early and not self.listing.refusal
        if may_be_early and find_target and (target := find_target()):
            return self._take(target)
        self._hidden.append(hidden)
        return hidden

    def _take(self, target: UploadTarget) -> str:
        """Record that a final name is being uploaded to, and return it."""
        if target.index_path and target.index_path not in self._index_stats:
            self._index_stats[target.index_path] = self.listing.stat(target.index_path)
        self._early.add(target.path)
        return target.path

    def _write_atomically(self, path: str, write: Callable[[str], None]) -> None:
        """Call `write(path)`, or where uploads show as they grow (FTP), write aside and rename."""
        if self.fs.abilities.publish_by_rename:
            self._hidden.append(hidden := self.new_path())
            write(hidden)
            if self.fs.try_rename(hidden, path):
                self._hidden.remove(hidden)
                return
        write(path)

    def _take_lease(self) -> None:
        # No lease file yet: removing it takes the right to delete, which a first save may lack.
        self._lease = Lease(self.fs, self.folder, device=0)

    def _has_lock_file(self) -> bool:
        return not self._name  # for the same reason, only a manager's lock on its folder has one

    def _new_transaction(self, listing: Listing, lock: CommitLock) -> Transaction:
        """Raise if another writer may have overwritten our early uploads."""
        if listing.is_file(revoked := self.lease.path(REVOKED)):
            self._hidden.append(revoked)
        if self._early and (
            any(listing.stat(path) != stat for path, stat in self._index_stats.items())
            or revoked in self._hidden
        ):
            path, self._early = min(self._early), set()  # those names are the other writer's now
            raise WriteConflictError(errno.EEXIST, "Another writer is saving this too", path)
        for path in self._early:
            listing.discard(path)  # the commit is planned as if they were still staged
        return _CopyingTransaction(self, listing, lock)

    def _clean_up(self, lease: Lease) -> None:
        self._abandon_files()
        self._incomplete = {}
        try:
            # An early upload with no index is a whole checkpoint that may have replaced the old
            # one, so it must stay.
            if self._early and self._index_stats:
                with contextlib.suppress(WriteConflictError, InvalidArgumentError):
                    self.transact(lambda _: list(map(self.fs.remove, self._early)))
            for path in self._hidden:
                self.fs.remove(path)
        except OSError:
            pass  # if the store is down, do not wait for it again for each file
        self._paths, self._hidden, self._early, self._pending = [], [], set(), {}
        lease.close()


class _PendingFile(WritableFile):
    """A new file that is buffered in memory, and becomes an upload once it is too large."""

    def __init__(self, staging: CopyingStaging, path: str, find_target: FindTarget | None) -> None:
        self._staging, self.find_target = staging, find_target
        self.staged = self.path = path  # the latter is where it is uploaded to, if it is
        self.content: bytearray | None = bytearray()
        self._upload: WritableFile | None = None

    def write_some(self, offset: int, data: memoryview) -> int:
        if self.content is not None and offset + len(data) <= MAX_HELD_FILE_BYTES:
            self.content += data
            return len(data)
        return self.upload().write_some(offset, data)

    def close(self) -> None:
        self._staging.end_file(self)

    def abandon(self) -> None:
        if self._upload:
            self._upload.abandon()

    def upload(self) -> WritableFile:
        """Return the upload, beginning it with the buffered bytes if need be."""
        if self._upload is None:
            self._upload = self._staging.begin_upload(self)
            self._upload.write_some(0, memoryview(self.content or b""))
            self.content = None
        return self._upload


class _CopyingTransaction(Transaction):
    _staging: CopyingStaging

    def make_permanent(self) -> None:
        """Do nothing, since every operation is permanent."""

    def roll_back(self) -> None:
        """Leave the folder as the last operation left it."""

    def _apply_alike(self, operations: list[Operation]) -> None:
        if staged := [one.staged for one in operations if isinstance(one, Put | Link)]:
            self._lock.check()
            self._staging.complete_uploads(staged)
        creates_files = isinstance(operations[0], Write)  # `Staging.create` is not thread-safe
        threads = 1 if creates_files else self._staging.fs.abilities.writes_at_once
        map_on_threads(self._apply_one, operations, threads)

    def _put(self, staged: str, path: str) -> None:
        self._staging.put(staged, path)

    def _remove(self, path: str) -> None:
        if not self.listing.rules_out(path):
            self._staging.fs.remove(path)

    def _sync(self) -> None:
        """Do nothing, since each operation is durable by the time that it returns."""
