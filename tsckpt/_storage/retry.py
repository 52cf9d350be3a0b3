"""Retries calls after transient errors, with exponential backoff."""

import errno
import math
import os
import time
from collections.abc import Callable, Container
from typing import TypeVar

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # in seconds
SILENCE_SECONDS = 60  # after which a connection is given up
_MAX_RETRYING_SECONDS = 90  # no try begins later than this after the first has failed

# A network share returns these while its server is down or busy. Remote stores' transient errors
# are translated to them too.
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
    """Return `call()`, retrying if it raises an `OSError` whose errno is in `transient`.

    The call must be safe to repeat, even if it took effect before it failed.
    """
    return _retried(call, lambda error: error.errno in transient, _MAX_RETRYING_SECONDS)


def retry_save(save: Callable[[], _T], prefix: str) -> _T:
    """Return `save()`, retrying it after a transient error on a path that begins with `prefix`.

    A failed write may have lost earlier writes too, so the whole save must be repeated.
    """

    def is_transient(error: OSError) -> bool:
        return error.errno in TRANSIENT and str(error.filename).startswith(prefix)

    return _retried(save, is_transient, math.inf)


def mark_as_final(error: OSError) -> None:
    """Keep an error from being retried again, since nested retries would multiply the wait."""
    vars(error)["_is_final"] = True


def _retried(call: Callable[[], _T], is_transient: Callable[[OSError], bool], seconds: float) -> _T:
    pauses, deadline = iter(PAUSES), math.inf
    while True:
        try:
            return call()
        except OSError as error:
            if not is_transient(error) or hasattr(error, "_is_final"):
                raise
            deadline = min(deadline, time.monotonic() + seconds)
            if (pause := next(pauses, None)) is None or time.monotonic() > deadline:
                mark_as_final(error)
                raise
        sleep_with_jitter(pause)


def sleep_with_jitter(seconds: float) -> None:
    """Sleep for `seconds`, with 25% jitter so that processes do not act in lockstep.

    The jitter does not come from `random`, whose state belongs to the user.
    """
    time.sleep(seconds * (0.75 + os.urandom(1)[0] / 512))
