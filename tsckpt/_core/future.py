"""Runs work on other threads, and waits for it in a way that survives signals."""

import _thread
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

_SIGNAL_SECONDS = 0.05  # a signal that another thread received does not end a wait by itself

_T = TypeVar("_T")
_R = TypeVar("_R")


class Future:
    """Work that is done once, by the first thread that calls `run`.

    Unlike `concurrent.futures.Future`, it holds no lock that a signal handler could deadlock on.
    So `wait` can be interrupted and called again, even from the handler.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._runner: dict[str, list[int]] = {}  # `setdefault` claims it in one step
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self.is_done = False
        self._failures: list[BaseException] = []

    def run(self) -> None:
        this_call = [threading.get_ident()]
        try:
            if self._runner.setdefault("thread", this_call) is this_call:
                self._work()
        except BaseException as error:
            self._failures.append(error)
        finally:
            if self._runner.get("thread") is this_call:
                self._work, self.is_done = _nothing, True
                self._unfinished.release()

    def cancel(self) -> None:
        """Complete it without doing the work, unless that has begun."""
        self._work = _nothing
        self.run()

    def wait(self, deadline: float | None = None) -> None:
        """Wait for the work, at most until `deadline` by the monotonic clock.

        A signal handler that has interrupted the work returns at once.
        """
        while not self.is_done and self._runner.get("thread") != [threading.get_ident()]:
            if deadline is not None and time.monotonic() > deadline:
                return
            self._unfinished.acquire(timeout=_SIGNAL_SECONDS)

    def raise_failure(self) -> None:
        """Raise the work's exception, if it had one that has not been raised yet."""
        if self._failures:
            raise self._failures.pop()


def start_thread(future: Future) -> None:
    """Run a future in a new thread, or at once if there can be none."""
    try:
        _thread.start_new_thread(future.run, ())  # `Thread.start` takes locks of its own
    except RuntimeError:  # no threads are left, or Python is exiting
        future.run()


def start_off_main_thread(future: Future) -> None:
    """Run a future in a new thread if this is the main one, and otherwise at once."""
    if threading.get_ident() == threading.main_thread().ident:
        start_thread(future)
    else:
        future.run()


def map_on_threads(work: Callable[[_T], _R], items: Sequence[_T], threads: int) -> list[_R]:
    """Return `work(item)` for each item, computed on that many threads at most.

    After an error no more items are begun. None is still running when this returns or raises.
    """
    if threads == 1 or len(items) < 2:
        return list(map(work, items))
    results: dict[int, _R] = {}
    remaining, stopped = enumerate(items), False

    def work_off() -> None:
        nonlocal stopped
        try:
            for position, item in remaining:
                if stopped:
                    break
                results[position] = work(item)
        except BaseException:
            stopped = True
            raise

    futures = [Future(work_off) for _ in range(min(threads, len(items)))]
    try:
        for future in futures:
            start_thread(future)
        for future in futures:
            future.wait()
    finally:
        stopped = True
        for future in futures:
            future.cancel()
            future.wait()
    for future in futures:
        future.raise_failure()
    return [results[position] for position in range(len(items))]


def run_uninterrupted(work: Callable[[], object], on_interrupt: Callable[[], object]) -> None:
    """Do the work where no signal handler can interrupt it, and wait for it.

    Python runs handlers in the main thread, so the work is moved off that. A handler may then wait
    for whatever the work holds. If a handler raises, `on_interrupt` is called, and the exception is
    passed on once the work has ended. A second Ctrl-C ends that wait too, and the work goes on.
    """
    future = Future(work)
    try:
        start_off_main_thread(future)
        future.wait()
    except BaseException:
        on_interrupt()
        future.cancel()
        future.wait()
        raise
    future.raise_failure()


def _nothing() -> None:
    pass
