"""Writes a V2 checkpoint: each payload as it comes, and the index at the end."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import STRING, VARIANT
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Extents
from tsckpt._formats.raw import raw_stream
from tsckpt._formats.sink import Item, check_shard_count, split
from tsckpt._formats.tensorflow import commit
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.strings import lengths_of
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._formats.tensorflow.v2.strings import write_strings
from tsckpt._formats.tensorflow.v2.variants import write_variants
from tsckpt._kernels import _crc32c, _small
from tsckpt._kernels._entry import Entry
from tsckpt._storage.staging import Staging
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import SMALL_BYTES, STEP_BYTES, Scratch

_ALIGNMENT = 64
_MAX_RANK_TENSORFLOW_JOINS = 8


class V2Sink:
    def __init__(
        self, staging: Staging, prefix: str, max_shard_bytes: int | None, like_tensorflow: bool
    ) -> None:
        self._staging, self._prefix = staging, prefix
        self._max_shard_bytes, self._like_tensorflow = max_shard_bytes, like_tensorflow
        self._scratch = Scratch()
        self._shards: list[Output] = []
        self._entries: dict[bytes, bytes] = {}
        self._sliced: dict[bytes, Entry] = {}
        self._slices: dict[bytes, list[Extents]] = defaultdict(list)

    def prepare(self, item: Item) -> list[Item]:
        if not item.name:
            raise InvalidArgumentError("V2 needs a name that is not empty")
        if item.extents is not None and item.array.shape == item.shape:
            item = item._replace(extents=None)
        can_cut = item.dtype.tensorflow_joins and len(item.shape) <= _MAX_RANK_TENSORFLOW_JOINS
        if self._max_shard_bytes is None or not can_cut:
            return [item]
        check_shard_count(item.array.nbytes // max(self._max_shard_bytes, item.dtype.itemsize))
        return list(split(item, lambda part: part.array.nbytes, self._max_shard_bytes))

    def write(self, item: Item) -> None:
        name, dtype, shape, extents, array = item
        key = name if extents is None else slice_key(name, extents)
        if key in self._entries or key in self._sliced:
            raise InvalidArgumentError("its key in the index is taken already")
        output = self._shard_with_room(item)
        offset, other_fields = output.size, b""
        if dtype is STRING:
            crc = write_strings(output, item.objects)
        elif dtype is VARIANT:
            crc = write_variants(output, [one.to_bytes() for one in item.objects.reshape(-1)])
            self._staging.meter.advance(array.nbytes)
        else:
            crc, chunks = output.stream(raw_stream(array, dtype))
            if chunks and not self._like_tensorflow:
                other_fields = v2_index.encode_chunk_crcs(chunks)
        place = len(self._shards) - 1, offset, output.size - offset
        entry = Entry(dtype.code, array.shape, *place, _crc32c.mask(crc), (), other_fields)
        self._entries[key] = entry.encode()
        if extents is not None:
            self._sliced.setdefault(name, Entry(dtype.code, shape))
            self._slices[name].append(extents)

    def write_small(
        self, tensors: Iterator[tuple[str, Any]], names: set[bytes]
    ) -> tuple[str, Any] | None:
        if not self._shards:
            return next(tensors, None)
        output, limit = self._shards[-1], self._max_shard_bytes
        room = self._scratch.take(
            STEP_BYTES if limit is None else min(max(limit - output.size, 0), STEP_BYTES)
        )
        place = len(self._shards) - 1, output.size
        used, pair = _small.pack(
            tensors, _plain_code, SMALL_BYTES - 1, room, *place, names, self._entries
        )
        output.write(room[:used])
        self._staging.meter.advance(used)
        return pair

    def commit(self) -> None:
        if not self._shards:
            self._shards.append(self._staging.create())
        self._shards[-1].finish()
        for name, entry in self._sliced.items():
            if name in self._entries:
                raise InvalidArgumentError(f"the key {name!r} is both a name and a slice's key")
            entry.slices = tuple(self._slices[name])
            self._entries[name] = entry.encode()
        shards, header = [shard.path for shard in self._shards], v2_index.Header(len(self._shards))
        replace_v1 = not self._like_tensorflow
        commit.publish_v2(self._staging, self._prefix, shards, header, self._entries, replace_v1)

    def _shard_with_room(self, item: Item) -> Output:
        """The output to append to, padded so that a large payload can be mapped aligned."""
        if self._shards:
            output = self._shards[-1]
            is_aligned = item.array.nbytes >= SMALL_BYTES and not self._like_tensorflow
            padding = -output.size % _ALIGNMENT if is_aligned else 0
            limit = self._max_shard_bytes
            if limit is None or not output.size or output.size + padding + _size(item) <= limit:
                output.write(bytes(padding))
                return output
            output.finish()
        check_shard_count(len(self._shards) + 1)
        self._shards.append(self._staging.create())
        return self._shards[-1]


@functools.lru_cache(maxsize=256)
def _plain_code(numpy_dtype: np.dtype[Any]) -> int:
    """0 unless such an array's bytes are its payload."""
    dtype = dtypes.from_numpy(numpy_dtype)
    return dtype.code if dtype and dtype.kind != "O" and numpy_dtype == dtype.numpy else 0


def _size(item: Item) -> int:
    """At least the size of the item's payload."""
    if item.dtype is STRING:
        return int(lengths_of(item.objects).sum()) + 10 * item.array.size + 4
    if item.dtype is VARIANT:
        return sum(len(variant.to_bytes()) + 14 for variant in item.objects.reshape(-1))
    return item.array.nbytes
