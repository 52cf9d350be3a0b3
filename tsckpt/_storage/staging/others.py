"""Tells a folder's live writers from its dead ones, on whatever storage and whichever host.

On this host, a writer is dead once its process is. From another, a held lock proves life, but a
free one proves nothing, since many shared file systems keep locks to one host. So there, a writer
is dead once its signs have been silent for long enough.
"""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from tsckpt._storage.base import FileStat
from tsckpt._storage.listing import Listing
from tsckpt._storage.local.filesystem import calls
from tsckpt._storage.paths import join
from tsckpt._storage.staging.presence import Presence, open_presences
from tsckpt._storage.staging.signs import LOCK, STOP, TURN, Owner, Sign, signs_in

SILENT_TURN_SECONDS = 30  # short, since others wait for it, and its writer can start over
SILENT_WRITER_SECONDS = 5 * 60
_SIGNLESS_WRITER_SECONDS = 7 * 24 * 3600
_OLD_FOLDER_LOCK = ".tsckpt.lock"  # 0.1.0 left it if it was killed


class Others:
    """The writers in a folder, as one of them sees the rest."""

    def __init__(self, presence: Presence) -> None:
        self._presence, self._own = presence, presence.owner
        self._fs, self._folder = presence.fs, presence.folder
        self._first_seen: dict[tuple[str, FileStat], float] = {}

    def showing(self, listing: Listing, is_wanted: Callable[[str], bool]) -> list[Sign]:
        """Their signs with such a label, be they alive or not."""
        signs = set(signs_in(listing))
        for other in filter(None, (reference() for reference in open_presences.valuerefs())):
            if (other.folder, other.owner.process) == (self._folder, self._own.process):
                signs.update(Sign(other.owner, label) for label in list(other.threads))
        return [sign for sign in signs if sign.owner != self._own and is_wanted(sign.label)]

    def is_alive(self, sign: Sign) -> bool:
        if other := self._in_this_process(sign.owner):
            return sign.label in other.threads
        return self._is_alive(sign.owner, [sign.label])

    def is_from_this_thread(self, sign: Sign) -> bool:
        other = self._in_this_process(sign.owner)
        return other is not None and other.threads.get(sign.label) == threading.get_ident()

    def may_have_stalled(self, sign: Sign) -> bool:
        """Of a sign that is not alive: whether it is still there, and only silence says so."""
        if self._in_this_process(sign.owner) or self._proof_of_life(sign.owner) is not None:
            return False
        return self._fresh_stat(sign.owner.path(self._folder, sign.label)) is not None

    def stop(self, owner: Owner) -> None:
        self._fs.touch(owner.path(self._folder, STOP))

    def sweep(self, listing: Listing) -> None:
        """Removes the hidden files of writers that have died."""
        if _OLD_FOLDER_LOCK in listing.names:
            with contextlib.suppress(OSError):
                if not self._is_locked(path := join(self._folder, _OLD_FOLDER_LOCK)):
                    self._fs.remove(path)
        labels_by_owner = defaultdict(list)
        for owner, label in signs_in(listing):
            labels_by_owner[owner].append(label)
        for owner, labels in labels_by_owner.items():
            with contextlib.suppress(OSError):
                if not self._in_this_process(owner) and not self._is_alive(owner, labels):
                    for label in sorted(labels, key=str.isdigit, reverse=True):  # its signs last
                        self._fs.remove(path := owner.path(self._folder, label))
                        listing.discard(path)

    def _in_this_process(self, owner: Owner) -> Presence | None:
        return open_presences.get(owner) if owner.process == self._own.process else None

    def _is_alive(self, owner: Owner, labels: list[str]) -> bool:
        """Goes by those of its files."""
        if (proof := self._proof_of_life(owner)) is not None:
            return proof
        if all(label.startswith(TURN) for label in labels):
            patience = SILENT_TURN_SECONDS
        elif all(map(str.isdigit, labels)):
            patience = _SIGNLESS_WRITER_SECONDS
        else:
            patience = SILENT_WRITER_SECONDS
        paths = (owner.path(self._folder, label) for label in sorted(labels, key=str.isdigit))
        return any(self._silence(path) < patience for path in paths)

    def _proof_of_life(self, owner: Owner) -> bool | None:
        """Of a writer that is not open in this process. None if only its silence can tell."""
        own, lock = self._own, owner.path(self._folder, LOCK)

        def has_ended_here() -> bool:
            return owner.process == own.process or not calls.is_running(owner.process)

        if owner.host == own.host and has_ended_here():
            return False
        if self._presence.lock_file is None:
            return None
        if self._is_locked(lock):
            return True
        if owner.host is None:  # 0.1.0 touches no signs, so its lock is all that there is
            return False
        # A container that has been restarted is a new host, but sees the old one's locks.
        sees_its_locks = owner.disk == own.disk and self._is_locked(self._presence.path(LOCK))
        return False if sees_its_locks and has_ended_here() else None

    def _is_locked(self, path: str) -> bool:
        try:
            return not self._fs.open_lock(path).try_lock()
        except FileNotFoundError:
            return False
        except OSError:  # it is not ours to look at
            return True

    def _silence(self, path: str) -> float:
        """In seconds, and by the storage's clock if we can read it, as hosts' clocks differ."""
        if (stat := self._fresh_stat(path)) is None:
            return math.inf
        watched = time.monotonic() - self._first_seen.setdefault((path, stat), time.monotonic())
        newest_own = self._presence.files[-1:]
        own = self._fresh_stat(self._presence.path(newest_own[0])) if newest_own else None
        now = own.modified if own else time.time_ns()
        return max(watched, (now - stat.modified) / 1e9 if stat.modified else 0)

    def _fresh_stat(self, path: str) -> FileStat | None:
        """Opening a file is what makes NFS ask the server."""
        try:
            return file.stat() if (file := self._fs.open(path)) else None
        except PermissionError:
            return self._fs.stat(path)
