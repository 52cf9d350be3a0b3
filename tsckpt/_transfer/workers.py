"""How many CPUs this process can keep busy.

The buffers that each thread keeps for itself.

Runs work on a few threads: a native job of the engine, or an iterator of Python tasks.

Threads live only as long as one run, so `fork` finds none. The calling thread takes part, and it
alone reports progress, so that the user's callback need not be thread-safe.
"""

import _thread
import contextlib
import functools
import math
import mmap
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

import numpy as np

from tsckpt import _copy
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array, NumpyDType
from tsckpt._kernels.engine._job import Job


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, quota_in(Path("/")) or 2**31)


@functools.cache
def quota_in(root: Path) -> int | None:
    """A container's share of time, in whole CPUs. More threads would only get it throttled."""
    with contextlib.suppress(OSError, ValueError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
        quotas = [quota for line in memberships for quota in _quotas(root / "sys/fs/cgroup", line)]
        return max(math.ceil(min(quotas)), 1)
    return None


def _quotas(mount: Path, membership: str) -> Iterator[float]:
    """Of a cgroup and those above it. A container may see its own as the top one."""
    _, controllers, group = membership.split(":", 2)
    if controllers and "cpu" not in controllers.split(","):
        return
    own = PurePosixPath(group.lstrip("/"))
    for folder in own, *own.parents:
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # as for "max", which is no limit
            texts = ((mount / controllers / folder / name).read_text() for name in names)
            quota, period = map(int, " ".join(texts).split())
            if quota > 0:
                yield quota / period


class Scratch:
    """One thread's reusable buffer. It starts at a page, which is quickest to copy to and from."""

    _alignment = 4096

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())
        self._second: Scratch | None = None

    def take(self, size: int) -> memoryview:
        if len(self._memory) < size:
            array = self._allocate(size + -size % self._alignment + self._alignment)
            self._memory = array[-_copy.bounds(array)[0] % self._alignment :].data
        return self._memory[:size]

    def array(self, count: int, dtype: NumpyDType) -> Array:
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    @property
    def second(self) -> "Scratch":
        """Another, for a task that needs both an input and an output."""
        self._second = self._second or Scratch()
        return self._second

    def _allocate(self, size: int) -> Array:
        return np.empty(size, np.uint8)


class DirectScratch(Scratch):
    """For direct I/O. A disk is much faster with huge pages than with scattered small ones."""

    _alignment = 2 << 20

    def _allocate(self, size: int) -> Array:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # the heap's pages may be small
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)


SEGMENT_BYTES = 512 << 10  # stays in a core's cache between the checksum and the system call
SMALL_BYTES = 128 << 10  # less than this is not worth handing to another thread
_MAX_DEFAULT_THREADS = 8  # by then, memory or the disk is the limit
_REQUESTS_IN_FLIGHT = 8  # that keep a disk busy, however few CPUs there are
_SIGNAL_SECONDS = 0.05  # between the calling thread's returns to Python, where Ctrl-C is noticed


Task: TypeAlias = Callable[[Scratch], int]  # gives the bytes of progress that it made
Progress: TypeAlias = Callable[[int, int | None], object]


class Threads(NamedTuple):
    """How many threads a transfer may use."""

    for_cpu: int = 1
    for_io: int = 1  # where they mostly wait for a disk or a network

    @classmethod
    def chosen(cls, threads: int | None) -> "Threads":
        """For a user's `threads` argument."""
        if threads is None:
            return cls(min(usable_cpus(), _MAX_DEFAULT_THREADS), _REQUESTS_IN_FLIGHT)
        if not hasattr(threads, "__index__") or threads < 1:
            raise InvalidArgumentError(f"threads must be a whole number from 1 up, not {threads!r}")
        return cls(operator.index(threads), operator.index(threads))


ONE_THREAD = Threads()


class ProgressTracker:
    """Adds up progress for the user's callback."""

    def __init__(self, callback: Progress | None = None, total: int | None = None) -> None:
        if callback is not None and not callable(callback):
            raise InvalidArgumentError("progress must be a function of (done_bytes, total_bytes)")
        self._callback, self._total, self._done = callback, total, 0

    @property
    def is_watched(self) -> bool:
        return self._callback is not None

    def advance(self, size: int) -> None:
        if size and self._callback is not None:
            self._done += size
            self._callback(self._done, self._total)

    def restart(self) -> None:
        self._done = 0

    def finish(self) -> None:
        if self._callback is not None and (not self._done or self._total != self._done):
            self._callback(self._done, self._done)


