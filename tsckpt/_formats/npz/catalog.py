"""Reads NumPy's .npz, a zip archive of .npy arrays, for the tools. Nothing is unpickled."""

import contextlib
import io
import math
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tsckpt._core import dtypes
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.errors import AS_SENTENCE, DataLossError, Subject
from tsckpt._core.limits import MAX_DEFLATE_EXPANSION
from tsckpt._core.selection import Window
from tsckpt._core.slices import Box, checked_shape
from tsckpt._core.sniff import is_lfs_pointer, what_is
from tsckpt._core.types import Array
from tsckpt._formats.catalog import Payload
from tsckpt._formats.foreign import ForeignCatalog
from tsckpt._kernels._entry import Entry
from tsckpt._storage.source import Source
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import STEP_BYTES, Work
from tsckpt._values.arrays import to_array

_HELD_BYTES = 4 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the two fields that follow it
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# What zipfile and NumPy raise for malformed input.
_FAULTS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, TypeError, LookupError


class _Member(NamedTuple):
    info: zipfile.ZipInfo
    dtype: np.dtype[Any]
    is_fortran: bool


class NpzCatalog(ForeignCatalog):
    """An entry's offset is that of its elements within its member."""

    format = "npz"

    def _read_entries(self, source: Source, shard: int) -> dict[str, Entry]:
        if not (head := source.head()) or is_lfs_pointer(head):
            raise DataLossError(what_is(head, source.path), path=source.path)
        self._members: dict[str, _Member] = {}
        self._latest: tuple[str, Array | ByteRange] | None = None
        self._lock = threading.Lock()
        with self._as_damage("this is not a sound .npz file"):
            self._archive = zipfile.ZipFile(_Seekable(source))
        entries = {}
        for info in self._archive.infolist():
            name = info.filename.removesuffix(".npy")
            with self._as_damage(f"{info.filename!r} is not a sound .npy array"):
                if name in entries:
                    raise ValueError("the archive has it twice")
                entries[name] = self._read_entry(name, info, source.size)
        return entries

    def _read_entry(self, name: str, info: zipfile.ZipInfo, file_size: int) -> Entry:
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("NumPy does not compress in that way")
        with self._archive.open(info) as member:
            shape, is_fortran, numpy_dtype = _HEADER_READERS[npy.read_magic(member)](member)
            start = member.tell()
        self._members[name] = _Member(info, numpy_dtype, is_fortran)
        shape, size = checked_shape(shape), info.file_size - start
        if numpy_dtype.hasobject or not (dtype := dtypes.from_numpy(numpy_dtype)):
            self._unknown_dtypes[name] = "pickle" if numpy_dtype.hasobject else numpy_dtype.name
            return Entry(0, shape, 0, start, size)
        most = file_size * (MAX_DEFLATE_EXPANSION if info.compress_type else 1)
        if size != math.prod(shape) * numpy_dtype.itemsize or max(size, math.prod(shape)) > most:
            raise ValueError(f"the archive does not have the bytes for the shape {shape}")
        return Entry(dtype.code, shape, 0, start, size)

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        return _Payload(self, name)

    def read_window(self, name: str, window: Window) -> Work:
        with self._lock:  # members are unpacked from their start, so the latest is kept
            if self._latest is None or self._latest[0] != name:
                self._latest = None
                self._latest = name, self._unpack(name)
            content = self._latest[1]
        if isinstance(content, ByteRange):
            is_native = self._members[name].dtype.isnative
            yield from content.read(window, False, 1 if is_native else self.dtype(name).swap_unit)
        else:
            window.out[...] = window.pick(content)
            yield window.out.nbytes

    def check(self, name: str) -> Work:
        with self._open_member(name) as member:
            while member.read(STEP_BYTES):  # zipfile compares the CRC at the end
                yield 0

    def _unpack(self, name: str) -> Array | ByteRange:
        (info, _, is_fortran), entry = self._members[name], self.entries[name]
        if entry.size <= _HELD_BYTES or is_fortran or entry.dtype == STRING.code:
            with self._open_member(name) as member:
                return np.asarray(to_array(npy.read_array(member))[0], order="C")
        source, subject = self.sources[0], self.subject(name, 0)
        if info.compress_type == zipfile.ZIP_STORED:
            for _ in self.check(name):
                pass
            sizes = _LOCAL_HEADER.unpack(source.read(info.header_offset, 30, subject))
            start = info.header_offset + _LOCAL_HEADER.size + sum(sizes)
            return ByteRange(source, start + entry.offset, entry.size, 0, subject)
        staging = temporary_staging()
        with contextlib.closing(staging), self._open_member(name) as member:
            spool = Output(staging.create_spool())
            while data := member.read(STEP_BYTES):
                spool.write(data)
            return ByteRange(
                Source(staging.fs, spool.finish()), entry.offset, entry.size, 0, subject
            )

    @contextlib.contextmanager
    def _open_member(self, name: str) -> Iterator[IO[bytes]]:
        damage = self._as_damage("is damaged", name)
        with damage, self._archive.open(self._members[name].info) as member:
            yield member

    @contextlib.contextmanager
    def _as_damage(self, fault: str, tensor: str | None = None) -> Iterator[None]:
        try:
            yield
        except (*_FAULTS, SyntaxError, TokenError, OverflowError) as error:
            raise DataLossError(
                f"{fault}: {error!s:.200}", path=self.prefix, tensor=tensor, wording=AS_SENTENCE
            ) from None


class _Payload(NamedTuple):
    catalog: NpzCatalog
    name: str

    def read(self, window: Window, verify: bool) -> Work:
        return self.catalog.read_window(self.name, window)

    def verify(self) -> Work:
        return self.catalog.check(self.name)


class _Seekable(io.RawIOBase):
    """A Source as the file object that zipfile wants."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._source.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        rest = self._source.size - self._position
        size = rest if size < 0 else min(size, rest)
        if size <= 0:
            return b""
        self._position += size
        return bytes(self._source.read(self._position - size, size, Subject("the archive")))
