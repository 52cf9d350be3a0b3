"""Leases, which tell live writers from dead ones, and the commit lock that is built on them.

Every hidden file of a writer has that writer's token in its name:

    .tsckpt-<token>.<number>    a staged file, or a replaced one that is kept for a rollback
    .tsckpt-<token>.<label>     a lease file, whose label says what the writer is doing

A token is `<host>-<disk>-<process>-<random>`. A heartbeat thread keeps touching the lease files.

A writer on this host is dead once its process is. For one on another host, a held `flock` proves
that it lives, but a free one proves nothing, since many shared file systems keep locks to one host.
Such a writer is dead once its lease has expired.

To take the commit lock, a writer creates a lease file and then lists the folder. Of two that do so
at once, at least one sees the other and backs off. That needs no `flock`, so it holds across hosts
and on object stores. A writer that breaks an expired lock revokes its holder's lease, in case that
has only stalled.
"""

import _thread
import contextlib
import errno
import functools
import itertools
import math
import os
import re
import socket
import threading
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.base import FileStat, FileSystem, LockFile
from tsckpt._storage.listing import Listing
from tsckpt._storage.local.filesystem import calls
from tsckpt._storage.paths import join
from tsckpt._storage.retry import sleep_with_jitter

# How labels begin. Released versions look for these very words, so they cannot change.
ALIVE = "lock"  # the writer holds a `flock` on this file for as long as it lives
COMMITTING = "turn"  # it holds the commit lock, or is trying to take it
SAVING_STEP = "step"  # it is saving that step of a run
REVOKED = "stop"  # another writer has taken over, and left this file to tell it so

HEARTBEAT_SECONDS = 3
_BEATS_PER_RENEWAL = 10  # of the other lease files; the commit lock's is renewed at every beat
COMMIT_EXPIRY_SECONDS = 30  # short, since others wait for the lock, and its holder can start over
EXPIRY_SECONDS = 5 * 60
_UNLEASED_EXPIRY_SECONDS = 7 * 24 * 3600  # for staged files whose writer has no lease file
MAX_WAIT_SECONDS = 10 * 60
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25

HIDDEN_NAME = re.compile(
    r"\.tsckpt-(?P<token>"
    r"(?P<host>[0-9a-f]{8})-(?P<disk>[0-9a-f]{8})-(?P<process>[0-9]{1,10})-[0-9a-f]{16}"
    r")\.(?P<label>[0-9]+|lock|stop|(?:turn|step)[-0-9a-f]*)"
)

_boot_and_namespace = functools.cache(calls.boot_and_namespace)
open_leases: "weakref.WeakValueDictionary[Owner, Lease]" = weakref.WeakValueDictionary()


class Owner(NamedTuple):
    """The writer that a token identifies."""

    token: str
    host: str  # equal for writers that can see each other's processes
    disk: str  # equal for writers that can see each other's locks, such as one machine's containers
    process: int

    @classmethod
    def new(cls, device: int) -> "Owner":
        boot, namespace = _boot_and_namespace()
        host, process = digest(f"{socket.gethostname()} {boot} {namespace}"), os.getpid()
        disk = digest(f"{boot or host} {device}")
        return cls(f"{host}-{disk}-{process}-{os.urandom(8).hex()}", host, disk, process)

    def path(self, folder: str, label: str) -> str:
        return join(folder, f".tsckpt-{self.token}.{label}")


class HiddenFile(NamedTuple):
    """A lease file, or a staged file if the label is a number."""

    owner: Owner
    label: str


def digest(text: str) -> str:
    """Return eight hex digits that stand for the text in a file name."""
    return f"{zlib.crc32(text.encode('utf-8', 'backslashreplace')):08x}"


def machine_id() -> str:
    """Return a name that is equal for processes that share a kernel, and so its page cache."""
    return _boot_and_namespace()[0] or socket.gethostname()


