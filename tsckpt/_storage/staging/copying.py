"""Staging where there is no rename, as on an object store.

A small file waits in memory, and is uploaded to its real name by the commit. A large one goes to
its `Place` at once. If it has none, it goes to a hidden name, and the commit copies it.
"""

import contextlib
import errno

from tsckpt._storage.base import FileSystem, Stamp, WritableFile
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import folder_of
from tsckpt._storage.staging.base import FindPlace, FindReplaced, Place, Staging, Transaction
from tsckpt._storage.staging.file import StagedFile
from tsckpt._storage.staging.presence import Presence
from tsckpt._storage.staging.renaming import temporary_staging

MAX_HELD_FILE_BYTES = 8 << 20
_MAX_HELD_BYTES = 32 << 20  # of all shards together


class CopyingStaging(Staging):
    """Its steps cannot be undone, which would mean copying the old data. Each leaves it whole."""

    def __init__(self, fs: FileSystem, prefix: str, durable: bool) -> None:
        super().__init__(fs, prefix, durable)
        self._spools = temporary_staging()
        self.waiting: dict[str, _Waiting] = {}  # by the hidden path that stands for each
        self.held_bytes = 0
        self._hidden: list[str] = []  # that have been written to
        self.placed: dict[str, Place] = {}  # by path, until the commit takes them over
        self._witnesses: dict[str, Stamp | None] = {}

    def create(self, find_place: FindPlace | None = None) -> StagedFile:
        path = self.new_path()
        self.waiting[path] = waiting = _Waiting(self, path, find_place)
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

    def destination(self, hidden: str, find_place: FindPlace | None) -> str:
        """Where a file that cannot wait is to be uploaded."""
        may_be_placed = self.may_write_in_place and not self.listing.refusal
        if not (may_be_placed and find_place and (place := find_place())):
            self._hidden.append(hidden)
            return hidden
        if place.witness and place.witness not in self._witnesses:
            self._witnesses[place.witness] = self.listing.stamp(place.witness)
        self.placed[place.path] = place
        return place.path

    def is_overtaken(self, path: str) -> bool:
        """Whether another writer's checkpoint may now have a file of that name."""
        witness = self.placed[path].witness if path in self.placed else None
        return witness is not None and self.fs.stamp(witness) != self._witnesses[witness]

    def close(self) -> None:
        self._spools.close()
        super().close()

    def _begin(self, presence: Presence) -> None:
        """A sign would need the right to delete, which a first save does not."""

    def _shows_its_turn(self) -> bool:
        return not self._name

    def _new_transaction(self, listing: Listing) -> Transaction:
        if self.placed and self.is_overtaken(path := next(iter(self.placed))):
            raise _overtaken(path)
        for path in self.placed:
            listing.discard(path)  # to the steps, they are still staged
        return _FinalTransaction(self, listing)

    def _clear_up(self, presence: Presence) -> None:
        self._abandon_files()
        with contextlib.suppress(OSError):  # if the store is away, it is waited for only once
            unfinished = [path for path, place in self.placed.items() if place.witness]
            if unfinished and self.is_overtaken(unfinished[0]):
                unfinished = []
            for path in [*self._hidden, *unfinished]:
                self.fs.remove(path)
        self._paths, self._hidden, self.placed, self.waiting = [], [], {}, {}
        presence.close()


class _Waiting(WritableFile):
    """A file that is kept in memory until it proves too large for that."""

    def __init__(self, staging: CopyingStaging, hidden: str, find_place: FindPlace | None) -> None:
        self._staging, self._find_place = staging, find_place
        self.path = hidden  # of the upload, if there is one
        self.content: bytearray | None = bytearray()
        self._upload: WritableFile | None = None

    def write_some(self, offset: int, data: memoryview) -> int:
        if self.content is not None and offset + len(data) <= MAX_HELD_FILE_BYTES:
            self.content += data
            return len(data)
        return self._uploading().write_some(offset, data)

    def close(self) -> None:
        staging = self._staging
        if self.content is not None:
            has_room = staging.held_bytes + len(self.content) <= _MAX_HELD_BYTES
            # Without a listing, only a copy shows that we could have seen an old checkpoint.
            if self._find_place is None or (has_room and not staging.listing.refusal):
                staging.held_bytes += len(self.content)
                return
        upload = self._uploading()
        if staging.is_overtaken(self.path):
            raise _overtaken(self.path)
        upload.close()

    def abandon(self) -> None:
        if self._upload:
            self._upload.abandon()

    def _uploading(self) -> WritableFile:
        if self._upload is None:
            self.path = self._staging.destination(self.path, self._find_place)
            self._upload = self._staging.fs.create(self.path)
            self._upload.write_some(0, memoryview(self.content or b""))
            self.content = None
        return self._upload


class _FinalTransaction(Transaction):
    def __init__(self, staging: CopyingStaging, listing: Listing) -> None:
        super().__init__(listing)
        self._staging = staging

    def put(self, staged: str, path: str) -> None:
        waiting = self._staging.waiting.get(staged)
        if waiting and waiting.content is not None:
            self.fs.put(path, waiting.content)
        elif (source := waiting.path if waiting else staged) != path:
            self.fs.copy(source, path)
        self._staging.placed.pop(path, None)
        self.listing.add(path)

    def remove(self, path: str) -> None:
        if not self.listing.rules_out(path):
            self.fs.remove(path)
            self.listing.discard(path)

    def sync(self) -> None:
        """Each step was durable by the time that it ended."""

    def settle(self) -> None:
        """So were they all."""

    def undo(self) -> None:
        """The folder stays as the last step left it."""


def _overtaken(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "Another writer saved this checkpoint meanwhile", path)
