"""Parses the two layouts in which `torch.save` stores a pickle and its storages.

zip       <folder>/data.pkl, <folder>/data/<key> for each storage, and <folder>/byteorder
legacy    five pickles: a magic number, a version, the system, the state and the storages' keys;
          then each storage, preceded by its number of elements
"""

import io
import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    NotACheckpointError,
    Subject,
    without_traceback,
)
from tsckpt._core.limits import (
    MAX_DEFLATE_EXPANSION,
    MAX_PICKLE_BYTES,
    MAX_PICKLE_EXPANSION,
    MIN_PICKLE_ALLOWANCE,
)
from tsckpt._core.sniff import (
    SNIFF_BYTES,
    describe_file,
    is_legacy_pytorch,
    is_zip,
    may_be_damaged_table,
)
from tsckpt._formats.archive import (
    Member,
    MemberCache,
    SeekableSource,
    member_names,
    open_archive,
    wrap_parse_errors,
)
from tsckpt._formats.pytorch.storages import COUNT_BYTES, LegacyStorage, Storage, ZipStorage
from tsckpt._formats.pytorch.tensors import StorageId, storage_id
from tsckpt._formats.pytorch.unpickling import unpickle
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.workers import Scratch

FILE = Subject("this file")
_LEGACY_VERSION = 1001
# The last two mean torch.export and torch.package, which are refused with a clear error.
_TELLTALE_MEMBERS = ("data.pkl", "byteorder", "archive_format", "extern_modules")
_OTHER_ARCHIVES = {  # by a member that only they have
    "constants.pkl": "a TorchScript program",
    "archive_format": "a program of torch.export",
    ".data/extern_modules": "an archive of torch.package",
}


class SavedFile(NamedTuple):
    """What one call of `torch.save` wrote."""

    root: Any  # the pickled state, as inert records
    pickle_bytes: int
    storages: dict[str, Storage]
    path: str
    needed_bytes: dict[str, int]  # the size that the pickle declares for each storage
    other_members: dict[str, Storage]  # zip members that are not storages, and not yet read
    is_big_endian: bool = False  # a legacy file never is, whatever wrote it
    crc: int | None = None  # over all members' CRCs, if the file has CRCs

    def forget_checks(self) -> None:
        """Discard the results of earlier checks, so that the next ones read the file again."""
        for storage in self.storages.values():
            storage.forget()


def is_pytorch_zip(source: SourceFile, head: bytes) -> bool:
    """Return whether a zip archive is in PyTorch's own layout, and does not just hold its files."""
    if head[30:][: int.from_bytes(head[26:28], "little")].endswith(b"/data.pkl"):
        return True  # PyTorch puts that first
    names = [name.rpartition("/")[2] for name in member_names(source)]
    is_own = any(name in _TELLTALE_MEMBERS for name in names)
    return is_own and ("archive_format" in names or not any(map(is_checkpoint_member, names)))


def is_checkpoint_member(name: str) -> bool:
    """Return whether an archive's member is named as a file of `torch.save` is."""
    is_hidden = name.rpartition("/")[2].startswith(".")  # as macOS adds them
    return name.lower().endswith((".pt", ".pth", ".th", ".ckpt", "model.bin")) and not is_hidden


def read_saved(
    source: SourceFile, start: int, stop: int, subject: Subject, cache: MemberCache, scope: str = ""
) -> SavedFile:
    """Parse the `torch.save` output at `start:stop` of a file, without reading any storage.

    `scope` is put before the storages' keys, to keep them apart where a file has several outputs.
    """
    source.require(start, stop - start, subject)
    head = bytes(source.read(start, min(SNIFF_BYTES, stop - start), subject))
    with wrap_parse_errors(source.path, "is not sound as PyTorch saves it", subject):
        if is_zip(head):
            return _read_zip(source, start, stop, subject, cache, scope)
        if is_legacy_pytorch(head):
            return read_legacy(source, start, stop, subject, scope)
    if subject == FILE:
        kind = DataLossError if may_be_damaged_table(head) else NotACheckpointError
        raise kind(describe_file(head, source.path), path=source.path)
    raise source.damage(subject, "is not what PyTorch saves", start, stop - start)


def unlisted_problems(
    saved: SavedFile, listed: Collection[str], subject: Subject | None = None
) -> Iterator[CheckpointError]:
    """Verify the other members, and the storages whose keys are not `listed`. Yield errors."""
    for key, size in saved.needed_bytes.items():
        if key not in listed and (key not in saved.storages or saved.storages[key].size < size):
            own = subject or Subject(f"the storage {key!r:.100}")
            yield own.error(DataLossError, saved.path, "is missing, or lacks some of its bytes")
    rest = {f"the member {name!r:.100}": one for name, one in saved.other_members.items()}
    rest |= {f"the storage {k!r:.100}": one for k, one in saved.storages.items() if k not in listed}
    scratch = Scratch()
    for description, storage in rest.items():
        try:
            storage.check(subject or Subject(description), scratch)
        except CheckpointError as error:
            yield without_traceback(error)


