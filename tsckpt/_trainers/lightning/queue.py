"""Runs the saves and removals that Lightning asks for in the background, in their order."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any

from tsckpt._core.future import Future
from tsckpt._trainers.files import PendingFile
from tsckpt._training.background import BackgroundSaves
from tsckpt._training.snapshot import Snapshots

_MAX_SNAPSHOTS = 2  # `ModelCheckpoint` saves its best checkpoint and `last.ckpt` back to back


class SaveQueue:
    """A queue of jobs, each of which runs in a thread of its own once the one before it is done."""

    _last: Future | None

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return SaveQueue, (self._threads,)  # the jobs stay with the original

    def save(self, file: PendingFile, write: Callable[[PendingFile], None]) -> None:
        """Take a snapshot, and queue `write` for it. Raise the error of an earlier job, if any."""
        self._forget_parents_jobs()
        while self._saves and (self._saves[0].is_done or len(self._saves) == _MAX_SNAPSHOTS):
            self._saves[0].wait()
            self._saves.popleft()
        if self._has_failed or not self._saves:
            self.wait()
        snapshots = self._idle.pop() if self._idle else Snapshots(self._threads)
        file = file.detached(snapshots)

        def write_and_release() -> None:
            write(file)
            self._idle.append(snapshots)

        self._saves.append(self._start(write_and_release, file.path))

    def after_saves(self, work: Callable[[], None], path: str) -> None:
        """Do the work once the queued jobs have succeeded, or now if there are none."""
        self._forget_parents_jobs()
        if self._last is None or self._last.is_done:
            self.wait()
            work()
        else:
            self._start(lambda: None if self._has_failed else work(), path)

    def finish(self) -> None:
        """Wait for all jobs, but leave their errors for `wait` to raise."""
        self._jobs.finish()

    def wait(self) -> None:
        """Wait for all jobs, and raise the error of the first that failed."""
        self._jobs.finish()
        self._has_failed = False
        self._jobs.wait()

    def free(self) -> None:
        """Free the memory of earlier snapshots."""
        self._idle.clear()

    def _start(self, work: Callable[[], None], path: str) -> Future:
        earlier = self._last

        def in_turn() -> None:
            if earlier:
                earlier.wait()
            try:
                work()
            except BaseException:
                self._has_failed = True
                raise

        self._last = self._jobs.start(in_turn, path)
        return self._last

    def _forget_parents_jobs(self) -> None:
        """Start afresh in a forked child, which has none of its parent's threads."""
        if self._process != os.getpid():
            self._reset()

    def _reset(self) -> None:
        self._process, self._jobs, self._has_failed = os.getpid(), BackgroundSaves(), False
        self._last = None
        self._saves: deque[Future] = deque()  # the jobs that may still hold a snapshot
        self._idle: list[Snapshots] = []
