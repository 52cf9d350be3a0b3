"""Finds the payloads of safetensors files, which have no checksums."""

import math
import os
from typing import Any

from tsckpt._core.errors import CheckpointError, DataLossError
from tsckpt._core.metadata import Metadata, checked_metadata
from tsckpt._core.slices import checked_shape
from tsckpt._core.sniff import is_lfs_pointer, what_is
from tsckpt._formats.flat import FlatCatalog
from tsckpt._formats.safetensors.header import BY_SPELLING, METADATA_KEY, read_json
from tsckpt._kernels._entry import Entry
from tsckpt._storage.paths import folder_of, join
from tsckpt._storage.source import Source


class SafetensorsCatalog(FlatCatalog):
    """Unlike the safetensors library, it can read a part of a tensor without holding the rest."""

    def read_index(self) -> None:
        self._metadata: Metadata = {}
        super().read_index()
        self._entries_point_at_elements(self.sources, has_crcs=False)

    def read_metadata(self) -> Metadata:
        return checked_metadata(self._metadata)

    def _read_entries(self, source: Source, shard: int) -> dict[str, Entry]:
        if not (head := source.head()) or is_lfs_pointer(head):
            raise DataLossError(what_is(head, source.path), path=source.path)
        size = int.from_bytes(head[:8], "little")
        try:
            header = read_json(source, 8, size)
            self._metadata |= checked_metadata(header.pop(METADATA_KEY, None))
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


def listed_shards(source: Source) -> tuple[str, ...]:
    try:
        names = set(map(os.path.basename, read_json(source, 0, source.size)["weight_map"].values()))
        if not names or any("\0" in name for name in names):
            raise ValueError("it names no usable file")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataLossError(f"this is not a list of shards: {error}", path=source.path) from None
    return tuple(join(folder_of(source.path), name) for name in sorted(names))
