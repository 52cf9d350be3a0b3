"""What the two kinds of staging share."""

import abc
import contextlib
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from tsckpt._core.future import run_uninterrupted
from tsckpt._storage.base import FileSystem
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import split
from tsckpt._storage.staging.file import StagedFile
from tsckpt._storage.staging.others import Others
from tsckpt._storage.staging.presence import Presence
from tsckpt._storage.staging.signs import Sign
from tsckpt._storage.staging.turn import Turn, TurnLostError


class Place(NamedTuple):
    """A real name that a file can be written to at once, as no live checkpoint would suffer."""

    path: str
    # The file whose change shows that another writer has committed there meanwhile. It is None if
    # the new file is a whole checkpoint by itself.
    witness: str | None


class Transaction(abc.ABC):
    """Changes to a folder's real names, each of which is one atomic step."""

    def __init__(self, listing: Listing, turn: Turn) -> None:
        self.listing, self.fs, self.turn = listing, listing.fs, turn

    def put(self, staged: str, path: str) -> None:
        """Gives a staged file its real name, replacing any file of that name."""
        self.turn.confirm()
        self._put(staged, path)
        self.listing.add(path)
        self.turn.confirm()  # it may have stalled in the very call

    def remove(self, path: str) -> None:
        """Removes a file, if it is there."""
        self.turn.confirm()
        self._remove(path)
        self.listing.discard(path)

    @abc.abstractmethod
    def _put(self, staged: str, path: str) -> None: ...

    @abc.abstractmethod
    def _remove(self, path: str) -> None: ...

    @abc.abstractmethod
    def sync(self) -> None:
        """No later step can reach the disk before an earlier one."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Neither the steps so far nor any later one will be undone."""

    @abc.abstractmethod
    def undo(self) -> None:
        """Goes back through the states that the steps led through, as far as it can."""


Changes: TypeAlias = Callable[[Transaction], object]
FindReplaced: TypeAlias = Callable[[FileSystem], Iterable[str]]
FindPlace: TypeAlias = Callable[[], Place | None]


class Staging(abc.ABC):
    """One writer's new files for a prefix. Nothing is touched until the first is needed.

    A prefix that ends with its folder stands for all that is in that folder.
    """

    def __init__(self, fs: FileSystem, prefix: str, durable: bool) -> None:
        self.fs, self._prefix, self.is_durable = fs, prefix, durable
        self.folder, self._name = split(prefix)
        self.may_write_in_place = not fs.abilities.rename
        self._presence: Presence | None = None
        self._listing: Listing | None = None
        self._is_committing = self._closes_after_commit = False
        self._paths: list[str] = []
        self._files: list[StagedFile] = []

    @property
    def presence(self) -> Presence:
        if self._presence is None:
            self._begin()
        assert self._presence is not None
        return self._presence

    def others_showing(self, start: str) -> list[Sign]:
        """The live signs, in the last listing, whose labels have that start."""
        others = Others(self.presence)
        signs = others.showing(self.listing, lambda label: label.startswith(start))
        return list(filter(others.is_alive, signs))

    def write_in_place_unless_shared(self, label: str, is_new: bool) -> bool:
        """For files that other writers with that sign may be writing too, which it tells to stop.

        Gives whether its own may go straight to their places.
        """
        if self.may_write_in_place:
            rivals = [sign for sign in self.others_showing(label) if sign.label == label]
            for rival in rivals:
                Others(self.presence).stop(rival.owner)
            self.may_write_in_place = is_new and not rivals
        return self.may_write_in_place

    @property
    def listing(self) -> Listing:
        """As of the first use or the last commit. Dead writers' files have been swept from it."""
        return self._listing or self.sweep()

    def sweep(self, start: str | None = None) -> Listing:
        """Removes the hidden files of writers that have died, and gives a listing of what is left.

        That has the names with the `start`, by default the prefix's, and the hidden ones.
        """
        presence, self._listing = self.presence, self._list_folder(start)
        Others(presence).sweep(self._listing)
        return self._listing

    @abc.abstractmethod
    def create(self, find_place: FindPlace | None = None) -> StagedFile:
        """Where renaming is not free, it may be written to the place that the function gives."""

    @abc.abstractmethod
    def create_spool(self) -> StagedFile:
        """A file to be read back and thrown away."""

    @abc.abstractmethod
    def duplicate(self, original: str) -> str:
        """A path that `put` can take, and that leaves the original where it is."""

    @abc.abstractmethod
    def adopt(self, original: str) -> str:
        """As `duplicate`, for another writer's file, which the commit might also overwrite."""

    @abc.abstractmethod
    def inherit_access(self, find_replaced: FindReplaced) -> None:
        """New files will be open to no one who is shut out of the files that they replace."""

    def create_with(self, content: bytes) -> str:
        """Gives the path of a finished file."""
        file = self.create()
        file.is_durable &= bool(content)  # an empty one has no data to sync
        file.write_at(0, memoryview(content))
        file.finish()
        return file.path

    def new_path(self) -> str:
        if self._listing is None:
            self.sweep()
        self._paths.append(self.presence.path(str(len(self._paths))))
        return self._paths[-1]

    def commit(self, changes: Changes) -> None:
        """Makes the changes while no other writer makes any for this prefix. A failure undoes them.

        A signal's handler cannot come between them, and so can make a save of its own.
        """
        presence = self.presence
        turn = Turn(presence, self._prefix, self._name, self._shows_its_turn(), self._list_folder)

        def in_turn() -> None:
            self._is_committing = True
            try:
                self._listing = listing = turn.take()
                Others(presence).sweep(listing)
                self._transact(changes, self._new_transaction(listing, turn))
            finally:
                self._is_committing = False
                turn.end()
                if self._closes_after_commit:
                    self._closes_after_commit = False
                    self.close()

        run_uninterrupted(in_turn, turn.stop_waiting)

    def close(self) -> None:
        """Removes whatever did not take a real name. A later writer sweeps what this cannot."""
        presence = self._presence
        if presence is None or presence.owner.process != os.getpid():  # a child leaves it alone
            return
        if self._is_committing:  # the caller has stopped waiting for that
            self._closes_after_commit = True
            return
        try:
            self._clear_up(presence)
            self._presence = self._listing = None
        except KeyboardInterrupt:
            self.close()
            raise

    @abc.abstractmethod
    def _begin(self) -> None:
        """Sets the presence."""

    @abc.abstractmethod
    def _shows_its_turn(self) -> bool:
        """To other processes."""

    @abc.abstractmethod
    def _new_transaction(self, listing: Listing, turn: Turn) -> Transaction: ...

    def _list_folder(self, start: str | None = None) -> Listing:
        start = self._name if start is None else start
        return Listing(self.fs, self.folder, (start, ".") if start else ("",))

    def _transact(self, changes: Changes, transaction: Transaction) -> None:
        try:
            changes(transaction)
        except TurnLostError:
            raise  # the names are no longer ours to put back
        except BaseException:
            with contextlib.suppress(OSError):  # every state on the way back is a whole checkpoint
                transaction.turn.confirm()
                transaction.undo()
            raise

    def _abandon_files(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                file.abandon()
        self._files = []

    @abc.abstractmethod
    def _clear_up(self, presence: Presence) -> None:
        """Ends by closing the presence."""
