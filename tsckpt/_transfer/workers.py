"""Runs an engine job, or an iterator of Python tasks, on a few threads.

Threads live only for the duration of one call, so a later `fork` finds none. The calling thread
does its share of the work, and it alone reports progress, so the user's callback need not be
thread-safe.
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
from tsckpt._kernels.engine._engine import Job

SEGMENT_BYTES = 512 << 10  # stays in a core's cache between the checksum and the system call
SMALL_BYTES = 128 << 10  # less than this is not worth handing to another thread
_MAX_DEFAULT_THREADS = 8  # beyond this, memory or the disk is the bottleneck
_REQUESTS_IN_FLIGHT = 8  # enough to keep a disk busy, however few CPUs there are
_SIGNAL_SECONDS = 0.05  # how often the calling thread returns to Python, to notice Ctrl-C

Task: TypeAlias = Callable[["Scratch"], int]  # returns its progress, in bytes
Progress: TypeAlias = Callable[[int, int | None], object]


class Threads(NamedTuple):
    """How many threads a transfer may use."""

    for_cpu: int = 1
    for_io: int = 1  # for work that mostly waits for a disk or a network

    @classmethod
    def chosen(cls, threads: int | None, reads_at_once: int | None = None) -> "Threads":
        """Return the thread counts for a user's `threads` argument, or the defaults for None.

        For a remote store, give its `reads_at_once`.
        """
        if threads is None and reads_at_once:  # decoding there waits for the network too
            return cls(min(reads_at_once, _MAX_DEFAULT_THREADS), reads_at_once)
        if threads is None:
            return cls(min(usable_cpus(), _MAX_DEFAULT_THREADS), _REQUESTS_IN_FLIGHT)
        if not hasattr(threads, "__index__") or threads < 1:
            raise InvalidArgumentError(f"threads must be a whole number from 1 up, not {threads!r}")
        return cls(operator.index(threads), operator.index(threads))


ONE_THREAD = Threads()


def usable_cpus() -> int:
    """Return how many CPUs this process can keep busy, given its affinity and cgroup quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, cgroup_cpu_quota(Path("/")) or 2**31)


@functools.cache
def cgroup_cpu_quota(root: Path) -> int | None:
    """Return this process's cgroup CPU quota, rounded up to whole CPUs, or None if unlimited.

    More threads than that would only get it throttled. `root` is where /proc and /sys are found.
    """
    with contextlib.suppress(OSError, ValueError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
        quotas = [quota for line in memberships for quota in _quotas(root / "sys/fs/cgroup", line)]
        return max(math.ceil(min(quotas)), 1)
    return None


def _quotas(mount: Path, membership: str) -> Iterator[float]:
    """Yield the CPU quotas of the cgroup in a line of /proc/self/cgroup, and of its ancestors.

    The ancestors include the root, which is where a container may see its own cgroup.
    """
    _, controllers, group = membership.split(":", 2)
    if controllers and "cpu" not in controllers.split(","):
        return
    own = PurePosixPath(group.lstrip("/"))
    for folder in own, *own.parents:
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit
            texts = ((mount / controllers / folder / name).read_text() for name in names)
            quota, period = map(int, " ".join(texts).split())
            if quota > 0:
                yield quota / period


class Scratch:
    """One thread's reusable buffer. It is page-aligned, which makes copies fastest."""

    _alignment = 4096

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())
        self._second: Scratch | None = None

    def take(self, size: int) -> memoryview:
        """Return a buffer of `size` bytes. The next call reuses its memory."""
        if len(self._memory) < size:
            array = self._allocate(size + -size % self._alignment + self._alignment)
            self._memory = array[-_copy.bounds(array)[0] % self._alignment :].data
        return self._memory[:size]

    def array(self, count: int, dtype: NumpyDType) -> Array:
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    @property
    def second(self) -> "Scratch":
        """Another scratch buffer, for a task that needs both an input and an output."""
        self._second = self._second or Scratch()
        return self._second

    def _allocate(self, size: int) -> Array:
        return np.empty(size, np.uint8)


class DirectScratch(Scratch):
    """A scratch buffer of huge pages, with which direct I/O is much faster."""

    _alignment = 2 << 20

    def _allocate(self, size: int) -> Array:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # the heap may lack huge pages
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)


class ProgressTracker:
    """Accumulates progress, and reports it to the user's callback."""

    def __init__(self, callback: Progress | None = None, total: int | None = None) -> None:
        if callback is not None and not callable(callback):
            raise InvalidArgumentError("progress must be a function of (done_bytes, total_bytes)")
        self._callback, self._total, self._done = callback, total, 0
        self.has_callback = callback is not None

    def advance(self, size: int) -> None:
        if size and self._callback is not None:
            self._done += size
            self._callback(self._done, self._total)

    def as_part(self) -> Progress | None:
        """Return a callback for a part of the work that counts from 0, if this has one."""
        reported = 0

        def advance(done: int, _total: int | None) -> None:
            nonlocal reported
            self.advance(done - reported)
            reported = done

        return advance if self.has_callback else None

    def restart(self) -> None:
        self._done = 0

    def finish(self) -> None:
        """Report completion, unless the last report already did."""
        if self._callback is not None and (not self._done or self._total != self._done):
            self._callback(self._done, self._done)


