"""Makes the process exit with a failure if a background save failed and the program never learnt.

Python ignores what an `atexit` handler raises, and `os._exit` would skip the other handlers and
lose buffered output. But `sys.exit` documents one way to change the status of an orderly exit: it
becomes 120 if a standard stream cannot be flushed at the end. This module uses that.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

_FAILURE_STATUS = 120
_REPORT = "_tsckpt_exit_report"  # an attribute of the errors of background saves

_pending: set["ExitReport"] = set()
_hooked_processes: set[int] = set()


class ExitReport:
    """A message about some work that is printed at exit, and fails the process, unless withdrawn.

    It holds only text, as an error's traceback would keep a save's snapshot in memory.
    """

    def __init__(self, subject: str) -> None:
        self._subject, self.process = subject, os.getpid()
        self.text = f"tsckpt: {subject} did not finish\n"

    def run(self, work: Callable[[], None]) -> None:
        """Does the work, and withdraws the report if that succeeds."""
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
    """Prints this process's pending reports, and returns whether there were any."""
    texts = [report.text for report in list(_pending) if report.process == os.getpid()]
    if texts:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None or closed
            sys.stderr.writelines(texts)
            sys.stderr.flush()
    return bool(texts)


def _install_hooks() -> None:
    """Closes the other ways by which a failure could end in the status 0."""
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
    """Acts when `atexit` releases it, which is after all handlers, whenever they were registered.

    Any of them may yet wait for a save, start one, or replace `sys.stderr`.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if _print_reports():
            sys.stderr = _FailingStream(sys.stderr)


atexit.register(_LastExitHandler())