class Lease:
    """One writer's lease files in one folder, and the heartbeat that renews them."""

    def __init__(self, fs: FileSystem, folder: str, device: int) -> None:
        self.fs, self.folder, self.owner = fs, folder, Owner.new(device)
        self.threads: dict[str, int] = {}  # for each label held, the thread that acquired it
        self.files: list[str] = []  # the labels that have a file, with the newest last
        self.lock_file: LockFile | None = None
        self._renewing = threading.RLock()  # or a late heartbeat could recreate a released file
        self._until_closed: threading.Lock | None = None
        self._commit_renewed_at = self._longest_pause = 0.0
        open_leases[self.owner] = self

    def path(self, label: str) -> str:
        return self.owner.path(self.folder, label)

    def acquire(self, label: str, with_file: bool = True) -> None:
        """Announce a label to the other writers. Without a file, only this process's see it."""
        self.threads[label] = threading.get_ident()
        if with_file:
            if label not in self.files:
                self.files.append(label)
            began = time.monotonic()
            self.fs.touch(self.path(label))
            if label.startswith(COMMITTING):
                self._commit_renewed_at, self._longest_pause = began, 0
            self._start_heartbeat()

    def prove_alive(self) -> None:
        """Create the `ALIVE` file, and `flock` it if the file system allows."""
        self.acquire(ALIVE)
        with contextlib.suppress(OSError):
            if (file := self.fs.open_lock(self.path(ALIVE))).try_lock():
                self.lock_file = file

    def longest_pause(self) -> float:
        """Return the most seconds for which the commit lock went unrenewed since `acquire`."""
        return max(time.monotonic() - self._commit_renewed_at, self._longest_pause)

    def release(self, label: str) -> None:
        """Give up a label. A file that cannot be removed is left to a later sweep."""
        with self._renewing:
            try:
                if label in self.files:
                    with contextlib.suppress(OSError):
                        self.fs.remove(self.path(label))
                    self.files.remove(label)
            finally:
                self.threads.pop(label, None)

    def close(self) -> None:
        self.lock_file = None  # closed first, as NFS would keep an open file under another name
        for label in reversed([*self.files, *self.threads]):
            self.release(label)
        if until_closed := self._until_closed:
            self._until_closed = None
            until_closed.release()
        open_leases.pop(self.owner, None)

    def _start_heartbeat(self) -> None:
        if self._until_closed is None:
            (until_closed := threading.Lock()).acquire()
            self._until_closed = until_closed
            with contextlib.suppress(RuntimeError):  # no threads are left, or Python is exiting
                _thread.start_new_thread(_heartbeat, (weakref.ref(self), until_closed))

    def _renew(self, only_commit_lock: bool) -> None:
        with self._renewing, contextlib.suppress(OSError):
            for label in list(self.files):
                if label.startswith(COMMITTING):
                    began = time.monotonic()
                    self.fs.touch(self.path(label))
                    self._longest_pause, self._commit_renewed_at = self.longest_pause(), began
                elif not only_commit_lock:
                    self.fs.touch(self.path(label))


def _heartbeat(reference: "weakref.ref[Lease]", until_closed: threading.Lock) -> None:
    for count in itertools.count(1):
        if until_closed.acquire(timeout=HEARTBEAT_SECONDS) or not (lease := reference()):
            return
        lease._renew(only_commit_lock=count % _BEATS_PER_RENEWAL > 0)
        del lease  # so that a forgotten writer can be collected


