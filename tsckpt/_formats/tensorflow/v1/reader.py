"""Reads a V1 checkpoint, which is one table or several. A table's keys and values are:

    ""          1 meta {1 tensor* {1 name, 2 Shape, 3 dtype, 4 Slice*}, 2 Version}
    slice key   that slice's value

Each table describes only the slices that it holds.
"""

import functools
import math
from collections.abc import Iterator

from tsckpt._core import dtypes, messages
from tsckpt._core.boxes import volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import (
    AS_SENTENCE,
    REASON_ONLY,
    CheckpointError,
    DataLossError,
    InvalidArgumentError,
    NotACheckpointError,
)
from tsckpt._core.limits import MAX_SNAPPY_EXPANSION
from tsckpt._core.names import decode_name, decode_names
from tsckpt._core.slices import Box, Extents
from tsckpt._core.sniff import describe_file, may_be_damaged_table
from tsckpt._core.types import Array
from tsckpt._formats.cache import DecodedCache
from tsckpt._formats.planning import Decoder
from tsckpt._formats.reader import Location, ReadOptions
from tsckpt._formats.tensorflow import version
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.reader import TensorflowReader
from tsckpt._formats.tensorflow.table import INDEX, Table, is_table, read_value
from tsckpt._formats.tensorflow.v1.values import V1Payload, decode
from tsckpt._kernels.encoding._index import Entry, decode_shape, decode_slice
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.plan import Payload

_ELEMENT_FIELDS = (5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 17)  # TensorProto's packed or string fields


class V1Reader(TensorflowReader):
    """Holds the lists of tensors in memory, and looks each value up when it is read."""

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        super().__init__(fs, location, options)
        self.sources = SourceFile.many(fs, list(location.files))
        self._decoded = DecodedCache()

    def close(self) -> None:
        super().close()
        self._decoded.clear()

    def read_index(self) -> None:
        _require_table(self.sources[0])
        self._tables = [Table(source) for source in self.sources]
        first: dict[bytes, Entry] = {}
        self._table_of: dict[Entry, Table] = {}
        shared: dict[bytes, list[Entry]] = {}  # the entries of the tensors that several tables list
        for table in self._tables:
            for key, entry in self._list_tensors(table, self.verify):
                self._table_of[entry] = table
                if first.setdefault(key, entry) is not entry:
                    shared.setdefault(key, [first[key]]).append(entry)
        self._tables_of_slices = {
            decode_name(key): self._merge_entries(key, shared[key]) for key in shared
        }
        keys = sorted(first)
        self.entries = dict(zip(decode_names(keys), map(first.__getitem__, keys), strict=True))
        self._file_bytes = sum(source.size for source in self.sources)

    def _merge_entries(self, key: bytes, entries: list[Entry]) -> list[Table]:
        """Merge the slices of a tensor's entries into the first, and return each slice's table."""
        first, name = entries[0], decode_name(key)
        owners: dict[Extents, Table] = {}
        for entry in entries:
            table = self._table_of[entry]
            if (first.dtype, first.shape) != (entry.dtype, entry.shape):
                raise DataLossError(
                    "has another dtype or shape here than in an earlier shard; "
                    "are they from different checkpoints?",
                    path=table.source.path,
                    tensor=name,
                    wording=AS_SENTENCE,
                )
            for extents in entry.slices:
                if (other := owners.setdefault(extents, table)) is not table:
                    raise InvalidArgumentError(
                        f"{other.source.path!r} and {table.source.path!r} both hold tensor "
                        f"{name!r}, so they are different checkpoints; choose one",
                        path=self.prefix,
                        tensor=name,
                        wording=REASON_ONLY,
                    )
        tables = [self._table_of[entry] for entry in entries for _ in entry.slices]
        first.slices = tuple(extents for entry in entries for extents in entry.slices)
        return tables

    def _slice_table(self, name: str, number: int) -> Table:
        """Return the table that holds slice `number` of the tensor."""
        tables = self._tables_of_slices.get(name)
        return tables[number] if tables else self._table_of[self.entries[name]]

    def _list_tensors(self, table: Table, verify: bool) -> Iterator[tuple[bytes, Entry]]:
        """Yield the name and entry of each tensor that a table lists."""
        path, value = table.source.path, table.get(b"", INDEX, verify)
        try:
            message = messages.parse("SavedTensorSlices", read_value(value or b"", verify))
            if not message.HasField("meta"):
                raise ValueError("it has no list of tensors, so it may be a renamed V2 index")
            version.check(message.meta.versions, path)
            shape_in, slice_in = (functools.cache(decode_shape), functools.cache(decode_slice))
            for tensor in message.meta.tensor:
                if not (slices := tuple(map(slice_in, tensor.slice[:]))):
                    raise ValueError(f"tensor {decode_name(tensor.name)!r} has no slices")
                yield (tensor.name, Entry(tensor.type, shape_in(tensor.shape), 0, 0, 0, 0, slices))
        except CheckpointError:
            raise
        except ValueError as error:
            raise DataLossError(f"this is not a sound V1 checkpoint: {error}", path=path) from None

    def _check_table(self, table: Table) -> None:
        for _ in self._list_tensors(table, verify=True):
            pass

    def stored_bytes(self, name: str) -> int:
        total = 0
        for number in range(len(self.entries[name].slices)):
            key, subject = self._key(name, number), self.subject(name, number)
            value = self._slice_table(name, number).get(key, subject, self.verify) or b""
            total += len(value) if isinstance(value, bytes) else value.size
        return total

    def file_of(self, name: str, number: int) -> str:
        return self._slice_table(name, number).source.path

    def _key(self, name: str, number: int) -> bytes:
        return slice_key(name.encode("utf-8", "surrogateescape"), self.entries[name].slices[number])

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        if dtype.field not in _ELEMENT_FIELDS:
            raise self._unreadable(name, f"V1 has no encoding for {dtype.name}")
        table, subject = self._slice_table(name, number), self.subject(name, number)
        key = self._key(name, number)
        if not table.can_hold(key, _min_bytes(volume(box), dtype)):
            raise subject.error(DataLossError, table.source.path, "has too few bytes for its shape")
        return V1Payload(table, key, dtype, volume(box), subject, self._decoded)

    def _small_decoder(self) -> Decoder:
        return self._decode_small

    def _decode_small(self, name: str, verify: bool) -> Array | None:
        entry = self.entries[name]
        dtype = dtypes.BY_CODE[entry.dtype]
        value = self._table_of[entry].get(self._key(name, 0), INDEX, verify)
        if type(value) is not bytes or dtype.field not in _ELEMENT_FIELDS:
            return None
        return decode(value, dtype, math.prod(entry.shape))

    def _can_hold(self, count: int, dtype: DType) -> bool:
        return _min_bytes(count, dtype) <= self._file_bytes * MAX_SNAPPY_EXPANSION


def _require_table(source: SourceFile) -> None:
    """Raise `NotACheckpointError` if the file is not a table, not even a damaged one."""
    if source.exists and not may_be_damaged_table(head := source.head()) and not is_table(source):
        raise NotACheckpointError(describe_file(head, source.path), path=source.path)


def _min_bytes(count: int, dtype: DType) -> int:
    """Return the fewest bytes that can encode that many elements."""
    return count * (dtype.itemsize if dtype.is_raw_in_proto else 1)