def run_job(job: Job, scratches: list[Scratch], tracker: ProgressTracker | None = None) -> None:
    """Run an engine job with one thread per scratch buffer, or raise its first error.

    The worker threads take the GIL only to start and to end. None is still running the job when
    this returns or raises.
    """
    tracker = tracker or ProgressTracker()
    if tracker.has_callback:  # start alone, or fast workers could leave only the end to report
        job.work(scratches[0], 0)
    first_progress = job.take_progress()
    with _WorkerThreads(job.stop) as workers:
        for scratch in scratches[1 : job.segment_count]:
            workers.start(functools.partial(job.work, scratch, math.inf))
        tracker.advance(first_progress)
        while job.work(scratches[0], 0 if tracker.has_callback else _SIGNAL_SECONDS):
            tracker.advance(job.take_progress())
    tracker.advance(job.take_progress())


def run(
    work: Iterable[Task | int], threads: int = 1, tracker: ProgressTracker | None = None
) -> None:
    """Run Python tasks on up to `threads` threads, or raise the first error.

    The iterator may also do small work itself, and yield the progress as an int. Threads pay off
    because tasks spend their time in system calls and kernels. No task is still running when this
    returns or raises.
    """
    _TaskRunner(iter(work), tracker or ProgressTracker(), threads - 1).run()


class _TaskRunner:
    """Shares one iterator of tasks between the calling thread and worker threads."""

    def __init__(
        self, work: Iterator[Task | int], tracker: ProgressTracker, worker_count: int
    ) -> None:
        self._work, self._tracker, self._unstarted = work, tracker, worker_count
        self._lock = threading.Lock()  # guards the iterator
        self._peeked: list[Task] = []
        self._unreported: list[int] = []
        self._stopped = False

    def run(self) -> None:
        scratch = Scratch()
        with _WorkerThreads(self._stop) as workers:
            while task := self._next_task(self._report):
                self._start_workers(workers)
                self._report(task(scratch))
        self._report(0)

    def _stop(self) -> None:
        self._stopped = True

    def _report(self, size: int) -> None:
        """Report `size` bytes and the workers' progress. Only the calling thread may call this."""
        self._tracker.advance(size)
        while self._unreported:
            self._tracker.advance(self._unreported.pop())

    def _next_task(self, report: Callable[[int], None]) -> Task | None:
        """Return the next task, or None. Pass any progress that comes first to `report`."""
        with self._lock:
            if self._peeked and not self._stopped:
                return self._peeked.pop()
            while not self._stopped and (work := next(self._work, None)) is not None:
                if callable(work):
                    return work
                report(work)
        return None

    def _start_workers(self, workers: "_WorkerThreads") -> None:
        """Start the workers once a second task is waiting, so that one task costs no thread."""
        if self._unstarted and (spare := self._next_task(self._report)):
            self._peeked.append(spare)
            for _ in range(self._unstarted):
                workers.start(self._run_worker)
            self._unstarted = 0

    def _run_worker(self) -> None:
        scratch = Scratch()
        while task := self._next_task(self._unreported.append):
            self._unreported.append(task(scratch))


class _WorkerThreads:
    """A context manager for worker threads. On exit it stops them, waits, and raises any error.

    After `stop` is called, a worker must take no more work. So there is no need to wait for a
    thread that has not started yet.
    """

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop: Callable[[], object] = stop
        self._pending: list[Callable[[], object]] = []
        self._busy: list[threading.Lock] = []
        self._failures: list[BaseException] = []

    def start(self, work: Callable[[], object]) -> None:
        self._pending.append(work)
        self._busy.append(busy := threading.Lock())
        with contextlib.suppress(RuntimeError):  # the thread limit is reached, or Python is exiting
            _thread.start_new_thread(self._run_worker, (busy,))  # Thread.start would block

    def __enter__(self) -> "_WorkerThreads":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._stop_and_wait()
            if self._failures and error_type is None:
                raise self._failures[0]
        finally:
            # Otherwise a slow-exiting worker, or a cycle, would keep the caller's arrays alive.
            self._stop, self._pending, self._failures = lambda: None, [], []

    def _run_worker(self, busy: threading.Lock) -> None:
        with busy:
            try:
                if self._pending:
                    self._pending.pop()()
            except BaseException as error:
                self._failures.append(error)
                self._stop()

    def _stop_and_wait(self) -> None:
        """Stop the workers and wait for them, even if a signal handler raises meanwhile.

        The caller is about to close the files that they use.
        """
        try:
            self._stop()
            for busy in self._busy:
                with busy:
                    pass
        except BaseException:
            self._stop_and_wait()
            raise