def run_job(job: Job, scratches: list[Scratch], tracker: ProgressTracker | None = None) -> None:
    """Does a native job on a thread for each scratch, or raises its first error.

    The helpers take the GIL only to start and to end. No thread is at it afterwards.
    """
    tracker = tracker or ProgressTracker()
    if tracker.is_watched:  # or quick helpers could leave nothing to report but the end
        job.work(scratches[0], 0)
    first_progress = job.take_progress()
    with _Helpers(job.stop) as helpers:
        for scratch in scratches[1 : job.segment_count]:
            helpers.start(functools.partial(job.work, scratch, math.inf))
        tracker.advance(first_progress)
        while job.work(scratches[0], 0 if tracker.is_watched else _SIGNAL_SECONDS):
            tracker.advance(job.take_progress())
    tracker.advance(job.take_progress())


def run(
    work: Iterable[Task | int], threads: int = 1, tracker: ProgressTracker | None = None
) -> None:
    """Does Python tasks, or raises the first error. Either way, no thread is at them afterwards.

    The iterator does small things itself and yields their progress. Its tasks run in parallel,
    which pays because they spend their time in system calls and kernels.
    """
    _Crew(iter(work), tracker or ProgressTracker(), threads - 1).lead()


class _Crew:
    """The calling thread, and the helpers that share one iterator of tasks with it."""

    def __init__(
        self, work: Iterator[Task | int], tracker: ProgressTracker, helper_count: int
    ) -> None:
        self._work, self._tracker, self._unstarted = work, tracker, helper_count
        self._turn = threading.Lock()  # to advance the iterator
        self._put_back: list[Task] = []
        self._unreported: list[int] = []
        self._stopped = False

    def lead(self) -> None:
        scratch = Scratch()
        with _Helpers(self._stop) as helpers:
            while task := self._next_task(self._report):
                self._recruit(helpers)
                self._report(task(scratch))
        self._report(0)

    def _stop(self) -> None:
        self._stopped = True

    def _report(self, size: int) -> None:
        while self._unreported:
            size += self._unreported.pop()
        self._tracker.advance(size)

    def _next_task(self, report: Callable[[int], None]) -> Task | None:
        with self._turn:
            if self._put_back and not self._stopped:
                return self._put_back.pop()
            while not self._stopped and (work := next(self._work, None)) is not None:
                if callable(work):
                    return work
                report(work)
        return None

    def _recruit(self, helpers: "_Helpers") -> None:
        """Starts helpers only if there is a task waiting, so that a single task costs no thread."""
        if self._unstarted and (spare := self._next_task(self._report)):
            self._put_back.append(spare)
            for _ in range(self._unstarted):
                helpers.start(self._help)
            self._unstarted = 0

    def _help(self) -> None:
        scratch = Scratch()
        while task := self._next_task(self._unreported.append):
            self._unreported.append(task(scratch))


class _Helpers:
    """Threads beside the calling one. On leaving, it stops them, waits, and raises their error.

    After `stop`, a helper must take no more work. So one that has yet to run is not waited for.
    """

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop: Callable[[], object] = stop
        self._untaken: list[Callable[[], object]] = []
        self._busy: list[threading.Lock] = []
        self._failures: list[BaseException] = []

    def start(self, work: Callable[[], object]) -> None:
        self._untaken.append(work)
        self._busy.append(busy := threading.Lock())
        with contextlib.suppress(RuntimeError):  # no threads are left, or Python is exiting
            _thread.start_new_thread(self._help, (busy,))  # Thread.start would wait for it

    def __enter__(self) -> "_Helpers":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._finish()
            if self._failures and error_type is None:
                raise self._failures[0]
        finally:
            # A helper that is slow to end, or a cycle, would keep the caller's arrays alive.
            self._stop, self._untaken, self._failures = lambda: None, [], []

    def _help(self, busy: threading.Lock) -> None:
        with busy:
            try:
                if self._untaken:
                    self._untaken.pop()()
            except BaseException as error:
                self._failures.append(error)
                self._stop()

    def _finish(self) -> None:
        """Outlasts a signal's exception, as the caller is about to close the helpers' files."""
        try:
            self._stop()
            for busy in self._busy:
                with busy:
                    pass
        except BaseException:
            self._finish()
            raise
