"""Reads a distributed checkpoint. Each chunk is the `torch.save` output for one tensor."""

import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from tsckpt._core.boxes import volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    Subject,
    UnimplementedError,
    without_traceback,
)
from tsckpt._core.limits import MAX_REPEATED_BYTES
from tsckpt._core.slices import Box, Shape, shape_of
from tsckpt._formats.archive import MemberCache, wrap_parse_errors
from tsckpt._formats.dcp.metadata import DcpMetadata, StorageInfo, TensorInfo
from tsckpt._formats.dcp.tree import PlainValues, unflatten
from tsckpt._formats.planning import RawPayload
from tsckpt._formats.pytorch.files import SavedFile, read_saved, unlisted_problems
from tsckpt._formats.pytorch.payload import StoragePayload, ViewPayload
from tsckpt._formats.pytorch.tensors import TensorView, Unreadable, as_tensor
from tsckpt._formats.pytorch.unpickling import Inert
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, join
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload, Plan
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Branch, Leaf, copy_tree


class DcpReader(FormatReader):
    """Opening reads only the metadata. Plain values are read when the tree spec is needed."""

    has_checksums = True
    _gap_error_type = DataLossError  # DCP refuses to save a tensor that its chunks do not cover

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        super().__init__(fs, location, options)
        self._indexes = SourceFile.many(fs, list(location.files))
        self._metadata = DcpMetadata(self._indexes)
        values = self._metadata.values
        self._tensors = {name: one for name, one in values.items() if isinstance(one, TensorInfo)}
        self._chunks = {name: list(one.chunks.values()) for name, one in self._tensors.items()}
        infos = [*values.values(), *(c.stored for some in self._chunks.values() for c in some)]
        names = sorted({stored.file for stored in infos if isinstance(stored, StorageInfo)})
        paths = [join(folder_of(location.files[0]), *name.split("/")) for name in names]
        self._files = dict(zip(names, SourceFile.many(fs, paths), strict=True))
        self.sources = [*self._indexes, *self._files.values()]
        self._data_bytes = sum(source.size for source in self._files.values())
        self._cache = MemberCache()
        self._opened: dict[tuple[str, int], Payload] = {}

    def read_index(self) -> None:
        self.entries = {name: self._entry(name) for name in sorted(self._tensors)}

    @property
    def found_all_files(self) -> bool:
        return True  # the metadata names its files, so a missing one is damage

    @property
    def index_sources(self) -> list[SourceFile]:
        return self._indexes

    def close(self) -> None:
        super().close()
        self._opened.clear()
        self._cache.clear()

    def fingerprint(self) -> list[int]:
        """Return the CRCs of the metadata files, in which each save records a unique id."""
        subject = Subject("the metadata")
        return [zlib.crc32(source.read(0, source.size, subject)) for source in self._indexes]

    def dtype_name(self, name: str) -> str:
        self.entry(name)
        return dtype if isinstance(dtype := self._tensors[name].dtype, str) else dtype.name

    def stored_bytes(self, name: str) -> int:
        return sum(chunk.stored.size for chunk in self._chunks[name] if chunk.stored)

    def file_of(self, name: str, number: int) -> str:
        chunks = self._chunks[name]
        stored = chunks[number].stored if chunks else None
        return (self._files[stored.file] if stored else self._indexes[0]).path

    def read_tree_spec(self) -> Branch:
        for problem in self._values.problems:
            raise without_traceback(problem)
        return self.salvage_tree_spec()[0]

    def salvage_tree_spec(self) -> tuple[Branch, list[CheckpointError]]:
        keys, nodes = self._metadata.keys, copy_tree(Branch("dict", self._values.nodes)).children
        flat = (
            (name, keys.get(name, (name,)), nodes.get(name) or Leaf(leaf_types.TORCH, name))
            for name in self._metadata.values
        )
        return unflatten(flat), self._values.problems

    def notes(self) -> list[str]:
        return list(self._values.notes)

    def index_problems(self) -> Iterator[CheckpointError]:
        problems = self._read_values().problems
        yield from problems
        reported = {problem.tensor for problem in problems}
        for name, value in self._metadata.values.items():
            is_tensor, subject = isinstance(value, TensorInfo), Subject(tensor=name)
            infos: list[Any] = [c.stored for c in self._chunks[name]] if is_tensor else [value]
            for stored in infos if name not in reported else ():
                with contextlib.suppress(CheckpointError):  # verifying the tensor reports that
                    saved = self._read_saved(stored, subject)
                    listed = saved.storages if is_tensor else ()
                    yield from unlisted_problems(saved, listed, subject)

    def payloads(self, name: str, ranges: Box) -> list[tuple[Box, Payload]]:
        self._check_empty_chunk(name)
        return super().payloads(name, ranges)

    def plan_checks(self, names: Iterable[str]) -> tuple[Plan, list[tuple[str, CheckpointError]]]:
        self._opened.clear()  # so that storages are verified again
        return super().plan_checks(names)

    @functools.cached_property
    def _values(self) -> PlainValues:
        return self._read_values()

    def _read_values(self) -> PlainValues:
        infos = self._metadata.values.items()
        plain = {name: stored for name, stored in infos if not isinstance(stored, TensorInfo)}
        return PlainValues(self.prefix, plain, self._read_saved)

    def _entry(self, name: str) -> Entry:
        tensor = self._tensors[name]
        slices = tuple(
            tuple(zip(chunk.start, chunk.shape, strict=True)) for chunk in self._chunks[name]
        )
        if slices == (tuple((0, dim) for dim in tensor.shape),):
            slices = ()
        code = 0 if isinstance(tensor.dtype, str) else tensor.dtype.code
        return Entry(code, tensor.shape, slices=slices)

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        if (payload := self._opened.get((name, number))) is None:
            payload = self._opened[name, number] = self._open_chunk(name, dtype, number, box)
        return payload

    def _open_chunk(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        subject, chunks = self.subject(name, number), self._chunks[name]
        if 0 in shape_of(box):
            self._check_empty_chunk(name)
            return RawPayload(ByteRange(self._indexes[0], 0, 0, None, subject))
        stored = chunks[number].stored if chunks else None
        if stored and stored.size == volume(box) * dtype.itemsize:  # raw bytes, with no archive
            raise self._unreadable(name, "it was serialised as safetensors, and not by torch.save")
        saved, view = self._read_chunk(stored, dtype, shape_of(box), subject)
        assert isinstance(view, TensorView)
        return ViewPayload(view, saved, subject)

    def _check_empty_chunk(self, name: str) -> None:
        """Check the chunk of a tensor with no elements, which no read would otherwise look at."""
        if (chunk := self._metadata.empty_chunks.get(name)) and chunk.stored and chunk.stored.size:
            dtype = self._tensors[name].dtype
            self._read_chunk(chunk.stored, dtype, chunk.shape, Subject(tensor=name))

    def _payloads_of_unreadable(self, name: str) -> list[Payload] | None:
        subject, dtype = Subject(tensor=name), self._tensors[name].dtype
        chunks = (
            self._read_chunk(c.stored, dtype, c.shape, subject)[0] for c in self._chunks[name]
        )
        return [StoragePayload(one, subject) for saved in chunks for one in saved.storages.values()]

    def _read_chunk(
        self, stored: StorageInfo | None, dtype: DType | str, shape: Shape, subject: Subject
    ) -> tuple[SavedFile, TensorView | Unreadable]:
        """Read a chunk's pickle, and raise unless it agrees with the metadata."""
        saved = self._read_saved(stored, subject)
        assert stored is not None
        with wrap_parse_errors(self._files[stored.file].path, "is malformed", subject):
            tensor = as_tensor(saved.root) if isinstance(saved.root, Inert) else None
            if isinstance(tensor, TensorView) and (tensor.dtype, tensor.shape) == (dtype, shape):
                return saved, tensor
            if isinstance(tensor, Unreadable) and isinstance(dtype, str):
                return saved, tensor
            raise ValueError("its chunk is not of the dtype and shape that the metadata gives")

    def _read_saved(self, stored: StorageInfo | None, subject: Subject) -> SavedFile:
        """Parse the `torch.save` output in a stored range."""
        if stored is None:
            raise subject.error(DataLossError, self._indexes[0].path, "has no place in any file")
        source = self._files[stored.file]
        if stored.is_transformed:
            fault = "cannot be read: it was saved through an extension, such as for compression"
            raise subject.error(UnimplementedError, source.path, fault)
        return read_saved(source, stored.offset, stored.offset + stored.size, subject, self._cache)

    def _can_hold(self, count: int, dtype: DType) -> bool:
        return count * dtype.itemsize <= max(self._data_bytes, MAX_REPEATED_BYTES)
