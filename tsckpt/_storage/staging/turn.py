"""Lets one writer at a time change the real names of a checkpoint, or of a whole folder.

A writer shows a sign, and then lists the folder. Of two that do so at once, at least one sees the
other, and steps back. That needs no lock, so it holds across hosts and on object stores.
"""

import errno
import time
from collections.abc import Callable

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.listing import Listing
from tsckpt._storage.retry import sleep_about
from tsckpt._storage.staging.presence import TURN, Presence, digest

MAX_WAIT_SECONDS = 10 * 60
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25


class Turn:
    """For the checkpoint of that name, or with an empty name, for all in the folder."""

    def __init__(self, presence: Presence, prefix: str, name: str, as_file: bool) -> None:
        self._presence, self._prefix, self._as_file = presence, prefix, as_file
        self._label = f"{TURN}-{digest(name.casefold())}" if name else TURN
        self._is_wanted = True

    def take(self, list_folder: Callable[[], Listing]) -> Listing:
        """Gives the listing that showed no other writer at work."""
        deadline, pause = time.monotonic() + MAX_WAIT_SECONDS, _FIRST_PAUSE_SECONDS
        while self._is_wanted:
            self._presence.show(self._label, self._as_file)
            listing = list_folder()
            if not (rivals := self._presence.others(listing, self._conflicts_with)):
                return listing
            self.end()
            if any(map(self._presence.is_from_this_thread, rivals)):
                raise InvalidArgumentError(
                    "this save came in the middle of another one's commit, in the same thread",
                    path=self._prefix,
                )
            if time.monotonic() > deadline:
                reason = f"Process {rivals[0].process} has not finished its commit here"
                raise OSError(errno.EDEADLK, reason, self._prefix)
            sleep_about(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise InterruptedError

    def stop_waiting(self) -> None:
        """From another thread."""
        self._is_wanted = False

    def end(self) -> None:
        self._presence.withdraw(self._label)

    def _conflicts_with(self, label: str) -> bool:
        return label.startswith(TURN) and (label == self._label or TURN in (label, self._label))
