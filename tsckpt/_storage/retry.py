"""Tries again after a fault that may pass, for about six seconds in all."""

import errno
import os
import time
from collections.abc import Callable, Container
from typing import TypeVar

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # in seconds

# A network share says these while its server is away or busy, and a store's faults are given them.
TRANSIENT = frozenset(
    {
        *(errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ETIMEDOUT),
        *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.ENOTCONN),
        *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH),
    }
)
# A soft NFS mount reports a time-out as EIO. After a write or a sync, that means lost data.
TRANSIENT_IN_READS = TRANSIENT | {errno.EIO}

_T = TypeVar("_T")


def retried(call: Callable[[], _T], transient: Container[int | None] = TRANSIENT) -> _T:
    """The call must be safe to repeat, even if it took effect before it failed."""
    return _retried(call, lambda error: error.errno in transient)


def retry_save(save: Callable[[], _T], prefix: str) -> _T:
    """A write that failed may have lost earlier ones too, so only the whole save is repeated."""

    def is_transient(error: OSError) -> bool:
        return error.errno in TRANSIENT and str(error.filename).startswith(prefix)

    return _retried(save, is_transient)


def _retried(call: Callable[[], _T], is_transient: Callable[[OSError], bool]) -> _T:
    pauses = iter(PAUSES)
    while True:
        try:
            return call()
        except OSError as error:
            if not is_transient(error) or hasattr(error, "_has_lasted"):
                raise
            if (pause := next(pauses, None)) is None:
                vars(error)["_has_lasted"] = True  # so that callers do not multiply the wait
                raise
        sleep_about(pause)


def sleep_about(seconds: float) -> None:
    """Keeps processes from acting in step, without drawing on the user's `random`."""
    time.sleep(seconds * (0.75 + os.urandom(1)[0] / 512))
