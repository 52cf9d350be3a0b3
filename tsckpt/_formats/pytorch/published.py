"""Parses any file of PyTorch's tensors, including those that today's `torch.save` does not write.

pickle     the output of `pickle.dump` or dill, with each storage in it as a legacy file
tar        PyTorch 0.1's archive of the members `storages`, `tensors` and `pickle`
archive    a zip or tar archive that holds `torch.save` files, as NeMo and Stable-Baselines3 write
"""

import functools
import gzip
import posixpath
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tsckpt._core.errors import NotACheckpointError, Subject
from tsckpt._core.limits import MAX_TAR_MEMBERS
from tsckpt._core.sniff import is_gzip, is_plain_pickle, is_tar, is_zip
from tsckpt._core.text import listing
from tsckpt._formats.archive import (
    Member,
    MemberCache,
    SeekableSource,
    open_archive,
    temporary_file,
    wrap_parse_errors,
)
from tsckpt._formats.pytorch.files import (
    FILE,
    PickleFile,
    SavedFile,
    is_checkpoint_member,
    is_pytorch_zip,
    read_legacy,
    read_saved,
)
from tsckpt._formats.pytorch.storages import COUNT_BYTES, LegacyStorage, Storage
from tsckpt._formats.pytorch.tensors import StorageId, parse_numbers, storage_dtype
from tsckpt._formats.pytorch.unpickling import Inert, unpickle
from tsckpt._formats.pytorch.values import pickled_bytes
from tsckpt._storage.source import MemorySourceFile, SourceFile
from tsckpt._transfer.workers import SEGMENT_BYTES

_OTHER_WEIGHTS = re.compile(r"(\.distcp|\.safetensors|\.zarray|-of-[0-9]+\.bin)$")
_TAR_BLOCK_BYTES = 512


class _Range(NamedTuple):
    """The bytes of an archive's member, in the archive or in a temporary file."""

    source: SourceFile
    start: int
    stop: int

    def open(self) -> PickleFile:
        return PickleFile(SeekableSource(self.source, FILE, self.start, self.stop))


def read_file(source: SourceFile, cache: MemberCache) -> SavedFile:
    """Parse a whole file in any of PyTorch's layouts, without reading its storages."""
    source.require(0, 0, Subject("some of the tensors"))
    head = source.head()
    if is_tar(head) or is_gzip(head):
        with wrap_parse_errors(source.path, "is not a sound tar archive", FILE):
            members = _tar_members(_gunzipped(source) if is_gzip(head) else source)
            if members.keys() >= {"storages", "tensors", "pickle"}:
                return _read_first_format(members, source.path)
        wanted = {name: one for name, one in members.items() if is_checkpoint_member(name)}
        return _read_archive(wanted, list(members), source.path, cache)
    if is_zip(head) and not is_pytorch_zip(source, head):
        with wrap_parse_errors(source.path, "is not a sound zip archive", FILE):
            infos = open_archive(source, 0, source.size).infolist()
        zipped = {one.filename: Member(source, one) for one in infos}
        wanted = {
            name: _unzipped(one) for name, one in zipped.items() if is_checkpoint_member(name)
        }
        return _read_archive(wanted, list(zipped), source.path, cache)
    if is_plain_pickle(head):
        with wrap_parse_errors(source.path, "is not a sound pickle", FILE):
            return _read_pickle(source)
    return read_saved(source, 0, source.size, FILE, cache)


def _read_pickle(source: SourceFile) -> SavedFile:
    """Parse the output of `pickle.dump`. Large storages are left in the file."""
    file, parts, unclaimed = _Range(source, 0, source.size).open(), list[SavedFile](), source.size

    def load_storage(raw: Any) -> Any:
        nonlocal unclaimed
        if isinstance(raw, range):
            stored = _Range(source, raw.start, raw.stop)
        else:
            stored = _Range(MemorySourceFile(data := pickled_bytes(raw), source), 0, len(data))
        stored.source.require(stored.start, stored.stop - stored.start, FILE)
        if (unclaimed := unclaimed - stored.stop + stored.start) < 0:
            raise ValueError("it has the bytes of a storage more than once")
        parts.append(saved := read_legacy(*stored, FILE, scope=f"{len(parts)}/"))
        end = stored.start + saved.pickle_bytes + COUNT_BYTES + sum(saved.needed_bytes.values())
        if not isinstance(saved.root, StorageId) or end != stored.stop:
            raise ValueError("it has a storage whose bytes do not fit its size")
        return saved.root

    root = unpickle(file, load_storage=load_storage)
    if file.tell() != source.size:
        raise ValueError("it goes on after the end of its pickle")
    return _combined(root, parts, source.path)._replace(pickle_bytes=file.bytes_read)


