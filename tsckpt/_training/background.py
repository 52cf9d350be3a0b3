"""Runs saves while training goes on."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tsckpt._core.future import Future
from tsckpt._training.exit_status import ExitReport


@dataclass(eq=False)
class _InFlight:
    future: Future
    report: ExitReport
    process: int
    has_thread: bool = False


class Background:
    """A save's failure is raised, once, by whoever waits for it, or else fails the process at exit.

    A signal can come between any two lines here, and its handler may raise, wait or save. So a save
    is noted before it starts and stays noted until it is done, and no lock is held.
    """

    def __init__(self) -> None:
        self._saves: list[_InFlight] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()  # the saves in flight stay with the original

    def start(self, work: Callable[[], None], path: str) -> None:
        """Runs the save of `path` in a thread, or at once if Python cannot run or await one."""
        report = ExitReport(f"the background save of {path}")
        self._saves.append(save := _InFlight(Future(lambda: report.run(work)), report, os.getpid()))
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=save.future.run, name="tsckpt save", daemon=False).start()
                save.has_thread = True
        if not save.has_thread:
            self.wait()

    def finish(self) -> None:
        """Waits, but leaves any failure to `wait`."""
        for save in list(self._saves):
            if save.process == os.getpid() and save.has_thread:
                save.future.wait()

    def wait(self) -> None:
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
