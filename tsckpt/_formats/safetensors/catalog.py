"""The safetensors format, for the tools. It has no checksums.

    file = header size (8 bytes), header, payloads
    header = JSON: {name: {"dtype", "shape", "data_offsets": [start, stop]}, "__metadata__": {...}}

The safetensors library would have to hold a whole tensor, and all of them to write a file.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, DataLossError
from tsckpt._core.selection import Window
from tsckpt._core.slices import Box, checked_shape
from tsckpt._core.sniff import is_lfs_pointer, what_is
from tsckpt._formats.catalog import Payload
from tsckpt._formats.foreign import ForeignCatalog
from tsckpt._formats.safetensors.header import BY_SPELLING, METADATA_KEY, read_json
from tsckpt._kernels._entry import Entry
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import Source
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import Work


class _Unchecked(NamedTuple):
    byte_range: ByteRange

    def read(self, window: Window, verify: bool) -> Work:
        return self.byte_range.read(window, verify=False)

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
            self.metadata.update(header.pop(METADATA_KEY, None) or {})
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
        dtype = BY_SPELLING.get(fields["dtype"])
        if not isinstance(start + stop, int) or stop < start:
            raise ValueError(f"tensor {name!r} has the offsets {start} and {stop}")
        if dtype is None:
            self._unknown_dtypes[name] = fields["dtype"]
        elif stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"tensor {name!r} has {stop - start} bytes for the shape {shape}")
        return Entry(dtype.code if dtype else 0, shape, shard, base + start, stop - start)

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        entry, subject = self.entries[name], self.subject(name, number)
        return _Unchecked(
            ByteRange(self.sources[entry.shard], entry.offset, entry.size, 0, subject)
        )
