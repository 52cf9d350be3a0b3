"""The commit lock, which lets one writer at a time change a checkpoint's files, or a folder's.

A writer creates a lease file and then lists the folder. Of two that do so at once, at least one
sees the other and backs off. That needs no `flock`, so it holds across hosts and on object stores.

A writer that breaks an expired lock revokes its holder's lease, in case that has only stalled.
"""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.listing import Listing
from tsckpt._storage.retry import sleep_with_jitter
from tsckpt._storage.staging.lease import (
    COMMIT_EXPIRY_SECONDS,
    COMMITTING,
    REVOKED,
    Lease,
    Peers,
    digest,
)

MAX_WAIT_SECONDS = 10 * 60
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25


class WriteConflictError(FileExistsError):
    """Another writer has taken over the names that this one was writing to."""


class LockLostError(WriteConflictError):
    """The lock was broken. Our last operation may have landed after the new holder's."""


class CommitLock:
    """The lock on the checkpoint called `name`, or with an empty name, on the whole folder.

    Errors name `prefix`. Without a file, the lock excludes only this process's other writers.
    """

    def __init__(
        self,
        lease: Lease,
        prefix: str,
        name: str,
        with_file: bool,
        list_folder: Callable[[], Listing],
    ) -> None:
        self._lease, self._peers = lease, Peers(lease)
        self._prefix, self._with_file, self._list_folder = prefix, with_file, list_folder
        self._label = f"{COMMITTING}-{digest(name.casefold())}" if name else COMMITTING
        self._is_wanted, self._may_be_lost = True, False

    def acquire(self) -> Listing:
        """Wait for the lock, and return the listing that showed no other holder."""
        for _ in self._attempts():
            self._lease.acquire(self._label, self._with_file)
            if self._is_uncontested(listing := self._list_folder()):
                return listing
            self.release()
        raise InterruptedError

    def check(self) -> None:
        """Raise if the lock has been lost. This makes no I/O call unless the writer has stalled."""
        lease = self._lease
        self._may_be_lost |= lease.longest_pause() > COMMIT_EXPIRY_SECONDS / 2
        if not (self._with_file and self._may_be_lost):
            return
        for _ in self._attempts():
            lease.acquire(self._label)
            listing = self._list_folder()
            if listing.is_file(lease.path(REVOKED)):
                lease.files.append(REVOKED)  # so that it is removed with our own lease files
                reason = "This save stalled, and another writer went ahead"
                raise LockLostError(errno.EEXIST, reason, self._prefix)
            if self._is_uncontested(listing):
                self._may_be_lost = False
                return
        raise LockLostError(errno.EEXIST, "This save stalled, and was interrupted", self._prefix)

    def cancel(self) -> None:
        """Make a thread that is waiting for the lock give up."""
        self._is_wanted = False

    def release(self) -> None:
        self._lease.release(self._label)

    def _attempts(self) -> Iterator[None]:
        """Yield once for each attempt, with exponential backoff, until cancelled or timed out."""
        deadline, pause = time.monotonic() + MAX_WAIT_SECONDS, _FIRST_PAUSE_SECONDS
        while self._is_wanted:
            yield
            if time.monotonic() > deadline:
                reason = "Another writer has not finished its commit here"
                raise OSError(errno.EDEADLK, reason, self._prefix)
            sleep_with_jitter(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _is_uncontested(self, listing: Listing) -> bool:
        """Return whether no live writer wants this lock too. If so, break any expired ones."""
        rivals = self._peers.leases(listing, self._conflicts_with)
        if any(map(self._peers.is_held_by_this_thread, rivals)):
            raise InvalidArgumentError(
                "this save came in the middle of another one's commit, in the same thread",
                path=self._prefix,
            )
        if any(map(self._peers.is_live, rivals)):
            return False
        for owner, label in filter(self._peers.may_have_stalled, rivals):
            self._peers.revoke(owner)
            with contextlib.suppress(OSError):
                self._lease.fs.remove(path := owner.path(listing.folder, label))
                listing.discard(path)
        return True

    def _conflicts_with(self, label: str) -> bool:
        either_locks_the_folder = COMMITTING in (label, self._label)
        return label.startswith(COMMITTING) and (label == self._label or either_locks_the_folder)
