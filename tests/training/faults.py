"""Makes the calls on a run's storage go wrong, from a chosen one on."""

import errno
import os
import signal

from tests.support import through_python
from tsckpt._storage.local.filesystem import calls
from tsckpt._storage.staging import locks

_CALLS_ON_PATHS = ["open", "stat", "listdir", "replace", "unlink", "link", "mkdir", "rmdir"]
_NEED_ROOM = {"write_at", "PUT", "COPY"}


class Killed(BaseException):
    """Stands for SIGKILL: once it has been raised, no call reaches the storage any more."""


class Faults:
    """`kind` is "kill", "full", "blip", "outage" or "signal"."""

    def __init__(self):
        self.disarm()
        self.has_room = lambda: True  # asked before each write

    def arm(self, kind, countdown, after_effect=False):
        """With `after_effect`, the first call that it strikes is done, but not answered."""
        self._kind, self._countdown, self._after_effect = kind, countdown, after_effect
        self.has_struck = False

    def disarm(self):
        self.arm(None, 0)

    def watch_local(self, monkeypatch, folder):
        def watched(verb, real, is_ours):
            def call(first, *rest, **options):
                if not is_ours(first):
                    return real(first, *rest, **options)
                return self._around(verb, str(folder), lambda: real(first, *rest, **options))

            return call

        for verb in _CALLS_ON_PATHS:
            call = watched(verb, getattr(os, verb), lambda path: str(folder) in str(path))
            monkeypatch.setattr(os, verb, call)
        for verb in "read_at", "write_at":
            monkeypatch.setattr(calls, verb, watched(verb, getattr(calls, verb), lambda _: True))
        through_python(monkeypatch)

    def watch_store(self, monkeypatch, store):
        monkeypatch.setattr(store, "around", staticmethod(self._around))

    def _around(self, verb, path, call):
        is_lease = ".step-" in path or path.endswith(".turn")  # on a disk, those are empty
        if verb in _NEED_ROOM and not is_lease and not self.has_room():
            raise OSError(errno.ENOSPC, "No space left on device", path)
        self._countdown -= 1
        since, kind = -self._countdown, self._kind
        if kind is None or since <= 0:
            return call()
        self.has_struck = True
        if kind == "signal" and since == 1:
            signal.raise_signal(signal.SIGUSR1)
        if kind == "full" and verb in _NEED_ROOM:
            raise OSError(errno.ENOSPC, "No space left on device", path)
        if kind in ("signal", "full") or (kind == "blip" and since > 3):
            return call()
        if since == 1 and self._after_effect and verb != "open":
            call()
        raise Killed if kind == "kill" else OSError(errno.ETIMEDOUT, "The server is away", path)


def forget_the_killed():
    """Their threads and their locks would have ended with the process."""
    for writer in list(locks.open_leases.values()):
        writer.files.clear()
        writer.close()
