"""A writer's staged files, and the transaction that publishes them, on any kind of storage."""

import abc
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from tsckpt._core.future import map_on_threads, run_uninterrupted
from tsckpt._storage.base import FileSystem, Permissions, WritableFile
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import split
from tsckpt._storage.retry import TRANSIENT
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.locks import CommitLock, HiddenFile, Lease, LockLostError, Peers
from tsckpt._storage.staging.operations import Link, Operation, Put, Remove, Sync, Write

WRITE_BACK_BYTES = 4 << 20
_MAX_UNWRITTEN_BYTES = 128 << 20  # keeps the final sync short, since Ctrl-C cannot interrupt it
_OWNER_MAY_WRITE = 0o600


class StagedFile:
    """A file that is being written under a hidden name.

    If it is to be durable, the disk is sent its bytes while more are being written.
    """

    def __init__(
        self,
        fs: FileSystem,
        path: str,
        writable: WritableFile,
        durable: bool,
        takes_any_order: Callable[[], bool],
    ) -> None:
        self.fs, self.path, self.writable, self.is_durable = fs, path, writable, durable
        self.takes_any_order = takes_any_order  # whether writes may be out of order; slow to ask
        self._direct: WritableFile | None = None

    def restrict_to(self, permissions: Permissions | None) -> None:
        """Give the file the permissions of one that it replaces, while it stays writable."""
        if permissions:
            mode = permissions.mode | _OWNER_MAY_WRITE
            self.fs.set_permissions(self.path, permissions._replace(mode=mode))

    def direct(self) -> WritableFile | None:
        """Return the file opened for direct I/O, which pays only if it must be synced anyway."""
        if self._direct is None and self.is_durable and self.fs.abilities.direct_io:
            self._direct = self.writable.direct()
        return self._direct

    def write_at(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += self.writable.write_some(offset + done, data[done:])
        if self.is_durable:
            for block in range(offset // WRITE_BACK_BYTES, (offset + done) // WRITE_BACK_BYTES):
                self.write_back((block + 1) * WRITE_BACK_BYTES)

    def write_back(self, stop: int) -> None:
        """Start writing back the block that ends at `stop`, and wait if the disk lags far."""
        start = stop - WRITE_BACK_BYTES
        self.writable.start_writeback(start, WRITE_BACK_BYTES)
        if start >= _MAX_UNWRITTEN_BYTES:
            self.writable.await_writeback(start - _MAX_UNWRITTEN_BYTES, WRITE_BACK_BYTES)

    def finish(self) -> None:
        """Sync the file if it is to be durable, and close it."""
        if self.is_durable:
            self.writable.sync()
        if self._direct:
            self._direct.close()
        self.writable.close()

    def abandon(self) -> None:
        """Let go of the file without completing it."""
        if self._direct:
            self._direct.abandon()
        self.writable.abandon()


class UploadTarget(NamedTuple):
    """A final name that a file may be uploaded to before the commit, as no live checkpoint uses it.

    That saves an object store from copying the file at the commit.
    """

    path: str
    # The index whose change shows that another writer has committed at this prefix meanwhile. It
    # is None if the new file is a whole checkpoint by itself.
    index_path: str | None


class Reservation(NamedTuple):
    """Files that one writer will commit, and other processes are to write. It can be pickled.

    It has only names, since those processes may reach the folder by another path.
    """

    names: list[str]
    permissions: Permissions | None = None
    takes_any_order: bool = False
    lease: str | None = None  # a file that is there for as long as the committer waits for these
    rivals: tuple[str, ...] = ()  # files that would show that another writer has taken over


FindTarget: TypeAlias = Callable[[], UploadTarget | None]
FindReplaced: TypeAlias = Callable[[Listing], Iterable[str]]


class Transaction(abc.ABC):
    """Applies operations while the commit lock is held, and keeps `listing` up to date."""

    def __init__(self, staging: "Staging", listing: Listing, lock: CommitLock) -> None:
        self._staging, self.listing, self._lock = staging, listing, lock

    def apply(self, operations: Iterable[Operation]) -> None:
        for _, neighbours in itertools.groupby(operations, type):
            self._apply_alike(list(neighbours))

    @abc.abstractmethod
    def make_permanent(self) -> None:
        """Give up the ability to roll back, for the operations so far and for all later ones."""

    @abc.abstractmethod
    def roll_back(self) -> None:
        """Undo the operations in reverse order, as far as the storage allows."""

    def _apply_alike(self, operations: list[Operation]) -> None:
        """Apply operations of one kind, which may take effect in any order."""
        for operation in operations:
            self._apply_one(operation)

    def _apply_one(self, operation: Operation) -> None:
        match operation:
            case Put(staged, path):
                self._publish(staged, path)
            case Link(staged, path):
                self._publish(self._staging.duplicate(staged), path)
            case Write(content, path):
                self._publish(self._staging.create_with(content), path)
            case Remove(path):
                self._lock.check()
                self._remove(path)
                self.listing.discard(path)
            case Sync():
                self._sync()

    def _publish(self, staged: str, path: str) -> None:
        self._lock.check()
        self._put(staged, path)
        self.listing.add(path)
        self._lock.check()  # the writer may have stalled within that very call

    @abc.abstractmethod
    def _put(self, staged: str, path: str) -> None: ...

    @abc.abstractmethod
    def _remove(self, path: str) -> None: ...

    @abc.abstractmethod
    def _sync(self) -> None: ...


class Staging(abc.ABC):
    """One writer's new files for a prefix, which readers cannot see until a transaction.

    The storage is not touched until the first file is needed. A prefix that ends in a slash stands
    for the whole folder, and its commit lock then covers every checkpoint in that folder.
    """

    def __init__(self, fs: FileSystem, prefix: str, durable: bool) -> None:
        self.fs, self._prefix, self.is_durable = fs, prefix, durable
        self.folder, self._name = split(prefix)
        self.may_upload_early = not fs.abilities.rename  # that is, to an `UploadTarget`
        self._lease: Lease | None = None
        self._listing: Listing | None = None
        self._is_committing = self._closes_after_commit = False
        self._paths: list[str] = []
        self._files: list[StagedFile] = []

    @property
    def lease(self) -> Lease:
        """This writer's lease, which is taken on first use."""
        if self._lease is None:
            self._take_lease()
        assert self._lease is not None
        return self._lease

    @property
    def listing(self) -> Listing:
        """The folder as of the last sweep or transaction, without dead writers' files."""
        return self._listing or self.sweep()

    def sweep(self, start: str | None = None) -> Listing:
        """Remove the hidden files of dead writers, and return a listing of what is left.

        It covers hidden names and those that begin with `start`, by default the prefix's own name.
        """
        lease, self._listing = self.lease, self._list_folder(start)
        Peers(lease).sweep(self._listing)
        return self._listing

    def live_peers(self, start: str) -> list[HiddenFile]:
        """Return the other writers' live leases whose labels begin with `start`."""
        peers = Peers(self.lease)
        leases = peers.leases(self.listing, lambda label: label.startswith(start))
        return list(filter(peers.is_live, leases))

    def take_over_final_names(self, label: str, are_names_unused: bool) -> bool:
        """Revoke other writers' leases with this label, and return whether we may upload early.

        Those writers are after the same final names. Since their uploads may still land, ours then
        go to hidden names. So they do if the names are in use, and wherever files can be renamed.
        """
        if self.may_upload_early:
            rivals = [file for file in self.live_peers(label) if file.label == label]
            for rival in rivals:
                Peers(self.lease).revoke(rival.owner)
            self.may_upload_early = are_names_unused and not rivals
        return self.may_upload_early

    @abc.abstractmethod
    def create(self, find_target: FindTarget | None = None) -> StagedFile:
        """Create a staged file. An object store asks `find_target` where it may upload it."""

    @abc.abstractmethod
    def reuse(self, originals: list[SourceFile], find_targets: list[FindTarget]) -> list[str]:
        """Stage files of another checkpoint without moving their data through this machine.

        Return their staged paths, up to the first that cannot be staged so, or has changed.
        """

    @abc.abstractmethod
    def reserve(self, count: int, find_targets: Callable[[], list[UploadTarget]]) -> Reservation:
        """Stage files that other processes will write, and that are removed like any others.

        An object store asks `find_targets` for the final names that they may be uploaded to.
        """

    @abc.abstractmethod
    def create_spool(self) -> StagedFile:
        """Create a temporary file, which is to be read back and thrown away."""

    @abc.abstractmethod
    def duplicate(self, original: str) -> str:
        """Return a staged path for a file, whose `Put` leaves the original where it is."""

    @abc.abstractmethod
    def adopt(self, original: str) -> str:
        """Stage another writer's file. The result survives the original's being overwritten."""

    @abc.abstractmethod
    def inherit_permissions(self, find_replaced: FindReplaced) -> None:
        """Make new files no more accessible than the files that they replace."""

    def create_with(self, content: bytes) -> str:
        """Stage a small file with this content, and return its path."""
        file = self.create()
        file.is_durable &= bool(content)  # an empty one has no data to sync
        file.write_at(0, memoryview(content))
        file.finish()
        return file.path

    def new_path(self) -> str:
        """Return an unused hidden path, which `close` will clean up."""
        if self._listing is None:
            self.sweep()
        self._paths.append(self.lease.path(str(len(self._paths))))
        return self._paths[-1]

    def transact(self, body: Callable[[Transaction], object]) -> None:
        """Call `body` with the commit lock held, and roll back what it applied if it raises.

        It runs off the main thread. So a signal handler cannot interrupt it, and can itself save.
        """
        lease = self.lease
        lock = CommitLock(lease, self._prefix, self._name, self._has_lock_file(), self._list_folder)

        def run_locked() -> None:
            self._is_committing = True
            try:
                self._listing = listing = lock.acquire()
                Peers(lease).sweep(listing)
                self._run(body, self._new_transaction(listing, lock), lock)
            finally:
                self._is_committing = False
                lock.release()
                if self._closes_after_commit:
                    self._closes_after_commit = False
                    self.close()

        run_uninterrupted(run_locked, lock.cancel)

    def close(self) -> None:
        """Remove the files that were not published. A later writer sweeps those that resist."""
        lease = self._lease
        if lease is None or lease.owner.process != os.getpid():  # a forked child must not clean up
            return
        if self._is_committing:  # after a second Ctrl-C, the transaction goes on by itself
            self._closes_after_commit = True
            return
        try:
            self._clean_up(lease)
            self._lease = self._listing = None
        except KeyboardInterrupt:
            self.close()
            raise

    @abc.abstractmethod
    def _take_lease(self) -> None:
        """Set `_lease`."""

    @abc.abstractmethod
    def _has_lock_file(self) -> bool:
        """Return whether the commit lock is a file, and so excludes other processes too."""

    @abc.abstractmethod
    def _new_transaction(self, listing: Listing, lock: CommitLock) -> Transaction: ...

    @abc.abstractmethod
    def _clean_up(self, lease: Lease) -> None:
        """Remove the staged files, and then close the lease."""

    def _reuse_at(self, originals: list[SourceFile], paths: list[str]) -> list[str]:
        """Do what `reuse` does, given the path for each file."""
        pairs, at_once = list(zip(originals, paths, strict=True)), self.fs.abilities.writes_at_once
        are_staged = map_on_threads(lambda pair: self._link_or_copy(*pair), pairs, at_once)
        return paths[: [*are_staged, False].index(False)]

    def _link_or_copy(self, original: SourceFile, path: str) -> bool:
        """Make a hard link or a server-side copy, and return whether it is of the opened file."""
        fs = self.fs
        if fs.abilities.link:
            if not fs.link(original.path, path):
                return False
            if fs.stat(path) != original.stat:
                fs.remove(path)
                return False
            if self.is_durable:  # whoever wrote it may not have synced it
                fs.sync_file(path)
            return True
        try:
            fs.copy(original.path, path)
        except OSError as error:
            if error.errno in TRANSIENT:  # the copy may yet land, so nothing else may have its name
                raise
            return False
        return original.is_unchanged()

    def _list_folder(self, start: str | None = None) -> Listing:
        start = self._name if start is None else start
        return Listing(self.fs, self.folder, (start, ".") if start else ("",))

    def _run(
        self, body: Callable[[Transaction], object], transaction: Transaction, lock: CommitLock
    ) -> None:
        try:
            body(transaction)
        except LockLostError:
            raise  # the names are no longer ours to put back
        except BaseException:
            with contextlib.suppress(OSError):  # every state on the way back is a whole checkpoint
                lock.check()
                transaction.roll_back()
            raise

    def _abandon_files(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                file.abandon()
        self._files = []
