"""Keeps fsspec's event loop working after the main thread has returned.

Python then shuts all thread pools, before it waits for the threads that are left, such as a
background save's. But the loop needs a pool to look up a host's name. Pools cannot even be imported
by then, so this module is imported with tsckpt.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class _LastingPool(ThreadPoolExecutor):
    """Once it can have no threads, it does the work in the caller's."""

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
    loop.set_default_executor(_LastingPool(thread_name_prefix="fsspec"))
