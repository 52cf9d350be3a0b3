"""Lets one writer at a time change the real names of a checkpoint, or of a whole folder.

A writer shows a sign, and then lists the folder. Of two that do so at once, at least one sees the
other, and steps back. That needs no lock, so it holds across hosts and on object stores.

A writer that takes the turn from a silent one tells it to stop, in case that has only stalled.
"""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.listing import Listing
from tsckpt._storage.retry import sleep_about
from tsckpt._storage.staging import others
from tsckpt._storage.staging.presence import Presence
from tsckpt._storage.staging.signs import STOP, TURN, digest

MAX_WAIT_SECONDS = 10 * 60
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25


class OvertakenError(FileExistsError):
    """Another writer has come to the names that this one was changing."""


class TurnLostError(OvertakenError):
    """The last change before this may have come after the other writer's, and undone some."""


class Turn:
    """For the checkpoint of that name, or with an empty name, for all in the folder."""

    def __init__(
        self,
        presence: Presence,
        prefix: str,
        name: str,
        as_file: bool,
        list_folder: Callable[[], Listing],
    ) -> None:
        self._presence, self._others = presence, others.Others(presence)
        self._prefix, self._as_file, self._list_folder = prefix, as_file, list_folder
        self._label = f"{TURN}-{digest(name.casefold())}" if name else TURN
        self._is_wanted, self._is_in_doubt = True, False

    def take(self) -> Listing:
        """Gives the listing that showed no other writer at work."""
        for _ in self._tries():
            self._presence.show(self._label, self._as_file)
            if self._is_alone(listing := self._list_folder()):
                return listing
            self.end()
        raise InterruptedError

    def confirm(self) -> None:
        """Raises if the turn has been lost. That costs nothing, unless this writer has stalled."""
        presence = self._presence
        self._is_in_doubt |= presence.longest_silence() > others.SILENT_TURN_SECONDS / 2
        if not (self._as_file and self._is_in_doubt):
            return
        for _ in self._tries():
            presence.show(self._label)
            listing = self._list_folder()
            if listing.is_file(presence.path(STOP)):
                presence.files.append(STOP)  # so that it is removed with the others
                reason = "This save stalled, and another writer went ahead"
                raise TurnLostError(errno.EEXIST, reason, self._prefix)
            if self._is_alone(listing):
                self._is_in_doubt = False
                return
        raise TurnLostError(errno.EEXIST, "This save stalled, and was interrupted", self._prefix)

    def stop_waiting(self) -> None:
        """From another thread."""
        self._is_wanted = False

    def end(self) -> None:
        self._presence.withdraw(self._label)

    def _tries(self) -> Iterator[None]:
        deadline, pause = time.monotonic() + MAX_WAIT_SECONDS, _FIRST_PAUSE_SECONDS
        while self._is_wanted:
            yield
            if time.monotonic() > deadline:
                reason = "Another writer has not finished its commit here"
                raise OSError(errno.EDEADLK, reason, self._prefix)
            sleep_about(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _is_alone(self, listing: Listing) -> bool:
        rivals = self._others.showing(listing, self._conflicts_with)
        if any(map(self._others.is_from_this_thread, rivals)):
            raise InvalidArgumentError(
                "this save came in the middle of another one's commit, in the same thread",
                path=self._prefix,
            )
        if any(map(self._others.is_alive, rivals)):
            return False
        for owner, label in filter(self._others.may_have_stalled, rivals):
            self._others.stop(owner)
            with contextlib.suppress(OSError):
                self._presence.fs.remove(path := owner.path(listing.folder, label))
                listing.discard(path)
        return True

    def _conflicts_with(self, label: str) -> bool:
        return label.startswith(TURN) and (label == self._label or TURN in (label, self._label))
