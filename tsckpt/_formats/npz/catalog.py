"""Lists the arrays of an .npz file. Nothing is unpickled."""

import copy
import functools
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import DataLossError, Subject, without_frames
from tsckpt._core.limits import MAX_DEFLATE_EXPANSION
from tsckpt._core.slices import Box, Shape, checked_shape
from tsckpt._core.sniff import is_lfs_pointer, what_is
from tsckpt._core.types import Array
from tsckpt._formats.flat import FlatCatalog
from tsckpt._formats.npz.member import Member, ReadAhead, SeekableSource, as_damage
from tsckpt._formats.npz.payload import MemberPayload, Unpacked
from tsckpt._formats.small import Decoder
from tsckpt._kernels._entry import Entry
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import Source
from tsckpt._transfer.plan import Payload

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_MAX_HEADER_BYTES = 10_000  # as in NumPy
_ARCHIVE = Subject("the archive")
_END_MARK = b"PK\x05\x06"
_END_RECORD = struct.Struct("<10xH10x")  # has the count of members; a comment may follow it
_MAX_SHORT = 0xFFFF


class NpzCatalog(FlatCatalog):
    """An entry's offset is its member's. Its size is that of the elements, once unpacked."""

    def __init__(self, fs: FileSystem, prefix: str, paths: Sequence[str], verify: bool) -> None:
        super().__init__(fs, prefix, paths, verify)
        self._members: dict[str, Member] = {}
        self._directory: list[tuple[str, int]] = []  # each member's name and CRC
        self._damage: dict[str, DataLossError] = {}  # of the members whose headers are lost
        self._unpacked = Unpacked()

    def close(self) -> None:
        super().close()
        self._unpacked.clear()

    def dtype(self, name: str) -> DType:
        if name in self._damage:
            raise without_frames(self._damage[name])
        return super().dtype(name)

    def fingerprint(self) -> list[int]:
        return [zlib.crc32(repr(self._directory).encode())]

    def _read_entries(self, source: Source, shard: int) -> dict[str, Entry]:
        if not (head := source.head()) or is_lfs_pointer(head):
            raise DataLossError(what_is(head, source.path), path=source.path)
        with as_damage(source.path, "this is not a sound .npz file"):
            archive = zipfile.ZipFile(SeekableSource(source, _ARCHIVE))
            _check_member_count(source, len(archive.infolist()))
        self._directory = [(info.filename, info.CRC) for info in archive.infolist()]
        entries = {}
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            if name in entries:
                raise DataLossError(f"the archive has {info.filename!r} twice", path=source.path)
            try:
                with as_damage(source.path, "is damaged", name):
                    entries[name] = self._read_entry(name, source, archive, info)
            except DataLossError as error:
                if not info.filename.endswith(".npy"):  # then this is some other kind of archive
                    reason = f"{info.filename!r} is not a sound .npy array"
                    raise DataLossError(reason, path=source.path) from None
                self._damage[name], self._unknown_dtypes[name] = without_frames(error), "damaged"
                entries[name] = Entry(0, ())
        return entries

    def _read_entry(
        self, name: str, source: Source, archive: zipfile.ZipFile, info: zipfile.ZipInfo
    ) -> Entry:
        member, shape = _read_header(name, source, archive, info)
        self._members[name] = member
        if member.dtype.hasobject or not (dtype := dtypes.from_numpy(member.dtype)):
            self._unknown_dtypes[name] = "pickle" if member.dtype.hasobject else member.dtype.name
            return Entry(0, shape, size=member.size)
        count = math.prod(shape)
        most = source.size * (MAX_DEFLATE_EXPANSION if member.is_compressed else 1)
        if member.size != count * member.dtype.itemsize or max(member.size, count) > most:
            raise ValueError(f"the archive does not have the bytes for the shape {shape}")
        return Entry(dtype.code, shape, offset=info.header_offset, size=member.size)

    def _small_decoder(self) -> Decoder:
        file_of = functools.cache(ReadAhead)

        def decode(name: str, verify: bool) -> Array | None:
            member = self._members[name]
            return member.plain_elements(file_of(member.source), verify)

        return decode

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        return MemberPayload(self._members[name], dtype, self._unpacked)


def _read_header(
    name: str, source: Source, archive: zipfile.ZipFile, info: zipfile.ZipInfo
) -> tuple[Member, Shape]:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("NumPy does not compress in that way")
    unchecked: Any = copy.copy(info)
    unchecked.CRC = None  # or reading ahead would check a small member now, whatever `verify` says
    with archive.open(unchecked) as file:
        version = npy.read_magic(file)
        length = file.read(2 if version == (1, 0) else 4)
        text = file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
        shape, is_fortran, numpy_dtype = _parse_header(version, length + text)
        member = Member(source, info, numpy_dtype, is_fortran, file.tell(), Subject(tensor=name))
    if not member.size:  # no read will come to check it
        list(member.segments())
    return member, checked_shape(shape)


@functools.lru_cache(256)
def _parse_header(version: tuple[int, int], header: bytes) -> tuple[Any, bool, np.dtype[Any]]:
    """Slow, but many members have the same."""
    return _HEADER_READERS[version](io.BytesIO(header))


def _check_member_count(source: Source, found: int) -> None:
    """The directory has no checksum, and zipfile passes over members that damage to it hides."""
    size = min(_END_RECORD.size + _MAX_SHORT, source.size)
    tail = source.read(source.size - size, size, _ARCHIVE)
    start = tail.rindex(_END_MARK, 0, size - _END_RECORD.size + len(_END_MARK))
    (stated,) = _END_RECORD.unpack_from(tail, start)
    if stated not in (found & _MAX_SHORT, _MAX_SHORT):  # the field is too short for a large count
        raise ValueError(f"its directory lists {found} of its {stated} members")
