"""Staging in files that another writer has reserved, as rank 0 does for the ranks of a group.

The files belong to that writer. It commits or removes them, and if it dies, they are swept with its
own. So a rank that fails, or gives up waiting, can never take a file away from a commit.
"""

import errno
from collections.abc import Callable
from typing import NoReturn

from tsckpt._core.errors import CheckpointNotFoundError
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import FindReplaced, FindTarget, Reservation, StagedFile, Staging
from tsckpt._storage.staging.locks import WriteConflictError


class ReservedStaging(Staging):
    """Creates the files of a reservation, in order. It has no lease, and cannot commit."""

    def __init__(
        self, fs: FileSystem, prefix: str, durable: bool, reservation: Reservation
    ) -> None:
        super().__init__(fs, prefix, durable)
        self._reservation, self.may_upload_early = reservation, False
        self._used = 0  # of the reserved names

    def create(self, find_target: FindTarget | None = None) -> StagedFile:
        (path,), reservation = self._next_paths(1), self._reservation
        writable, self._used = self.fs.create(path), self._used + 1
        file = _ReservedFile(
            self.fs, path, writable, self.is_durable, lambda: reservation.takes_any_order
        )
        self._files.append(file)
        file.check = self._require_no_rival
        file.restrict_to(reservation.permissions)
        return file

    def reuse(self, originals: list[SourceFile], find_targets: list[FindTarget]) -> list[str]:
        self._require_no_rival()
        staged = self._reuse_at(originals, self._next_paths(len(originals)))
        self._used += len(staged)
        return staged

    def create_rest(self) -> None:
        """Create the files that were not needed after all, since their number is in every name."""
        for _ in self._reservation.names[self._used :]:
            self.create_with(b"")

    def inherit_permissions(self, find_replaced: FindReplaced) -> None:
        """Do nothing, since the reservation has the permissions."""

    def close(self) -> None:
        self._abandon_files()
        self.fs.invalidate_listings(self.folder)

    def _next_paths(self, count: int) -> list[str]:
        names, lease = self._reservation.names, self._reservation.lease
        if lease and not self.fs.is_file(join(self.folder, lease)):
            raise CheckpointNotFoundError(
                "rank 0 has given up this save, or this rank does not share its folder",
                path=self._prefix,
            )
        if self._used + count > len(names):
            raise RuntimeError("a value has grown while it was being saved")
        paths = [join(self.folder, name) for name in names[self._used : self._used + count]]
        for path in paths if self.fs.abilities.rename else ():
            self.fs.remove(path)  # of an attempt that a transient error ended
        return paths

    def _require_no_rival(self) -> None:
        """Raise if an upload to a final name could replace a file of another writer's commit."""
        if any(self.fs.is_file(join(self.folder, name)) for name in self._reservation.rivals):
            raise WriteConflictError(
                errno.EEXIST, "Another writer is saving this too", self._prefix
            )

    def _cannot_commit(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("only the writer that reserved the files can do that")

    reserve = create_spool = duplicate = adopt = _cannot_commit
    _take_lease = _has_lock_file = _new_transaction = _clean_up = _cannot_commit


class _ReservedFile(StagedFile):
    """A staged file that calls `check` just before it is completed, and so appears on a store."""

    check: Callable[[], None]

    def finish(self) -> None:
        if not self.fs.abilities.rename:
            self.writable.sync()  # so that the check comes after the parts, and not long before
        self.check()
        super().finish()
