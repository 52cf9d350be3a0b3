"""How writers in one folder know of each other, on whatever storage and whichever host.

    .tsckpt-<token>.<n>        a staged file, or one that has been moved aside
    .tsckpt-<token>.<label>    a sign, which says that its writer lives, and what it is doing

A token is `<host>-<process>-<random>`. On the same host, a writer is dead once its process is. From
another, a held lock proves life, but a free one proves nothing, since many shared file systems keep
locks to one host. So writers keep touching their signs, and one that falls silent is dead.
"""

import _thread
import contextlib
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
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tsckpt._storage.base import FileSystem, LockFile, Stamp
from tsckpt._storage.listing import Listing
from tsckpt._storage.local.system import calls
from tsckpt._storage.paths import join

HIDDEN_NAME = re.compile(
    r"\.tsckpt-(?P<token>(?:(?P<host>[0-9a-f]{8})-(?P<process>[0-9]{1,10})-)?[0-9a-f]{16})"
    r"\.(?P<label>[0-9]+|lock|stop|(?:turn|step)[-0-9a-f]*)"
)
# How labels begin.
LOCK = "lock"  # is locked for as long as its writer lives
TURN = "turn"  # its writer is changing real names
STEP = "step"  # its writer is saving that step of a run
STOP = "stop"  # is left by another writer, which is about to change the names that this one writes

BEAT_SECONDS = 1.5  # between the touches of a turn's sign
_BEATS_PER_TOUCH = 20  # of the other signs
SILENT_TURN_SECONDS = 6  # short, since others wait for it, and going ahead removes no data
SILENT_WRITER_SECONDS = 5 * 60
SIGNLESS_WRITER_SECONDS = 7 * 24 * 3600
_OLD_FOLDER_LOCK = ".tsckpt.lock"  # 0.1.0 left it if it was killed, and has no host in its tokens

_kernel_identity = functools.cache(calls.kernel_identity)
_open_presences: "weakref.WeakValueDictionary[str, Presence]" = weakref.WeakValueDictionary()


class Sign(NamedTuple):
    """A hidden file of some writer."""

    token: str
    host: str | None
    process: int
    label: str


