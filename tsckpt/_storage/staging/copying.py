"""Staging where there is no rename, as on an object store.

A small file waits in memory, and is uploaded to its real name by the commit. A large one goes to
its `Place` at once. If it has none, it goes to a hidden name, and the commit copies it.

A real name changes only in the writer's turn, so that is when an upload to a place is completed.
"""

import contextlib
import errno
import functools
from collections.abc import Callable

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.base import FileStat, FileSystem, WritableFile
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import folder_of
from tsckpt._storage.staging.base import (
    FindPlace,
    FindReplaced,
    Staging,
    Transaction,
)
from tsckpt._storage.staging.file import StagedFile
from tsckpt._storage.staging.presence import Presence
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._storage.staging.signs import STOP
from tsckpt._storage.staging.turn import OvertakenError, Turn

MAX_HELD_FILE_BYTES = 8 << 20
_MAX_HELD_BYTES = 32 << 20  # of all files of tensors together


class CopyingStaging(Staging):
    """Its steps cannot be undone, which would mean copying the old data. Each leaves it whole."""

    def __init__(self, fs: FileSystem, prefix: str, durable: bool) -> None:
        super().__init__(fs, prefix, durable)
        self._spools = temporary_staging()
        self._waiting: dict[str, _Waiting] = {}  # by the hidden path that stands for each
        self._held_bytes = 0
        self._hidden: list[str] = []  # that have been written to
        self._placed: set[str] = set()  # until the commit takes them over
        self._witnesses: dict[str, FileStat | None] = {}
        self._incomplete: _Waiting | None = None  # the last to be written to a place

    def create(self, find_place: FindPlace | None = None) -> StagedFile:
        path = self.new_path()
        self._waiting[path] = waiting = _Waiting(self, path, find_place)
        self._files.append(StagedFile(self.fs, path, waiting, self.is_durable, lambda: False))
        return self._files[-1]

    def create_spool(self) -> StagedFile:
        return self._spools.create_spool()

    def duplicate(self, original: str) -> str:
        return original  # putting it will not use it up

    def adopt(self, original: str) -> str:
        if folder_of(original) != self.folder:
            return original
        self._hidden.append(path := self.new_path())
        self.fs.copy(original, path)  # the commit may overwrite the original
        return path

    def inherit_access(self, find_replaced: FindReplaced) -> None:
        """A bucket's policy goes by names."""

    def close(self) -> None:
        self._spools.close()
        super().close()

    def begin_upload(self, file: "_Waiting") -> WritableFile:
        may_be_placed = self.may_write_in_place and not self.listing.refusal
        if may_be_placed and file.find_place and (place := file.find_place()):
            if place.witness and place.witness not in self._witnesses:
                self._witnesses[place.witness] = self.listing.stat(place.witness)
            file.path = place.path
            self._placed.add(place.path)
        else:
            self._hidden.append(file.path)
        return self.fs.create(file.path)

    def end_file(self, file: "_Waiting") -> None:
        """The last upload to a place is left for the commit, so that one shard costs no turn."""
        if file.content is not None:
            has_room = self._held_bytes + len(file.content) <= _MAX_HELD_BYTES
            # Without a listing, only a copy shows that we could have seen an old checkpoint.
            if file.find_place is None or (has_room and not self.listing.refusal):
                self._held_bytes += len(file.content)
                return
        upload = file.upload()
        if file.path not in self._placed:
            return upload.close()
        if self._incomplete:
            self.commit(lambda _: self._complete_upload())
        self._incomplete = file

    def put(self, staged: str, path: str) -> None:
        file = self._waiting.get(staged)
        if file and file is self._incomplete:
            self._complete_upload()
        if file and file.content is not None:
            self._publish(path, functools.partial(self.fs.put, content=file.content))
        elif (source := file.path if file else staged) != path:
            self._publish(path, functools.partial(self.fs.copy, source))
        self._placed.discard(path)

    def _publish(self, path: str, write: Callable[[str], None]) -> None:
        """Writes a file under its real name, in one step wherever the storage has a way to."""
        if self.fs.abilities.publish_by_rename:
            self._hidden.append(hidden := self.new_path())
            write(hidden)
            if self.fs.try_rename(hidden, path):
                self._hidden.remove(hidden)
                return
        write(path)

    def _complete_upload(self) -> None:
        if self._incomplete:
            self._incomplete.upload().close()
        self._incomplete = None

    def _begin(self) -> None:
        """It shows no sign, which would need the right to delete, as a first save does not."""
        self._presence = Presence(self.fs, self.folder, device=0)

    def _shows_its_turn(self) -> bool:
        return not self._name

    def _new_transaction(self, listing: Listing, turn: Turn) -> Transaction:
        if listing.is_file(stop := self.presence.path(STOP)):
            self._hidden.append(stop)
        witnesses = self._witnesses.items() if self._placed else ()
        if any(listing.stat(path) != stat for path, stat in witnesses) or (
            self._placed and stop in self._hidden
        ):
            path, self._placed = min(self._placed), set()  # those names are the other's now
            raise OvertakenError(errno.EEXIST, "Another writer is saving this too", path)
        for path in self._placed:
            listing.discard(path)  # to the steps, they are still staged
        return _FinalTransaction(self, listing, turn)

    def _clear_up(self, presence: Presence) -> None:
        self._abandon_files()
        try:
            # One without a witness is a whole checkpoint, and may have replaced the old one.
            if self._placed and self._witnesses:
                with contextlib.suppress(OvertakenError, InvalidArgumentError):
                    self.commit(lambda _: list(map(self.fs.remove, self._placed)))
            for path in self._hidden:
                self.fs.remove(path)
        except OSError:
            pass  # if the store is away, it is waited for only once
        self._paths, self._hidden, self._placed, self._waiting = [], [], set(), {}
        presence.close()


class _Waiting(WritableFile):
    """A file that is kept in memory until it proves too large for that."""

    def __init__(self, staging: CopyingStaging, hidden: str, find_place: FindPlace | None) -> None:
        self._staging, self.find_place = staging, find_place
        self.path = hidden  # of the upload, if there is one
        self.content: bytearray | None = bytearray()
        self._upload: WritableFile | None = None

    def write_some(self, offset: int, data: memoryview) -> int:
        if self.content is not None and offset + len(data) <= MAX_HELD_FILE_BYTES:
            self.content += data
            return len(data)
        return self.upload().write_some(offset, data)

    def close(self) -> None:
        self._staging.end_file(self)

    def abandon(self) -> None:
        if self._upload:
            self._upload.abandon()

    def upload(self) -> WritableFile:
        if self._upload is None:
            self._upload = self._staging.begin_upload(self)
            self._upload.write_some(0, memoryview(self.content or b""))
            self.content = None
        return self._upload


class _FinalTransaction(Transaction):
    def __init__(self, staging: CopyingStaging, listing: Listing, turn: Turn) -> None:
        super().__init__(listing, turn)
        self._staging = staging

    def _put(self, staged: str, path: str) -> None:
        self._staging.put(staged, path)

    def _remove(self, path: str) -> None:
        if not self.listing.rules_out(path):
            self.fs.remove(path)

    def sync(self) -> None:
        """Each step was durable by the time that it ended."""

    def settle(self) -> None:
        """So were they all."""

    def undo(self) -> None:
        """The folder stays as the last step left it."""
