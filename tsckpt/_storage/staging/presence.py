"""One writer's signs, which a thread keeps touching so that other hosts can see that it lives."""

import _thread
import contextlib
import itertools
import threading
import time
import weakref

from tsckpt._storage.base import FileSystem, LockFile
from tsckpt._storage.staging.signs import LOCK, TURN, Owner

BEAT_SECONDS = 3  # between the touches of a turn's sign
_BEATS_PER_TOUCH = 10  # of the other signs

open_presences: "weakref.WeakValueDictionary[Owner, Presence]" = weakref.WeakValueDictionary()


class Presence:
    """The signs that one writer shows in one folder."""

    def __init__(self, fs: FileSystem, folder: str, device: int) -> None:
        self.fs, self.folder, self.owner = fs, folder, Owner.new(device)
        self.threads: dict[str, int] = {}  # by label, the one that showed it
        self.files: list[str] = []  # the labels that have one, with the newest last
        self.lock_file: LockFile | None = None
        self._touching = threading.RLock()  # or a late touch could bring a withdrawn sign back
        self._until_closed: threading.Lock | None = None
        self._turn_touched_at = self._longest_silence = 0.0
        open_presences[self.owner] = self

    def path(self, label: str) -> str:
        return self.owner.path(self.folder, label)

    def show(self, label: str, as_file: bool = True) -> None:
        """Without a file, only this process's writers see it."""
        self.threads[label] = threading.get_ident()
        if as_file:
            if label not in self.files:
                self.files.append(label)
            began = time.monotonic()
            self.fs.touch(self.path(label))
            if label.startswith(TURN):
                self._turn_touched_at, self._longest_silence = began, 0
            self._start_beating()

    def show_lock(self) -> None:
        self.show(LOCK)
        with contextlib.suppress(OSError):
            if (file := self.fs.open_lock(self.path(LOCK))).try_lock():
                self.lock_file = file

    def longest_silence(self) -> float:
        """Of the turn's sign since it was last shown, in seconds."""
        return max(time.monotonic() - self._turn_touched_at, self._longest_silence)

    def withdraw(self, label: str) -> None:
        """A file that cannot be removed is left to a later sweep."""
        with self._touching:
            try:
                if label in self.files:
                    with contextlib.suppress(OSError):
                        self.fs.remove(self.path(label))
                    self.files.remove(label)
            finally:
                self.threads.pop(label, None)

    def close(self) -> None:
        self.lock_file = None  # which closes it; NFS would keep an open file under another name
        for label in reversed([*self.files, *self.threads]):
            self.withdraw(label)
        if until_closed := self._until_closed:
            self._until_closed = None
            until_closed.release()
        open_presences.pop(self.owner, None)

    def _start_beating(self) -> None:
        if self._until_closed is None:
            (until_closed := threading.Lock()).acquire()
            self._until_closed = until_closed
            with contextlib.suppress(RuntimeError):  # no threads are left, or Python is exiting
                _thread.start_new_thread(_beat, (weakref.ref(self), until_closed))

    def _touch(self, only_the_turn: bool) -> None:
        with self._touching, contextlib.suppress(OSError):
            for label in list(self.files):
                if label.startswith(TURN):
                    began = time.monotonic()
                    self.fs.touch(self.path(label))
                    self._longest_silence, self._turn_touched_at = self.longest_silence(), began
                elif not only_the_turn:
                    self.fs.touch(self.path(label))


def _beat(reference: "weakref.ref[Presence]", until_closed: threading.Lock) -> None:
    for count in itertools.count(1):
        if until_closed.acquire(timeout=BEAT_SECONDS) or not (presence := reference()):
            return
        presence._touch(only_the_turn=count % _BEATS_PER_TOUCH > 0)
        del presence
