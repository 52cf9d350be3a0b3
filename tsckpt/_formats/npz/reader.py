"""Lists the arrays of an .npz file. Nothing is unpickled."""

import functools
import math
import zlib
from collections.abc import Iterator

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, DataLossError, NotACheckpointError, Subject
from tsckpt._core.limits import MAX_DEFLATE_EXPANSION
from tsckpt._core.slices import Box
from tsckpt._core.sniff import describe_file
from tsckpt._core.text import listing
from tsckpt._core.types import Array
from tsckpt._formats.archive import (
    Member,
    MemberCache,
    ReadAhead,
    open_archive,
    wrap_parse_errors,
)
from tsckpt._formats.flat import FlatReader
from tsckpt._formats.npz.arrays import Npy, NpyPayload, read_header
from tsckpt._formats.planning import Decoder
from tsckpt._formats.reader import Location, OpaqueTensor, ReadOptions
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.plan import Payload


class NpzReader(FlatReader):
    """Reads an .npz file. An entry has its member's offset, and the uncompressed array size."""

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        super().__init__(fs, location, options)
        self.has_checksums = True
        self._arrays: dict[str, Npy] = {}
        self._directory: list[tuple[str, int]] = []  # each member's name and CRC
        self._other_members: list[Member] = []
        self._cache = MemberCache()

    def close(self) -> None:
        super().close()
        self._cache.clear()

    def fingerprint(self) -> list[int]:
        return [zlib.crc32(repr(self._directory).encode())]

    def index_problems(self) -> Iterator[CheckpointError]:
        for member in self._other_members:
            try:
                for _ in member.segments(Subject(f"the member {member.info.filename!r}")):
                    pass
            except CheckpointError as error:
                yield error

    def opaque(self, name: str) -> OpaqueTensor | None:
        if self.entries[name].dtype or name not in self._arrays:
            return None
        npy = self._arrays[name]
        payload = NpyPayload(npy.as_bytes(), dtypes.BYTE, self._cache)
        return OpaqueTensor(npy.header, npy.member.size, payload)

    def _read_entries(self, source: SourceFile, shard: int) -> dict[str, Entry]:
        head = source.checked_head()
        with wrap_parse_errors(source.path, "is not a sound .npz file", Subject("this")):
            archive = open_archive(source, 0, source.size)
        self._directory = [(info.filename, info.CRC) for info in archive.infolist()]
        entries, others = {}, []
        for info in archive.infolist():
            if info.filename.startswith("__MACOSX/"):
                continue
            if (name := info.filename.removesuffix(".npy")) in entries:
                raise DataLossError(f"the archive has {info.filename!r} twice", path=source.path)
            try:
                with wrap_parse_errors(source.path, "is damaged", subject := Subject(tensor=name)):
                    if npy := read_header(subject, source, archive, info):
                        entries[name] = self._entry(name, npy)
                    else:
                        others.append(info.filename)
                        self._other_members.append(Member(source, info))
            except DataLossError as error:
                if not info.filename.endswith(".npy"):  # so even its name may be damaged
                    reason = f"{info.filename!r} is not a sound .npy array"
                    raise DataLossError(reason, path=source.path) from None
                entries[name] = self._damaged_entry(error)
        if others and not entries:
            raise NotACheckpointError(describe_file(head, source.path), path=source.path)
        if others:
            self._notes.append(f"members that are no arrays are left out: {listing(others)}")
        return entries

    def _entry(self, name: str, npy: Npy) -> Entry:
        """Register an array and return its entry. Raise ValueError if its size cannot be right."""
        member, count = npy.member, math.prod(npy.shape)
        limit = member.source.size * (MAX_DEFLATE_EXPANSION if member.is_compressed else 1)
        is_pickled = npy.dtype.hasobject
        fits = is_pickled or (member.size == count * npy.dtype.itemsize and count <= limit)
        if not fits or member.size > limit:
            raise ValueError(f"the archive does not have the bytes for the shape {npy.shape}")
        self._arrays[name] = npy
        dtype = None if is_pickled else dtypes.from_numpy(npy.dtype)
        entry = Entry(
            dtype.code if dtype else 0, npy.shape, 0, member.info.header_offset, member.size
        )
        if dtype is None:
            self._unknown_dtypes[entry] = "pickle" if is_pickled else npy.dtype.name
        return entry

    def _small_decoder(self) -> Decoder:
        file_of = functools.cache(ReadAhead)

        def decode(name: str, verify: bool) -> Array | None:
            npy = self._arrays[name]
            return npy.read_small(file_of(npy.member.source), verify)

        return decode

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        return NpyPayload(self._arrays[name], dtype, self._cache)