def _read_first_format(members: dict[str, _Range], path: str) -> SavedFile:
    """Parse PyTorch 0.1's archive, whose pickle refers to tensors and storages by their numbers."""
    objects: dict[int, Any] = {}
    storages: dict[str, Storage] = {}
    file = (stored := members["storages"]).open()
    for _ in range(unpickle(file)):
        key, _device, storage_class = unpickle(file)
        dtype, offset = storage_dtype(storage_class), stored.start + file.tell()
        key, count = parse_numbers((key, *_integers(file, 1)))
        storages[str(key)] = LegacyStorage(stored.source, offset, count, count * dtype.itemsize)
        objects[key] = StorageId(str(key), dtype, count, 0)
        file.seek(file.tell() + count * dtype.itemsize)
    for key, whole, first, count in map(parse_numbers, unpickle(file)):  # views of storages
        objects[key] = StorageId(objects[whole].key, objects[whole].dtype, count, first)

    file = members["tensors"].open()
    for _ in range(unpickle(file)):
        key, storage = parse_numbers(unpickle(file)[:2])
        rank = _integers(file, 1)[0] & 0xFFFFFFFF  # PyTorch wrote four stray bytes after it
        shape, strides, (offset,) = (_integers(file, count) for count in (rank, rank, 1))
        shape, strides = (shape, strides) if rank else ((0,), (1,))  # it had no scalars
        arguments = objects[storage], offset, shape, strides
        objects[key] = Inert("torch._utils._rebuild_tensor", arguments)

    file = members["pickle"].open()  # a tuple is a module's class, with its source code
    root = unpickle(file, lambda raw: raw[0] if isinstance(raw, tuple) else objects[int(raw)])
    sizes = {key: storage.size for key, storage in storages.items()}
    return SavedFile(root, file.bytes_read, storages, path, sizes, {})


def _integers(file: PickleFile, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", file.read(8 * count))


def _read_archive(
    members: dict[str, _Range], all_names: list[str], path: str, cache: MemberCache
) -> SavedFile:
    """Parse the checkpoints in an archive. Several become a dict, by their names without suffix."""
    if others := list(filter(_OTHER_WEIGHTS.search, all_names)):  # the rest may not be the model
        reason = f"the archive holds {listing(others)}, which tsckpt reads once you unpack it"
        raise NotACheckpointError(reason, path=path)
    if not members:
        reason = f"the archive holds no file that is named like a checkpoint: {listing(all_names)}"
        raise NotACheckpointError(reason, path=path)
    parts = []
    for number, (name, member) in enumerate(members.items()):
        subject = Subject(f"the member {name!r:.200}")
        parts.append(read_saved(*member, subject, cache, scope=f"{number}/"))
    stems = [posixpath.splitext(name)[0] for name in members]
    root = Inert("builtins.dict", ())
    keys = stems if len(set(stems)) == len(stems) else members
    root.pairs += zip(keys, (part.root for part in parts), strict=True)
    return _combined(root if parts[1:] else parts[0].root, parts, path)


def _combined(root: Any, parts: list[SavedFile], path: str) -> SavedFile:
    """Return several outputs of `torch.save` as one, given a state that holds their roots."""
    if len({part.is_big_endian for part in parts}) > 1:
        raise NotACheckpointError("its members differ in byte order; unpack it", path=path)
    crcs = [part.crc for part in parts]
    return SavedFile(
        root,
        sum(part.pickle_bytes for part in parts),
        {key: one for part in parts for key, one in part.storages.items()},
        path,
        {key: size for part in parts for key, size in part.needed_bytes.items()},
        {name: one for part in parts for name, one in part.other_members.items()},
        any(part.is_big_endian for part in parts),
        zlib.crc32(repr(crcs).encode()) if crcs and None not in crcs else None,
    )


def _unzipped(member: Member) -> _Range:
    subject = Subject(f"the member {member.info.filename!r:.200}")
    if member.is_compressed:
        return _Range(temporary_file(member.segments(subject), member.source.path), 0, member.size)
    return _Range(member.source, start := member.start(subject), start + member.size)


def _gunzipped(source: SourceFile) -> SourceFile:
    def segments() -> Iterator[bytes]:
        try:
            with gzip.GzipFile(fileobj=SeekableSource(source, FILE, 0, source.size)) as file:
                yield from iter(functools.partial(file.read, SEGMENT_BYTES), b"")
        except gzip.BadGzipFile as error:
            fault = str(error)
        else:
            return
        raise ValueError(fault)  # not from within the handler, or it would pass for an I/O error

    return temporary_file(segments(), source.path)


def _tar_members(source: SourceFile) -> dict[str, _Range]:
    """Return the files in a tar archive by name. Raise ValueError if it is damaged or cut off."""
    import tarfile  # slow to import, and seldom needed

    members = {}
    try:
        with tarfile.TarFile(fileobj=SeekableSource(source, FILE, 0, source.size)) as archive:
            for number, info in enumerate(archive):
                if number >= MAX_TAR_MEMBERS:
                    raise ValueError(f"it has over the limit of {MAX_TAR_MEMBERS:,} members")
                if info.size < 0 or info.issparse():
                    raise ValueError(f"its member {info.name!r} is sparse, or has no size")
                if info.isfile():
                    stored = _Range(source, info.offset_data, info.offset_data + info.size)
                    members[posixpath.normpath(info.name)] = stored
            end = archive.offset
    except tarfile.TarError as error:
        raise ValueError(f"it is cut off or damaged ({error})") from None
    if any(source.read(end, _TAR_BLOCK_BYTES, FILE)):  # tarfile takes damage for the end
        raise ValueError(f"it has a damaged header at byte {end}")
    return members
