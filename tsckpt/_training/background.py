"""Runs saves while training goes on, and makes sure that no failure goes unnoticed.

If the program never catches a save's error, the process exits with a failure. Python ignores what
an `atexit` handler raises, and `os._exit` would skip the other handlers and lose buffered output.
But `sys.exit` documents one way to change the status of an orderly exit: it becomes 120 if a
standard stream cannot be flushed at the end. This module uses that.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tsckpt._core.future import Future

_FAILURE_STATUS = 120
_REPORT = "_tsckpt_exit_report"  # the attribute by which a save's error points at its report

_pending: set["_ExitReport"] = set()
_hooked_processes: set[int] = set()


@dataclass(eq=False)
class _InFlight:
    future: Future
    report: "_ExitReport"
    process: int
    has_thread: bool = False


class BackgroundSaves:
    """The saves in flight. Whoever waits for one gets its error, once.

    A signal can come between any two lines here, and its handler may raise, wait or save. So a save
    is recorded before it starts, stays recorded until it is done, and no lock is held.
    """

    def __init__(self) -> None:
        self._saves: list[_InFlight] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return BackgroundSaves, ()  # the saves in flight stay with the original

    def start(self, work: Callable[[], None], path: str) -> Future:
        """Run the save of `path` in a thread, or at once if Python cannot start or join one."""
        report = _ExitReport(f"the background save of {path}")
        self._saves.append(save := _InFlight(Future(lambda: report.run(work)), report, os.getpid()))
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=save.future.run, name="tsckpt save", daemon=False).start()
                save.has_thread = True
        if not save.has_thread:
            self.wait()
        return save.future

    def finish(self) -> None:
        """Wait for the saves, but leave their errors for `wait` to raise."""
        for save in list(self._saves):
            if save.process == os.getpid() and save.has_thread:
                save.future.wait()

    def wait(self) -> None:
        """Wait for the saves, and raise the error of the first that failed."""
        for save in list(self._saves):
            if save.process == os.getpid():  # a forked child has none of its parent's threads
                if not save.has_thread:
                    save.future.run()
                save.future.wait()
                if not save.future.is_done:
                    continue
                try:
                    save.future.raise_failure()
                except BaseException:
                    save.report.withdraw()
                    raise
            with contextlib.suppress(ValueError):
                self._saves.remove(save)


class _ExitReport:
    """A message about some work that is printed at exit, and fails the process, unless withdrawn.

    It holds only text, as an error's traceback would keep a save's snapshot in memory.
    """

    def __init__(self, subject: str) -> None:
        self._subject, self.process = subject, os.getpid()
        self.text = f"tsckpt: {subject} did not finish\n"

    def run(self, work: Callable[[], None]) -> None:
        """Do the work, and withdraw the report if that succeeds."""
        _pending.add(self)
        try:
            work()
        except BaseException as error:
            lines = traceback.format_exception(error)
            self.text = "".join([f"tsckpt: {self._subject} failed\n", *lines])
            vars(error)[_REPORT] = self
            _install_hooks()
            raise
        self.withdraw()

    def withdraw(self) -> None:
        _pending.discard(self)


def _print_reports() -> bool:
    """Print this process's pending reports once, and return whether there are any.

    On Python 3.13, a child of `multiprocessing` gets here both from `atexit` and from `os._exit`.
    """
    reports = [report for report in list(_pending) if report.process == os.getpid()]
    for report in reports:
        text, report.text = report.text, ""
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None or closed
            sys.stderr.write(text)
            sys.stderr.flush()
    return bool(reports)


def _install_hooks() -> None:
    """Hook the other ways by which a failed save could end in the exit status 0."""
    if os.getpid() in _hooked_processes:
        return
    _hooked_processes.add(os.getpid())
    # Python only prints what ends a thread, a finalizer, or a handler such as `manager.close`.
    sys.unraisablehook = functools.partial(_reinstate_report, sys.unraisablehook)
    threading.excepthook = functools.partial(_reinstate_report, threading.excepthook)
    # A child that `multiprocessing` has forked has no orderly exit, and ends by this call.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        os._exit = functools.partial(_exit_after_reports, os._exit)


def _reinstate_report(next_hook: Callable[[Any], object], uncaught: Any) -> None:
    """Report a save's error after all, if it was raised only to be printed and dropped."""
    if report := getattr(uncaught.exc_value, _REPORT, None):
        _pending.add(report)
    next_hook(uncaught)


def _exit_after_reports(exit_now: Callable[[int], NoReturn], status: int) -> NoReturn:
    exit_now((status or _FAILURE_STATUS) if _print_reports() else status)


class _FailingStream:
    """Stands in for `sys.stderr`, and fails the interpreter's own last flush."""

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if sys.is_finalizing():
            sys.stderr = self._stream
            raise OSError("a background save failed")
        self._stream.flush()


class _LastExitHandler:
    """Prints the reports when `atexit` drops it, which is after all other handlers have run.

    Any of them may yet wait for a save, start one, or replace `sys.stderr`.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if _print_reports():
            sys.stderr = _FailingStream(sys.stderr)


atexit.register(_LastExitHandler())
