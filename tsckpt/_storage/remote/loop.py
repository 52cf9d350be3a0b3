"""Keeps fsspec's event loop working after the main thread has returned.

At that point Python shuts down all thread pools, and only then waits for the remaining threads,
such as a background save's. But the loop needs a pool to resolve host names. Thread pools cannot
even be imported by then, so this module must be imported earlier.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class _ShutdownProofPool(ThreadPoolExecutor):
    """A thread pool that runs work on the caller's thread once it has been shut down."""

    def submit(self, work: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        try:
            return super().submit(work, *arguments, **options)
        except RuntimeError:
            future: Future[_T] = Future()
        try:
            future.set_result(work(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def keep_working_at_exit(loop: Any) -> None:
    """Give an asyncio loop a default executor that still works during interpreter shutdown."""
    loop.set_default_executor(_ShutdownProofPool(thread_name_prefix="fsspec"))