class Presence:
    """One writer's signs in one folder, and its view of the others'."""

    def __init__(self, fs: FileSystem, folder: str) -> None:
        self._fs, self._folder = fs, folder
        self._host = digest(socket.gethostname() + _kernel_identity())
        self.process = os.getpid()
        self._token = f"{self._host}-{self.process}-{os.urandom(8).hex()}"
        self._shown: dict[str, bool] = {}  # by label, whether it has a file
        self._threads: dict[str, int] = {}  # by label, the one that showed it
        self._touching = threading.Lock()  # or a late touch could bring a withdrawn sign back
        self._until_closed: threading.Lock | None = None
        self._lock_file: LockFile | None = None
        self._first_seen: dict[tuple[str, Stamp], float] = {}
        _open_presences[self._token] = self

    def path(self, label: str, token: str | None = None) -> str:
        return join(self._folder, f".tsckpt-{token or self._token}.{label}")

    def show(self, label: str, as_file: bool = True) -> None:
        """Without a file, only this process's writers see it."""
        self._shown[label], self._threads[label] = as_file, threading.get_ident()
        if as_file:
            self._fs.touch(self.path(label))
            self._start_beating()

    def show_lock(self) -> None:
        self.show(LOCK)
        with contextlib.suppress(OSError):
            if (file := self._fs.open_lock(self.path(LOCK))).try_lock():
                self._lock_file = file

    def withdraw(self, label: str) -> None:
        """A file that cannot be removed is left to a later sweep."""
        with self._touching, contextlib.suppress(OSError):
            try:
                if self._shown.get(label):
                    self._fs.remove(self.path(label))
            finally:
                self._threads.pop(label, None)
        self._shown.pop(label, None)

    def close(self) -> None:
        self._lock_file = None  # which closes it; NFS would keep an open file under another name
        for label in reversed(list(self._shown)):
            self.withdraw(label)
        if until_closed := self._until_closed:
            self._until_closed = None
            until_closed.release()
        _open_presences.pop(self._token, None)

    def others(self, listing: Listing, is_wanted: Callable[[str], bool]) -> list[Sign]:
        """The signs of live writers that have such a label."""
        signs = {sign for sign in self._signs(listing) if is_wanted(sign.label)}
        for other in filter(None, (reference() for reference in _open_presences.valuerefs())):
            if other is not self and (other._folder, other.process) == (self._folder, self.process):
                labels = filter(is_wanted, list(other._threads))
                signs.update(Sign(other._token, other._host, other.process, one) for one in labels)
        return [sign for sign in signs if self._is_alive([sign])]

    def stop(self, other: Sign) -> None:
        self._fs.touch(self.path(STOP, other.token))

    def is_from_this_thread(self, sign: Sign) -> bool:
        other = _open_presences.get(sign.token) if sign.process == self.process else None
        return other is not None and other._threads.get(sign.label) == threading.get_ident()

    def sweep(self, listing: Listing) -> None:
        """Removes the hidden files of writers that have died."""
        by_token = defaultdict(list)
        for sign in self._signs(listing):
            by_token[sign.token].append(sign)
        with contextlib.suppress(OSError):
            if _OLD_FOLDER_LOCK in listing.names:
                self._remove_if_free(join(self._folder, _OLD_FOLDER_LOCK))
        for signs in by_token.values():
            with contextlib.suppress(OSError):
                if self._is_alive(signs):
                    turns = (sign for sign in signs if sign.label.startswith(TURN))
                    signs = [turn for turn in turns if not self._is_alive([turn])]
                for sign in sorted(signs, key=lambda sign: not sign.label.isdigit()):
                    self._fs.remove(path := self.path(sign.label, sign.token))
                    listing.discard(path)

    def _signs(self, listing: Listing) -> Iterable[Sign]:
        for match in map(HIDDEN_NAME.fullmatch, listing.starting_with(".tsckpt-")):
            if match and match["token"] != self._token:
                process = int(match["process"] or 0)
                yield Sign(match["token"], match["host"], process, match["label"])

    def _is_alive(self, signs: list[Sign]) -> bool:
        """Goes by those files of one writer."""
        token, host, process, _ = signs[0]
        if process == self.process and (other := _open_presences.get(token)):
            return any(
                not s.label.startswith((TURN, STEP)) or s.label in other._threads for s in signs
            )
        if host == self._host and (process == self.process or not calls.is_running(process)):
            return False
        if self._lock_file:  # so locks work here
            is_locked = self._is_locked(self.path(LOCK, token))
            if is_locked or host is None:
                return is_locked
        if all(sign.label.startswith(TURN) for sign in signs):
            patience = SILENT_TURN_SECONDS
        elif all(sign.label.isdigit() for sign in signs):
            patience = SIGNLESS_WRITER_SECONDS
        else:
            patience = SILENT_WRITER_SECONDS
        touched = sorted(signs, key=lambda sign: sign.label.isdigit())
        return any(self._silence(self.path(sign.label, token)) < patience for sign in touched)

    def _is_locked(self, path: str) -> bool:
        try:
            return not self._fs.open_lock(path).try_lock()
        except FileNotFoundError:
            return False
        except OSError:  # it is not ours to look at
            return True

    def _remove_if_free(self, path: str) -> None:
        if (file := self._fs.open_lock(path)).try_lock():
            self._fs.remove(path)
        file.close()

    def _silence(self, path: str) -> float:
        """In seconds, and by the storage's clock if we can read it, as hosts' clocks differ."""
        if (stamp := self._fresh_stamp(path)) is None:
            return math.inf
        watched = time.monotonic() - self._first_seen.setdefault((path, stamp), time.monotonic())
        newest_own = [label for label, as_file in list(self._shown.items()) if as_file][-1:]
        own = self._fresh_stamp(self.path(newest_own[0])) if newest_own else None
        now = own.modified if own else time.time_ns()
        return max(watched, (now - stamp.modified) / 1e9 if stamp.modified else 0)

    def _fresh_stamp(self, path: str) -> Stamp | None:
        """Opening a file is what makes NFS ask the server."""
        try:
            return file.stamp() if (file := self._fs.open(path)) else None
        except PermissionError:
            return self._fs.stamp(path)

    def _start_beating(self) -> None:
        if self._until_closed is None:
            (until_closed := threading.Lock()).acquire()
            self._until_closed = until_closed
            with contextlib.suppress(RuntimeError):  # no threads are left, or Python is exiting
                _thread.start_new_thread(_beat, (weakref.ref(self), until_closed))

    def _touch(self, only_turns: bool) -> None:
        with self._touching, contextlib.suppress(OSError):
            for label, as_file in list(self._shown.items()):
                if as_file and (label.startswith(TURN) or not only_turns):
                    self._fs.touch(self.path(label))


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode('utf-8', 'backslashreplace')):08x}"


def _beat(reference: "weakref.ref[Presence]", until_closed: threading.Lock) -> None:
    for count in itertools.count(1):
        if until_closed.acquire(timeout=BEAT_SECONDS) or not (presence := reference()):
            return
        presence._touch(only_turns=count % _BEATS_PER_TOUCH > 0)
        del presence
