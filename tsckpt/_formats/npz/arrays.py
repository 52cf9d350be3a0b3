"""One .npy array in a zip archive.

Reads an array in an .npz. It can be checked, or decompressed, only from its start to its end.
"""

import copy
import functools
import io
import zipfile
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tsckpt import _copy
from tsckpt._core.casts import with_sound_text
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.errors import Subject
from tsckpt._core.selection import Region
from tsckpt._core.slices import Shape, checked_shape
from tsckpt._core.types import Array
from tsckpt._formats.archive.members import Member, ReadAhead, Unpacked, as_damage
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload, Work
from tsckpt._values.arrays import to_array

_MAX_HEADER_BYTES = 10_000  # as in NumPy
_HELD_BYTES = 4 << 20


class Npy(NamedTuple):
    """What the archive's directory and the array's header say."""

    member: Member  # without the header
    header: bytes
    shape: Shape
    dtype: np.dtype[Any]
    is_fortran: bool
    subject: Subject

    def as_bytes(self) -> "Npy":
        """The same member, whatever its elements are."""
        return self._replace(shape=(self.member.size,), dtype=np.dtype("u1"), is_fortran=False)

    def plain_elements(self, file: ReadAhead, verify: bool) -> Array | None:
        """All of a small one, if it needs no unpacking or rearranging, and is sound."""
        member, info = self.member, self.member.info
        if member.is_compressed or self.is_fortran:
            return None
        data = file.read(member.start(self.subject, file), info.file_size, self.subject)
        if info.compress_size != info.file_size or (verify and zlib.crc32(data) != info.CRC):
            return None
        return np.frombuffer(data, self.dtype, offset=member.skipped)

    def array(self) -> Array:
        """All of it, checked, with the dtype that reading gives."""
        data = b"".join(self.member.segments(self.subject))
        with as_damage(self.member.source.path, "is damaged", self.subject):
            order: Any = "F" if self.is_fortran else "C"
            stored = np.ndarray(self.shape, self.dtype, data, order=order)
            array, dtype = to_array(with_sound_text(stored))
        return np.asarray(array, dtype.numpy, order="C")


def read_header(
    subject: Subject, source: SourceFile, archive: zipfile.ZipFile, info: zipfile.ZipInfo
) -> Npy | None:
    """None if the member is some other file, of which NumPy too takes no notice."""
    is_named_as_array = info.filename.endswith(".npy")
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("NumPy does not compress in that way")
    unchecked: Any = copy.copy(info)
    unchecked.CRC = None  # or reading ahead would check a small member now, whatever `verify` says
    with archive.open(unchecked) as file:
        magic = file.read(npy.MAGIC_LEN)
        if not is_named_as_array and not magic.startswith(npy.MAGIC_PREFIX):
            return None
        version = npy.read_magic(io.BytesIO(magic))
        length = file.read(2 if version == (1, 0) else 4)
        text = file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
    shape, is_fortran, dtype = _parse_header(version, text)
    member = Member(source, info, skipped=len(header := magic + length + text))
    if not member.size:  # no read will come to check it
        list(member.segments(subject))
    return Npy(member, header, checked_shape(shape), dtype, is_fortran, subject)


@functools.lru_cache(256)
def _parse_header(version: tuple[int, int], text: bytes) -> tuple[Any, bool, np.dtype[Any]]:
    """Slow, but many members have the same. The versions differ only in their encodings."""
    encoding = {(1, 0): "latin-1", (2, 0): "latin-1", (3, 0): "utf-8"}[version]
    text = text.decode(encoding).encode("ascii", "backslashreplace")
    return npy.read_array_header_2_0(io.BytesIO(len(text).to_bytes(4, "little") + text))


class NpyPayload(Payload):
    """A whole read takes one pass. So does the first part, which later ones need not repeat."""

    def __init__(self, npy: Npy, dtype: DType, unpacked: Unpacked) -> None:
        self._npy, self._member, self._dtype, self._unpacked = npy, npy.member, dtype, unpacked
        self._swap_unit = 1 if npy.dtype.isnative else dtype.swap_unit
        self._is_checked = False

    def read(self, region: Region, verify: bool) -> Work:
        member = self._member
        is_held = member.is_compressed and member.size <= _HELD_BYTES and not region.is_whole
        if is_held or self._dtype is STRING:
            return self._read_from_memory(region)
        if self._npy.is_fortran:
            region = region.transposed()
        if region.is_whole and (verify or member.is_compressed):
            return self._read_in_one_pass(region)
        return self._read_in_place(region, verify)

    def verify(self) -> Work:
        return (0 for _ in self._member.segments(self._npy.subject))

    def plain_bytes(self) -> ByteRange | None:
        is_rearranged = self._npy.is_fortran or self._swap_unit > 1 or self._dtype is STRING
        if self._member.is_compressed or is_rearranged:
            return None
        return self._member.in_file(self._npy.subject)

    def stored_order(self, rank: int) -> list[int]:
        return list(range(rank))[:: -1 if self._npy.is_fortran else 1]

    def _read_from_memory(self, region: Region) -> Work:
        cache, key = self._unpacked.in_memory, self._npy.subject
        if (array := cache.get(key)) is None:
            array = self._npy.array()
            if not region.is_whole:
                cache.put(key, array, self._member.size)
        region.out[...] = region.pick(array)
        yield region.out.nbytes

    def _read_in_one_pass(self, region: Region) -> Work:
        scatter, position = _copy.Scatter(region.out, region.shape, region.ranges), 0
        for data in self._member.segments(self._npy.subject):
            if self._swap_unit > 1:
                data = np.frombuffer(data, f"u{self._swap_unit}").byteswap().tobytes()
            yield scatter.fill(data, position)
            position += len(data)

    def _read_in_place(self, region: Region, verify: bool) -> Work:
        if self._member.is_compressed:
            elements = self._unpacked.spooled(self._member, self._npy.subject)
        else:
            if verify and not self._is_checked:
                yield from self.verify()
                self._is_checked = True
            elements = self._member.in_file(self._npy.subject)
        yield elements.copy_to(region, self._swap_unit)
