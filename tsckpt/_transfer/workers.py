"""Runs the work of a transfer on a few threads.

A transfer is an iterator of `Work`. It does small things itself and yields how many bytes they
were; for large things it yields tasks, which run in parallel because they spend their time in
system calls and kernels. Threads live only as long as one transfer, so `fork` finds none.
"""

import _thread
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from tsckpt._core.errors import InvalidArgumentError

SEGMENT_BYTES = 512 << 10  # stays in a core's cache between the checksum and the system call
SMALL_BYTES = 128 << 10  # less than this is not worth handing to another thread
_MAX_DEFAULT_THREADS = 8  # by then, memory or the disk is the limit


class Scratch:
    """One thread's reusable buffer."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._second: Scratch | None = None

    def take(self, size: int) -> memoryview:
        if len(self._memory) < size or self._memory.readonly:
            self._memory = np.empty(size, np.uint8).data
        return self._memory[:size]

    @property
    def second(self) -> "Scratch":
        """Another, for a task that needs both an input and an output."""
        self._second = self._second or Scratch()
        return self._second


Task: TypeAlias = Callable[[Scratch], int]  # gives the bytes of progress that it made
Work: TypeAlias = Iterator[Task | int]
Progress: TypeAlias = Callable[[int, int | None], object]


def thread_count(threads: int | None) -> int:
    if threads is None:
        usable = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        return min(usable or 1, _MAX_DEFAULT_THREADS)
    if not hasattr(threads, "__index__") or threads < 1:
        raise InvalidArgumentError(f"threads must be a whole number from 1 up, not {threads!r}")
    return operator.index(threads)


class Meter:
    """Adds up progress for the user's callback."""

    def __init__(self, callback: Progress | None = None, total: int | None = None) -> None:
        if callback is not None and not callable(callback):
            raise InvalidArgumentError("progress must be a function of (done_bytes, total_bytes)")
        self._callback, self._total, self._done = callback, total, 0

    def advance(self, size: int) -> None:
        if size and self._callback is not None:
            self._done += size
            self._callback(self._done, self._total)

    def finish(self) -> None:
        if self._callback is not None and (not self._done or self._total != self._done):
            self._callback(self._done, self._done)


def in_this_thread(work: Iterable[Task | int]) -> Iterator[int]:
    """Does work whose result the rest of a transfer depends on, counting none of it as progress."""
    scratch = Scratch()
    for task in work:
        if callable(task):
            task(scratch)
        yield 0


def run(work: Iterable[Task | int], threads: int = 1, meter: Meter | None = None) -> None:
    """Does all the work, or raises its first error. Either way, no thread is at it afterwards."""
    _Crew(iter(work), meter or Meter(), threads - 1).lead()


class _Crew:
    """The calling thread, and the helpers that share one transfer with it."""

    def __init__(self, work: Work, meter: Meter, max_helpers: int) -> None:
        self._work, self._meter, self._max_helpers = work, meter, max_helpers
        self._turn = threading.Lock()  # to advance the iterator
        self._put_back: list[Task] = []
        self._unreported: list[int] = []
        self._failures: list[BaseException] = []
        self._stopped = False
        self._helpers_busy: list[threading.Lock] = []

    def lead(self) -> None:
        scratch = Scratch()
        try:
            while task := self._next_task(self._report):
                self._recruit()
                self._report(task(scratch))
        finally:
            self._stopped = True
            self._wait_for_helpers()
        if self._failures:
            try:
                raise self._failures[0]
            finally:
                self._failures.clear()  # or a cycle would keep the caller's arrays alive
        self._report(0)

    def _report(self, size: int) -> None:
        """Only the calling thread reports, so the user's callback need not be thread-safe."""
        while self._unreported:
            size += self._unreported.pop()
        self._meter.advance(size)

    def _next_task(self, report: Callable[[int], None]) -> Task | None:
        with self._turn:
            if self._put_back and not self._stopped:
                return self._put_back.pop()
            while not self._stopped and (work := next(self._work, None)) is not None:
                if callable(work):
                    return work
                report(work)
        return None

    def _recruit(self) -> None:
        """Starts helpers only if there is a task waiting, so that a single task costs no thread."""
        if len(self._helpers_busy) < self._max_helpers and (spare := self._next_task(self._report)):
            self._put_back.append(spare)
            while len(self._helpers_busy) < self._max_helpers:
                self._start_helper()

    def _start_helper(self) -> None:
        busy = threading.Lock()
        self._helpers_busy.append(busy)
        try:
            _thread.start_new_thread(self._help, (busy,))  # Thread.start would wait for it to run
        except RuntimeError:  # no threads are left, or the interpreter is exiting
            self._max_helpers = 0

    def _help(self, busy: threading.Lock) -> None:
        scratch = Scratch()
        with busy:
            try:
                while task := self._next_task(self._unreported.append):
                    self._unreported.append(task(scratch))
            except BaseException as error:
                self._failures.append(error)
                self._stopped = True

    def _wait_for_helpers(self) -> None:
        """Outlasts Ctrl-C, because the caller is about to close files that helpers are using."""
        try:
            for busy in self._helpers_busy:
                with busy:
                    pass
        except KeyboardInterrupt:
            self._wait_for_helpers()
            raise
