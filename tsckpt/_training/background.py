"""Runs one save at a time while training goes on."""

import atexit
import functools
import threading
from collections.abc import Callable
from typing import Any

_THREAD_NAME = "tsckpt save"


@functools.cache
def _join_saves_at_exit() -> None:
    """Python would wait for them too, but only after stopping the thread pools that s3fs needs."""
    import concurrent.futures.thread  # noqa: F401 (the hook registered last runs first)

    def join_saves() -> None:
        for thread in threading.enumerate():
            if thread.name == _THREAD_NAME:
                thread.join()

    threading._register_atexit(join_saves)  # type: ignore[attr-defined]


class Background:
    """One thread at a time, whose failure is raised by whoever waits for it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()  # the save in flight stays with the original

    def start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._failure = error

        _join_saves_at_exit()
        self._thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=False)
        atexit.register(self.wait)  # to report a failure
        self._thread.start()

    def wait(self) -> None:
        """Raises the job's failure, once."""
        if thread := self._thread:
            thread.join()
            atexit.unregister(self.wait)
            self._thread, failure, self._failure = None, self._failure, None
            if failure:
                try:
                    raise failure
                finally:
                    del failure  # or a cycle through this frame would keep the job's tensors
