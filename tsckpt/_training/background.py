"""Runs saves while training goes on."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tsckpt._core.errand import Errand


@dataclass(eq=False)
class _InFlight:
    errand: Errand
    process: int
    has_thread: bool = False


class Background:
    """A save's failure is raised, once, by whoever waits for it.

    A signal can come between any two lines here, and its handler may raise, wait or save. So a save
    is noted before it starts and stays noted until it is done, and no lock is held.
    """

    def __init__(self) -> None:
        self._saves: list[_InFlight] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()  # the saves in flight stay with the original

    def start(self, work: Callable[[], None]) -> None:
        """If it can have no thread, or Python would not wait for one, it is done at once."""
        self._saves.append(save := _InFlight(Errand(work), os.getpid()))
        atexit.register(self.wait)  # to report a failure
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=save.errand.run, name="tsckpt save", daemon=False).start()
                save.has_thread = True
        if not save.has_thread:
            self.wait()

    def finish(self) -> None:
        """Waits, but leaves any failure to `wait`."""
        for save in list(self._saves):
            if save.process == os.getpid() and save.has_thread:
                save.errand.wait()

    def wait(self) -> None:
        for save in list(self._saves):
            if save.process == os.getpid():  # a forked child has none of its parent's threads
                if not save.has_thread:
                    save.errand.run()
                save.errand.wait()
                if not save.errand.is_done:
                    continue
                save.errand.raise_failure()
            with contextlib.suppress(ValueError):
                self._saves.remove(save)
        if not self._saves:
            atexit.unregister(self.wait)
