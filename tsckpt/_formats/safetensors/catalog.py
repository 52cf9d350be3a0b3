"""The safetensors format, for the tools. It has no checksums.

    file = header size (8 bytes), header, payloads
    header = JSON: {name: {"dtype", "shape", "data_offsets": [start, stop]}, "__metadata__": {...}}

The safetensors library would have to hold a whole tensor, and all of them to write a file.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, DataLossError, Subject, UnimplementedError
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._core.selection import Window
from tsckpt._core.slices import Box, checked_shape
from tsckpt._core.sniff import is_lfs_pointer, what_is
from tsckpt._formats.catalog import Payload
from tsckpt._formats.foreign import ForeignCatalog, ForeignSink
from tsckpt._formats.raw import raw_stream
from tsckpt._formats.sink import Item
from tsckpt._kernels._entry import Entry
from tsckpt._storage.local import FileSystem
from tsckpt._storage.source import Source
from tsckpt._storage.staging import Staging
from tsckpt._transfer.extent import Extent
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import Work

_METADATA = "__metadata__"
_SPELLINGS = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {spelling: dtypes.BY_NAME[name] for name, spelling in _SPELLINGS.items()}


def read_json(source: Source, offset: int, size: int) -> dict[str, Any]:
    """Raises ValueError unless it is an object."""
    if size > MAX_JSON_BYTES:
        raise ValueError(f"its header would be over the limit of {MAX_JSON_BYTES} bytes")
    try:
        parsed: dict[str, Any] = json.loads(
            source.read(offset, size, Subject("the header")), object_pairs_hook=_without_repeats
        )
    except RecursionError:
        raise ValueError("its header nests too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError("its header is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("its header has a name twice")
    return unique


class _Unchecked(NamedTuple):
    extent: Extent

    def read(self, window: Window, verify: bool) -> Work:
        return self.extent.read(window, verify=False)

    def verify(self) -> Work:
        return iter(())


class SafetensorsCatalog(ForeignCatalog):
    format = "safetensors"

    def __init__(self, fs: FileSystem, prefix: str, paths: Sequence[str], verify: bool) -> None:
        super().__init__(fs, prefix, paths, verify)
        self.metadata: dict[str, str] = {}

    def _read_entries(self, source: Source, shard: int) -> dict[str, Entry]:
        if len(head := source.head()) < 8 or is_lfs_pointer(head):
            raise DataLossError(what_is(head, source.path), path=source.path)
        size = int.from_bytes(head[:8], "little")
        try:
            header = read_json(source, 8, size)
            self.metadata.update(header.pop(_METADATA, None) or {})
            entries = {name: self._entry(name, shard, 8 + size, header[name]) for name in header}
            end = 8 + size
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
        return entries

    def _entry(self, name: str, shard: int, base: int, fields: dict[str, Any]) -> Entry:
        shape, (start, stop) = checked_shape(fields["shape"]), fields["data_offsets"]
        dtype = _DTYPES.get(fields["dtype"])
        if not isinstance(start + stop, int) or stop < start:
            raise ValueError(f"tensor {name!r} has the offsets {start} and {stop}")
        if dtype is None:
            self._unknown_dtypes[name] = fields["dtype"]
        elif stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"tensor {name!r} has {stop - start} bytes for the shape {shape}")
        return Entry(dtype.code if dtype else 0, shape, shard, base + start, stop - start)

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        entry, subject = self.entries[name], self.subject(name, number)
        return _Unchecked(Extent(self.sources[entry.shard], entry.offset, entry.size, 0, subject))


class SafetensorsSink(ForeignSink):
    def __init__(self, staging: Staging, path: str, metadata: dict[str, str]) -> None:
        super().__init__(staging, path)
        self._metadata = metadata

    def _check(self, item: Item) -> None:
        if item.dtype.name not in _SPELLINGS:
            raise UnimplementedError(f"safetensors cannot hold the dtype {item.dtype.name}")
        if item.name.decode() == _METADATA:
            raise UnimplementedError("safetensors reserves that name")

    def _write_file(self, output: Output, items: list[Item]) -> None:
        items.sort(key=lambda item: (-item.dtype.itemsize, item.name))  # which aligns them all
        header: dict[str, Any] = {_METADATA: self._metadata} if self._metadata else {}
        end = 0
        for name, dtype, shape, _, array in items:
            header[name.decode()] = {
                "dtype": _SPELLINGS[dtype.name],
                "shape": shape,
                "data_offsets": [end, end := end + array.nbytes],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_JSON_BYTES:
            raise UnimplementedError("safetensors cannot list that many tensors", path=self._path)
        output.write(len(text).to_bytes(8, "little") + text)
        for item in items:
            output.stream(raw_stream(item.array, item.dtype))
