"""Reads one .npy array in a zip archive: its header and its elements."""

import copy
import functools
import io
import zipfile
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from zlib_ng import zlib_ng

from tsckpt import _copy
from tsckpt._core.casts import checked_unicode
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.errors import Subject
from tsckpt._core.selection import Region
from tsckpt._core.slices import Shape, checked_shape
from tsckpt._core.types import Array
from tsckpt._formats.archive import Member, MemberCache, ReadAhead, wrap_parse_errors
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload, Work
from tsckpt._values.arrays import to_array

_MAX_HEADER_BYTES = 10_000  # as in NumPy
_MAX_IN_MEMORY_BYTES = 4 << 20


class Npy(NamedTuple):
    """One array, as the archive's directory and the .npy header describe it."""

    member: Member  # without the header
    header: bytes
    shape: Shape
    dtype: np.dtype[Any]
    is_fortran: bool
    subject: Subject

    def as_bytes(self) -> "Npy":
        """Return the same member as a flat array of bytes, whatever its dtype."""
        return self._replace(shape=(self.member.size,), dtype=np.dtype("u1"), is_fortran=False)

    def read_small(self, file: ReadAhead, verify: bool) -> Array | None:
        """Read a small array whole. Return None if it is compressed, in F order or damaged."""
        member, info = self.member, self.member.info
        if member.is_compressed or self.is_fortran:
            return None
        data = file.read(member.start(self.subject, file), info.file_size, self.subject)
        if info.compress_size != info.file_size or (verify and zlib_ng.crc32(data) != info.CRC):
            return None
        return np.frombuffer(data, self.dtype, offset=member.skipped)

    def array(self) -> Array:
        """Read and verify the whole array, and convert it to the dtype that tsckpt returns."""
        data = b"".join(self.member.segments(self.subject))
        with wrap_parse_errors(self.member.source.path, "is damaged", self.subject):
            order: Any = "F" if self.is_fortran else "C"
            stored = np.ndarray(self.shape, self.dtype, data, order=order)
            array, dtype = to_array(checked_unicode(stored))
        return np.asarray(array, dtype.numpy, order="C")


def read_header(
    subject: Subject, source: SourceFile, archive: zipfile.ZipFile, info: zipfile.ZipInfo
) -> Npy | None:
    """Parse a member's .npy header. Return None if it is no array, as NumPy ignores those too."""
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
    if not member.size:  # an empty array is never read, so verify it now
        list(member.segments(subject))
    return Npy(member, header, checked_shape(shape), dtype, is_fortran, subject)


@functools.lru_cache(256)
def _parse_header(version: tuple[int, int], text: bytes) -> tuple[Any, bool, np.dtype[Any]]:
    """Return the shape, the Fortran flag and the dtype in a header.

    Parsing is slow, and many members have the same header, hence the cache. The .npy versions
    differ only in their text encoding.
    """
    encoding = {(1, 0): "latin-1", (2, 0): "latin-1", (3, 0): "utf-8"}[version]
    text = text.decode(encoding).encode("ascii", "backslashreplace")
    return npy.read_array_header_2_0(io.BytesIO(len(text).to_bytes(4, "little") + text))


class NpyPayload(Payload):
    """The elements of one array, which can be verified or decompressed only from start to end.

    A whole read makes one pass. So does the first partial read, which later ones need not repeat.
    """

    def __init__(self, npy: Npy, dtype: DType, cache: MemberCache) -> None:
        self._npy, self._member, self._dtype, self._cache = npy, npy.member, dtype, cache
        self._swap_unit = 1 if npy.dtype.isnative else dtype.swap_unit
        self._is_checked = False

    def read(self, region: Region, verify: bool) -> Work:
        member = self._member
        is_cacheable = member.is_compressed and member.size <= _MAX_IN_MEMORY_BYTES
        if (is_cacheable and not region.is_whole) or self._dtype is STRING:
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
        """Decode the whole array, or take it from the cache, and copy the region out."""
        cache, key = self._cache.in_memory, self._npy.subject
        if (array := cache.get(key)) is None:
            array = self._npy.array()
            if not region.is_whole:
                cache.put(key, array, self._member.size)
        region.out[...] = region.pick(array)
        yield region.out.nbytes

    def _read_in_one_pass(self, region: Region) -> Work:
        """Stream the member into the region, verifying it on the way."""
        scatter, position = _copy.Scatter(region.out, region.shape, region.ranges), 0
        for data in self._member.segments(self._npy.subject):
            if self._swap_unit > 1:
                data = np.frombuffer(data, f"u{self._swap_unit}").byteswap().tobytes()
            yield scatter.fill(data, position)
            position += len(data)

    def _read_in_place(self, region: Region, verify: bool) -> Work:
        """Read just the region, from the archive or from a decompressed temporary copy."""
        if self._member.is_compressed:
            elements = self._cache.spooled(self._member, self._npy.subject)
        else:
            if verify and not self._is_checked:
                yield from self.verify()
                self._is_checked = True
            elements = self._member.in_file(self._npy.subject)
        yield elements.copy_to(region, self._swap_unit)