def _read_zip(
    source: SourceFile, start: int, stop: int, subject: Subject, cache: MemberCache, scope: str
) -> SavedFile:
    infos = open_archive(source, start, stop).infolist()
    names = [info.filename for info in infos]
    for telltale, kind in _OTHER_ARCHIVES.items():
        if any(name.partition("/")[2] == telltale for name in names):
            reason = f"the file is {kind}, which tsckpt does not read; save its state_dict()"
            raise NotACheckpointError(reason, path=source.path)
    pickles = [name for name in names if name.rpartition("/")[2] == "data.pkl"]
    if len(pickles) != 1 or len(set(names)) < len(names):
        raise ValueError("it has no data.pkl, or some member twice")
    folder = pickles[0].removesuffix("data.pkl")
    members = {info.filename.removeprefix(folder): Member(source, info, start) for info in infos}
    for name, member in members.items():
        limit = member.info.compress_size * (MAX_DEFLATE_EXPANSION if member.is_compressed else 1)
        if member.size > limit or member.info.compress_size > stop - start:
            raise ValueError(f"it does not have the bytes for its member {name!r}")
    data = _read_member(members["data.pkl"], subject, cache)
    order = _read_member(members["byteorder"], subject, cache) if "byteorder" in members else None
    if order not in (None, b"little", b"big"):
        raise ValueError("its byte order is unknown")
    storages: dict[str, Storage] = {
        scope + name.removeprefix("data/"): ZipStorage(member, cache)
        for name, member in members.items()
        if name.startswith("data/")
    }
    crcs = [info.CRC for info in infos]
    crc = zlib.crc32(repr(crcs).encode()) if members["data.pkl"].info.CRC else None
    others: dict[str, Storage] = {
        scope + name: ZipStorage(member, cache)
        for name, member in members.items()
        if not name.startswith("data/") and name not in ("data.pkl", "byteorder")
    }
    ids = _StorageIds(scope)
    root = unpickle(io.BytesIO(data), ids.load)
    return SavedFile(
        root, len(data), storages, source.path, ids.sizes(), others, order == b"big", crc
    )


def _read_member(member: Member, subject: Subject, cache: MemberCache) -> bytes:
    """Read and verify a member that is held in memory, such as the pickle."""
    allowed = MIN_PICKLE_ALLOWANCE + MAX_PICKLE_EXPANSION * member.info.compress_size
    if member.size > (limit := min(MAX_PICKLE_BYTES, allowed)):
        raise ValueError(f"its pickle is over the limit of {limit:,} bytes")
    data = bytearray(member.size)
    own = subject if subject.tensor is not None else Subject(f"the member {member.info.filename!r}")
    ZipStorage(member, cache).read_checked(memoryview(data), own)
    return bytes(data)


def read_legacy(
    source: SourceFile, start: int, stop: int, subject: Subject, scope: str
) -> SavedFile:
    """Parse the legacy layout, as `read_saved` does. Raise ValueError if it is malformed."""
    file = PickleFile(SeekableSource(source, subject, start, stop))
    ids = _StorageIds(scope)
    _magic, version, _system = (unpickle(file) for _ in range(3))
    if version != _LEGACY_VERSION:
        raise ValueError("its version is unknown")
    root, keys = unpickle(file, ids.load), unpickle(file)
    if not isinstance(keys, list) or not all(type(k) is str and scope + k in ids for k in keys):
        raise ValueError("its list of storages does not fit its pickle")
    storages: dict[str, Storage] = {}
    offset = start + file.tell()
    for key in (scope + key for key in keys):
        size = ids[key].count * ids[key].dtype.itemsize
        storages[key] = LegacyStorage(source, offset, ids[key].count, size)
        offset += COUNT_BYTES + size
    return SavedFile(root, file.tell(), storages, source.path, ids.sizes(), {})


class _StorageIds(dict[str, StorageId]):
    """The storages that a pickle refers to, by their keys."""

    def __init__(self, scope: str) -> None:
        self._scope = scope

    def load(self, raw: Any) -> Any:
        """Parse and record a persistent id. This is the unpickler's `persistent_load`."""
        if isinstance(found := storage_id(raw), StorageId):
            found.key = self._scope + found.key
            self.setdefault(found.key, found)
        return found

    def sizes(self) -> dict[str, int]:
        return {key: found.count * found.dtype.itemsize for key, found in self.items()}


class PickleFile(io.BufferedReader):
    """A file to unpickle from, which limits the bytes that are read and not skipped.

    It also caps each read at the file's size, so that a false length allocates little.
    """

    def __init__(self, raw: SeekableSource) -> None:
        super().__init__(raw)
        self._size, self.bytes_read = raw.size, 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._count(size := self._size if size is None else min(size, self._size))
        return super().read(size)

    def readline(self, size: int | None = -1, /) -> bytes:
        self._count(len(line := super().readline(MAX_PICKLE_BYTES)))
        return line

    def _count(self, size: int) -> None:
        self.bytes_read += max(size, 0)
        if self.bytes_read > MAX_PICKLE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_PICKLE_BYTES:,} bytes")
