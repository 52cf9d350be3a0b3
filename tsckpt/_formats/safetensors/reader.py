"""Reads safetensors files, which have no checksums."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, DataLossError
from tsckpt._core.metadata import Metadata, checked_metadata
from tsckpt._core.slices import Box, checked_shape
from tsckpt._core.sniff import describe_file, is_safetensors, other_kind
from tsckpt._formats.planning import RawPayload
from tsckpt._formats.reader import OpaqueTensor
from tsckpt._formats.safetensors import header, metadata
from tsckpt._formats.safetensors.float4 import Float4Payload
from tsckpt._formats.safetensors.header import (
    BY_DTYPE_NAME,
    FLOAT4,
    Label,
    fits,
    library_rejections,
)
from tsckpt._formats.shard_sets.names import paths_in
from tsckpt._formats.shard_sets.reader import ShardSetReader
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, name_of
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload
from tsckpt._values import tree_spec_json
from tsckpt._values.tree_spec import Branch

_PIECES = "its file has only one rank's pieces; join them with DCP's consolidate_safetensors_files"
_OFFSETS_KEY = "DCP_SHARDING_INFO"
_RANK_FILE = re.compile(r"shard-([0-9]+)-.*\.safetensors")


class SafetensorsReader(ShardSetReader):
    """Reads a file or a shard set. Unlike the library, it reads a part without holding the rest."""

    def read_index(self) -> None:
        self._metadata: Metadata = {}
        self._tree_spec = b""
        self._readable: list[SourceFile] = []
        super().read_index()
        self._use_entry_planner(self.sources, has_crcs=False)

    def read_metadata(self) -> Metadata:
        return checked_metadata(self._metadata)

    def read_tree_spec(self) -> Branch | None:
        """Return the tree spec, or None if there is none that fits the tensors.

        A mismatch is not damage: another program changed the tensors and copied the metadata.
        """
        try:
            return tree_spec_json.decode(self._tree_spec, self.entries) if self._tree_spec else None
        except ValueError:
            return None

    def notes(self) -> list[str]:
        notes = super().notes()
        if self._tree_spec and not self.missing and self.read_tree_spec() is None:
            notes.append("the structure in its metadata does not fit its tensors, and is ignored")
        if _is_rank_file(self.sources[0].path, self._metadata):
            notes.append("it was written by one rank, so it is whole only if the job had no other")
        return notes

    def index_problems(self) -> Iterator[CheckpointError]:
        for source in self._readable:
            try:
                for rejection in library_rejections(header.read_text(source), source.size):
                    reason = f"the safetensors library refuses this file, since {rejection}"
                    yield DataLossError(reason, path=source.path)
            except CheckpointError as error:
                yield error
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                yield DataLossError("its header has changed since it was opened", path=source.path)

    def opaque(self, name: str) -> OpaqueTensor | None:
        if (entry := self.entries[name]).dtype or entry in self._read_errors:
            return None
        label = Label(self._unknown_dtypes[entry], entry.shape)
        if not fits(*label, entry.size):
            return None
        return OpaqueTensor(label, entry.size, RawPayload(self._bytes_of(name)))

    def _payloads_of_unreadable(self, name: str) -> list[Payload] | None:
        if self.entries[name] in self._read_errors:
            return [RawPayload(self._bytes_of(name))]
        return super()._payloads_of_unreadable(name)

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        stored = self._bytes_of(name)
        return Float4Payload(stored) if dtype is FLOAT4 else RawPayload(stored)

    def _bytes_of(self, name: str) -> ByteRange:
        entry = self.entries[name]
        source = self.sources[entry.shard]
        return ByteRange(source, entry.offset, entry.size, None, self.subject(name, 0))

    def _read_entries(self, source: SourceFile, shard: int) -> dict[str, Entry]:
        head = source.checked_head()
        if not is_safetensors(head) and other_kind(head, source.path):
            raise DataLossError(describe_file(head, source.path), path=source.path)
        try:
            fields = header.parse(text := header.read_text(source))
            strings = checked_metadata(fields.pop(header.METADATA_KEY, None))
            end = header.SIZE_BYTES + len(text)
            entries = {name: self._entry(name, shard, end, fields[name]) for name in fields}
            for offset, length in sorted((entry.offset, entry.size) for entry in entries.values()):
                if offset != end:
                    raise ValueError(f"its tensors overlap or leave a gap at byte {end}")
                end += length
        except DataLossError:
            raise
        except (CheckpointError, ValueError, TypeError, LookupError, OverflowError) as error:
            raise DataLossError(
                f"this is not a sound safetensors file: {error!s:.200}", path=source.path
            ) from None
        own, tree_spec = metadata.decode(strings)
        self._metadata |= own
        if not self._readable:  # the first shard has the tree spec
            self.drops_versions = metadata.may_have_dropped_versions(strings)
        self._tree_spec = self._tree_spec or tree_spec
        self._readable.append(source)
        if _holds_pieces(self.fs, source.path, own):
            return {name: self._as_piece(name, entry) for name, entry in entries.items()}
        return entries

    def _as_piece(self, name: str, entry: Entry) -> Entry:
        """Return an entry for one rank's piece. Reading it raises, so it cannot pass as whole."""
        piece = Entry(0, entry.shape, entry.shard, entry.offset, entry.size)
        self._unknown_dtypes[piece] = "piece"
        self._read_errors[piece] = self._unreadable(name, _PIECES)
        return piece

    def _entry(self, name: str, shard: int, base: int, fields: dict[str, Any]) -> Entry:
        """Validate one tensor's header fields. `base` is the offset at which the header ends."""
        shape, (start, stop) = checked_shape(fields["shape"]), fields["data_offsets"]
        if not isinstance(spelling := fields["dtype"], str):
            raise ValueError(f"tensor {name!r} has the dtype {spelling!r}")
        if not isinstance(start + stop, int) or stop < start:
            raise ValueError(f"tensor {name!r} has the offsets {start} and {stop}")
        if (dtype := BY_DTYPE_NAME.get(spelling)) and not fits(spelling, shape, stop - start):
            raise ValueError(f"tensor {name!r} has {stop - start} bytes for the shape {shape}")
        entry = Entry(dtype.code if dtype else 0, shape, shard, base + start, stop - start)
        if dtype is None:
            self._unknown_dtypes[entry] = spelling
        return entry


def _is_rank_file(path: str, metadata: Metadata) -> bool:
    """Return whether DCP's `HuggingFaceStorageWriter(save_distributed=True)` wrote the file.

    Such a file holds one rank's pieces under the whole tensors' names, without their full shapes.
    """
    return _OFFSETS_KEY in metadata and _RANK_FILE.fullmatch(name_of(path)) is not None


def _holds_pieces(fs: ReadableFileSystem, path: str, metadata: Metadata) -> bool:
    """Return whether a rank's file is incomplete, going by its offsets or other ranks' files."""
    if _OFFSETS_KEY not in metadata:
        return False
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if any(any(one["saved_offsets"]) for one in json.loads(metadata[_OFFSETS_KEY]).values()):
            return True
    if not _is_rank_file(path, metadata):
        return False
    matches = (_RANK_FILE.fullmatch(name_of(other)) for other in paths_in(fs, folder_of(path)))
    return len({match[1] for match in matches if match}) > 1