class Peers:
    """The other writers in a folder, as the holder of one lease sees them."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._own = lease, lease.owner
        self._fs, self._folder = lease.fs, lease.folder
        self._first_seen: dict[tuple[str, FileStat], float] = {}

    def leases(self, listing: Listing, is_wanted: Callable[[str], bool]) -> list[HiddenFile]:
        """Return the other writers' leases that have a wanted label, expired ones included."""
        found = set(_hidden_files(listing))
        for other in filter(None, (reference() for reference in open_leases.valuerefs())):
            if (other.folder, other.owner.process) == (self._folder, self._own.process):
                found.update(HiddenFile(other.owner, label) for label in list(other.threads))
        return [file for file in found if file.owner != self._own and is_wanted(file.label)]

    def is_live(self, file: HiddenFile) -> bool:
        """Return whether a lease is still held."""
        if other := self._in_this_process(file.owner):
            return file.label in other.threads
        return self._is_alive(file.owner, [file.label])

    def is_held_by_this_thread(self, file: HiddenFile) -> bool:
        other = self._in_this_process(file.owner)
        return other is not None and other.threads.get(file.label) == threading.get_ident()

    def may_have_stalled(self, file: HiddenFile) -> bool:
        """Return whether a lease that is not live has only expired, so its writer may yet go on."""
        if self._in_this_process(file.owner) or self._proof_of_life(file.owner) is not None:
            return False
        return self._fresh_stat(file.owner.path(self._folder, file.label)) is not None

    def revoke(self, owner: Owner) -> None:
        """Leave a file that tells a writer that another one has taken over."""
        self._fs.touch(owner.path(self._folder, REVOKED))

    def sweep(self, listing: Listing) -> None:
        """Remove the hidden files of dead writers, from the folder and from the listing."""
        labels_by_owner = defaultdict(list)
        for owner, label in _hidden_files(listing):
            labels_by_owner[owner].append(label)
        for owner, labels in labels_by_owner.items():
            with contextlib.suppress(OSError):
                if not self._in_this_process(owner) and not self._is_alive(owner, labels):
                    for label in sorted(labels, key=str.isdigit, reverse=True):  # lease files last
                        self._fs.remove(path := owner.path(self._folder, label))
                        listing.discard(path)

    def _in_this_process(self, owner: Owner) -> Lease | None:
        return open_leases.get(owner) if owner.process == self._own.process else None

    def _is_alive(self, owner: Owner, labels: list[str]) -> bool:
        """Return whether a writer lives. Without proof, go by the age of those of its files."""
        if (proof := self._proof_of_life(owner)) is not None:
            return proof
        if all(label.startswith(COMMITTING) for label in labels):
            expiry = COMMIT_EXPIRY_SECONDS
        elif all(map(str.isdigit, labels)):
            expiry = _UNLEASED_EXPIRY_SECONDS
        else:
            expiry = EXPIRY_SECONDS
        paths = (owner.path(self._folder, label) for label in sorted(labels, key=str.isdigit))
        return any(self._age(path) < expiry for path in paths)

    def _proof_of_life(self, owner: Owner) -> bool | None:
        """Return what a writer's process id and `flock` prove, or None if they prove nothing.

        The writer is none of those that are open in this process.
        """
        own = self._own

        def has_ended_here() -> bool:
            return owner.process == own.process or not calls.is_running(owner.process)

        if owner.host == own.host and has_ended_here():
            return False
        if self._lease.lock_file is None:
            return None
        if self._is_locked(owner.path(self._folder, ALIVE)):
            return True
        # A container that has been restarted is a new host, but sees the old one's locks.
        sees_its_locks = owner.disk == own.disk and self._is_locked(self._lease.path(ALIVE))
        return False if sees_its_locks and has_ended_here() else None

    def _is_locked(self, path: str) -> bool:
        try:
            return not self._fs.open_lock(path).try_lock()
        except FileNotFoundError:
            return False
        except OSError:  # it is another user's, so assume that it is in use
            return True

    def _age(self, path: str) -> float:
        """Return the seconds since a file was last touched.

        Hosts' clocks differ, so "now" is the time of our own newest lease file, if there is one.
        """
        if (stat := self._fresh_stat(path)) is None:
            return math.inf
        watched = time.monotonic() - self._first_seen.setdefault((path, stat), time.monotonic())
        newest_own = self._lease.files[-1:]
        own = self._fresh_stat(self._lease.path(newest_own[0])) if newest_own else None
        now = own.modified if own else time.time_ns()
        return max(watched, (now - stat.modified) / 1e9 if stat.modified else 0)

    def _fresh_stat(self, path: str) -> FileStat | None:
        """Stat a file by opening it, which makes NFS ask the server and not its cache."""
        try:
            return file.stat() if (file := self._fs.open(path)) else None
        except PermissionError:
            return self._fs.stat(path)


def _hidden_files(listing: Listing) -> Iterator[HiddenFile]:
    for match in filter(None, map(HIDDEN_NAME.fullmatch, listing.starting_with(".tsckpt-"))):
        owner = Owner(match["token"], match["host"], match["disk"], int(match["process"]))
        yield HiddenFile(owner, match["label"])


class WriteConflictError(FileExistsError):
    """Another writer has taken over the names that this one was writing to."""


class LockLostError(WriteConflictError):
    """The lock was broken. Our last operation may have landed after the new holder's."""


class CommitLock:
    """Lets one writer at a time change the checkpoint `name`, or with an empty name, the folder.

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
