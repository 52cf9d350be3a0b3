"""Finds the values of a V1 checkpoint, which is one table or several.

    ""          1 meta {1 tensor* {1 name, 2 Shape, 3 dtype, 4 Slice*}, 2 Version}
    slice key   that slice's value

Each table describes only the slices that it holds.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tsckpt._core import messages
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
from tsckpt._core.names import decode_name
from tsckpt._core.slices import Box, Extents
from tsckpt._core.sniff import may_be_damaged_table, what_is
from tsckpt._formats.cache import DecodedCache
from tsckpt._formats.tensorflow import version
from tsckpt._formats.tensorflow.catalog import TableCatalog
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.table.reader import INDEX, Table, is_table
from tsckpt._formats.tensorflow.v1.values import V1Payload, read_value
from tsckpt._kernels._entry import Entry, decode_shape, decode_slice
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import Source
from tsckpt._transfer.plan import Payload

_FIELDS_OF_PACKED_OR_STRING_VALUES = (5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 17)


class V1Catalog(TableCatalog):
    """Holds the lists of tensors in memory, and looks each value up when it is read."""

    def __init__(self, fs: FileSystem, prefix: str, paths: Sequence[str], verify: bool) -> None:
        super().__init__(prefix, verify)
        self.sources = Source.many(fs, list(paths))
        self._decoded = DecodedCache()

    def close(self) -> None:
        super().close()
        self._decoded.clear()

    def read_index(self) -> None:
        _require_no_mix_up(self.sources[0])
        self._tables = [Table(source) for source in self.sources]
        entries: dict[bytes, Entry] = {}
        slices: dict[bytes, list[Extents]] = defaultdict(list)
        self._holders: dict[str, list[Table]] = defaultdict(list)  # of each slice
        holder_of: dict[tuple[bytes, Extents], Table] = {}
        for table in self._tables:
            for key, entry in self._read_metadata(table, self.verify):
                first = entries.setdefault(key, entry)
                if (first.dtype, first.shape) != (entry.dtype, entry.shape):
                    raise DataLossError(
                        "has another dtype or "
                        "shape here than in an earlier shard; are they from different checkpoints?",
                        path=table.source.path,
                        tensor=decode_name(key),
                        wording=AS_SENTENCE,
                    )
                for extents in entry.slices:
                    other = holder_of.setdefault((key, extents), table)
                    if other is not table:
                        raise InvalidArgumentError(
                            f"{other.source.path!r} and {table.source.path!r} both hold tensor "
                            f"{decode_name(key)!r}, so they are different checkpoints; choose one",
                            path=self.prefix,
                            tensor=decode_name(key),
                            wording=REASON_ONLY,
                        )
                slices[key] += entry.slices
                self._holders[decode_name(key)] += [table] * len(entry.slices)
        for key, entry in entries.items():
            entry.slices = tuple(slices[key])
        self.entries = {decode_name(key): entries[key] for key in sorted(entries)}
        self._file_bytes = sum(source.size for source in self.sources)

    def _read_metadata(self, table: Table, verify: bool) -> Iterator[tuple[bytes, Entry]]:
        path, value = table.source.path, table.get(b"", INDEX, verify)
        try:
            message = messages.parse("SavedTensorSlices", read_value(value or b"", verify))
            if not message.HasField("meta"):
                raise ValueError("it has no list of tensors, so it may be a renamed V2 index")
            version.check(message.meta.versions, path)
            for tensor in message.meta.tensor:
                if not tensor.slice:
                    raise ValueError(f"tensor {decode_name(tensor.name)!r} has no slices")
                shape, slices = decode_shape(tensor.shape), tuple(map(decode_slice, tensor.slice))
                yield tensor.name, Entry(tensor.type, shape, slices=slices)
        except CheckpointError:
            raise
        except ValueError as error:
            raise DataLossError(f"this is not a sound V1 checkpoint: {error}", path=path) from None

    def _check_table(self, table: Table) -> None:
        for _ in self._read_metadata(table, verify=True):
            pass

    def stored_bytes(self, name: str) -> int:
        values = [
            table.get(self._key(name, number), self.subject(name, number), self.verify) or b""
            for number, table in enumerate(self._holders[name])
        ]
        return sum(len(value) if isinstance(value, bytes) else value.size for value in values)

    def file_of(self, name: str, number: int) -> str:
        return self._holders[name][number].source.path

    def _key(self, name: str, number: int) -> bytes:
        return slice_key(name.encode("utf-8", "surrogateescape"), self.entries[name].slices[number])

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        if dtype.field not in _FIELDS_OF_PACKED_OR_STRING_VALUES:
            raise self._unreadable(name, f"V1 has no encoding for {dtype.name}")
        table, subject = self._holders[name][number], self.subject(name, number)
        key = self._key(name, number)
        if not table.can_hold(key, _least_bytes(volume(box), dtype)):
            raise subject.error(DataLossError, table.source.path, "has too few bytes for its shape")
        return V1Payload(table, key, dtype, volume(box), subject, self._decoded)

    def _can_hold(self, count: int, dtype: DType) -> bool:
        return _least_bytes(count, dtype) <= self._file_bytes * MAX_SNAPPY_EXPANSION


def _require_no_mix_up(source: Source) -> None:
    if source.exists and not may_be_damaged_table(head := source.head()) and not is_table(source):
        raise NotACheckpointError(what_is(head, source.path), path=source.path)


def _least_bytes(count: int, dtype: DType) -> int:
    return count * (dtype.itemsize if dtype.is_raw_in_proto else 1)
