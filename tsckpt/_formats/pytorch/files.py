"""The two ways in which `torch.save` lays out a pickle and its storages.

zip       <folder>/data.pkl, <folder>/data/<key> for each storage, and <folder>/byteorder
legacy    five pickles: a magic number, a version, the system, the state and the storages' keys;
          then each storage, after the count of its elements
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
    without_frames,
)
from tsckpt._core.limits import (
    MAX_DEFLATE_EXPANSION,
    MAX_PICKLE_BYTES,
    MAX_PICKLE_EXPANSION,
    MIN_PICKLE_ALLOWANCE,
)
from tsckpt._core.sniff import SNIFF_BYTES, is_legacy_pytorch, is_zip, may_be_damaged_table, what_is
from tsckpt._formats.archive.members import (
    Member,
    SeekableSource,
    Unpacked,
    as_damage,
    open_archive,
)
from tsckpt._formats.pytorch.storages import COUNT_BYTES, LegacyStorage, Storage, ZipStorage
from tsckpt._formats.pytorch.tensors import StorageId, storage_id
from tsckpt._formats.pytorch.unpickling import unpickle
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.workers import Scratch

_LEGACY_VERSION = 1001
_OTHER_ARCHIVES = {  # by a member that only they have
    "constants.pkl": "a TorchScript program",
    "archive_format": "a program of torch.export",
    ".data/extern_modules": "an archive of torch.package",
}


class Saved(NamedTuple):
    """What one call of `torch.save` wrote."""

    root: Any  # in inert records
    pickle_bytes: int
    storages: dict[str, Storage]
    path: str
    needed_bytes: dict[str, int]  # of each storage that the pickle refers to
    other_members: dict[str, Storage]  # that are neither storages nor read on opening
    is_big_endian: bool = False  # a legacy file never is, whatever wrote it
    crc: int | None = None  # of all of its CRCs, if it has those


def read_saved(
    source: SourceFile, start: int, stop: int, subject: Subject, unpacked: Unpacked
) -> Saved:
    """Reads no storage."""
    source.require(start, stop - start, subject)
    head = bytes(source.read(start, min(SNIFF_BYTES, stop - start), subject))
    with as_damage(source.path, "is not sound as PyTorch saves it", subject):
        if is_zip(head):
            return _read_zip(source, start, stop, subject, unpacked)
        if is_legacy_pytorch(head):
            return _read_legacy(source, start, stop, subject)
    if subject.tensor is None:
        kind = DataLossError if may_be_damaged_table(head) else NotACheckpointError
        raise kind(what_is(head, source.path), path=source.path)
    raise source.damage(subject, "is not what PyTorch saves", start, stop - start)


def unlisted_problems(
    saved: Saved, listed: Collection[str], subject: Subject | None = None
) -> Iterator[CheckpointError]:
    """Check every storage but those whose keys are `listed`, and the archive's other members."""
    for key, size in saved.needed_bytes.items():
        if key not in listed and (key not in saved.storages or saved.storages[key].size < size):
            own = subject or Subject(f"the storage {key!r:.100}")
            yield own.error(DataLossError, saved.path, "is missing, or lacks some of its bytes")
    rest = {f"the member {name!r:.100}": one for name, one in saved.other_members.items()}
    rest |= {f"the storage {k!r:.100}": one for k, one in saved.storages.items() if k not in listed}
    scratch = Scratch()
    for words, storage in rest.items():
        try:
            storage.check(subject or Subject(words), scratch)
        except CheckpointError as error:
            yield without_frames(error)


def _read_zip(
    source: SourceFile, start: int, stop: int, subject: Subject, unpacked: Unpacked
) -> Saved:
    infos = open_archive(source, start, stop).infolist()
    names = [info.filename for info in infos]
    for mark, kind in _OTHER_ARCHIVES.items():
        if any(name.partition("/")[2] == mark for name in names):
            reason = f"the file is {kind}, which tsckpt does not read; save its state_dict()"
            raise NotACheckpointError(reason, path=source.path)
    pickles = [name for name in names if name.rpartition("/")[2] == "data.pkl"]
    if len(pickles) != 1 or len(set(names)) < len(names):
        raise ValueError("it has no data.pkl, or some member twice")
    folder = pickles[0].removesuffix("data.pkl")
    members = {info.filename.removeprefix(folder): Member(source, info, start) for info in infos}
    for name, member in members.items():
        most = member.info.compress_size * (MAX_DEFLATE_EXPANSION if member.is_compressed else 1)
        if member.size > most or member.info.compress_size > stop - start:
            raise ValueError(f"it does not have the bytes for its member {name!r}")
    data = _read_record(members["data.pkl"], subject, unpacked)
    order = (
        _read_record(members["byteorder"], subject, unpacked) if "byteorder" in members else None
    )
    if order not in (None, b"little", b"big"):
        raise ValueError("its byte order is unknown")
    storages: dict[str, Storage] = {
        name.removeprefix("data/"): ZipStorage(member, unpacked)
        for name, member in members.items()
        if name.startswith("data/")
    }
    crcs = [info.CRC for info in infos]
    crc = zlib.crc32(repr(crcs).encode()) if members["data.pkl"].info.CRC else None
    others: dict[str, Storage] = {
        name: ZipStorage(member, unpacked)
        for name, member in members.items()
        if not name.startswith("data/") and name not in ("data.pkl", "byteorder")
    }
    ids = _StorageIds()
    root = unpickle(io.BytesIO(data), ids.note)
    return Saved(root, len(data), storages, source.path, ids.sizes(), others, order == b"big", crc)


def _read_record(member: Member, subject: Subject, unpacked: Unpacked) -> bytes:
    allowed = MIN_PICKLE_ALLOWANCE + MAX_PICKLE_EXPANSION * member.info.compress_size
    if member.size > (limit := min(MAX_PICKLE_BYTES, allowed)):
        raise ValueError(f"its pickle is over the limit of {limit:,} bytes")
    data = bytearray(member.size)
    own = subject if subject.tensor is not None else Subject(f"the member {member.info.filename!r}")
    ZipStorage(member, unpacked).read_checked(memoryview(data), own)
    return bytes(data)


def _read_legacy(source: SourceFile, start: int, stop: int, subject: Subject) -> Saved:
    file = _Bounded(SeekableSource(source, subject, start, min(stop, start + MAX_PICKLE_BYTES)))
    ids = _StorageIds()
    _magic, version, _system = (unpickle(file) for _ in range(3))
    if version != _LEGACY_VERSION:
        raise ValueError("its version is unknown")
    root, keys = unpickle(file, ids.note), unpickle(file)
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in ids for key in keys):
        raise ValueError("its list of storages does not fit its pickle")
    storages: dict[str, Storage] = {}
    offset = start + file.tell()
    for key in keys:
        size = ids[key].count * ids[key].dtype.itemsize
        storages[key] = LegacyStorage(source, offset, ids[key].count, size)
        offset += COUNT_BYTES + size
    return Saved(root, file.tell(), storages, source.path, ids.sizes(), {})


class _StorageIds(dict[str, StorageId]):
    """The storages that a pickle refers to, by their keys."""

    def note(self, stated: Any) -> Any:
        if isinstance(found := storage_id(stated), StorageId):
            self.setdefault(found.key, found)
        return found

    def sizes(self) -> dict[str, int]:
        return {key: found.count * found.dtype.itemsize for key, found in self.items()}


class _Bounded(io.BufferedReader):
    """A buffered reader would allocate all that a length in the pickle asks for."""

    def __init__(self, raw: SeekableSource) -> None:
        super().__init__(raw)
        self._size = raw.size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._size))
