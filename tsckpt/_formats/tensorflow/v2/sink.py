"""Writes a V2 checkpoint: each payload as it comes, and the index at the end."""

from collections import defaultdict
from collections.abc import Iterator

from tsckpt._core.dtypes import STRING, VARIANT
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Extents
from tsckpt._formats.raw import raw_stream
from tsckpt._formats.shards import check_shard_count, split
from tsckpt._formats.sink import Sink, WriteOptions
from tsckpt._formats.tensorflow import commit
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.strings import lengths_of
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._formats.tensorflow.v2.strings import write_strings
from tsckpt._formats.tensorflow.v2.variants import write_variants
from tsckpt._kernels import _crc32c
from tsckpt._kernels._entry import Entry
from tsckpt._kernels._item import Item, pack
from tsckpt._storage.staging.base import Staging
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import SMALL_BYTES, Meter

_MAX_RANK_TENSORFLOW_JOINS = 8


class V2Sink(Sink):
    """Appends each payload to the last shard, and holds the index's entries until the commit."""

    def __init__(self, staging: Staging, prefix: str, options: WriteOptions, meter: Meter) -> None:
        super().__init__(staging, prefix, options, meter)
        self._max_shard_bytes = options.max_shard_bytes
        self.max_unprepared_bytes = options.max_shard_bytes or SMALL_BYTES
        self._shards: list[Output] = []
        self._rows = v2_index.Rows([], [])
        self._keys_from_zero: set[bytes] = set()
        self._sliced: dict[bytes, Entry] = {}
        self._slices: dict[bytes, list[Extents]] = defaultdict(list)

    def prepare(self, item: Item) -> list[Item]:
        if not item.name:
            raise InvalidArgumentError("V2 needs a name that is not empty")
        if item.extents is not None and item.array.shape == item.shape:
            item = Item(item.name, item.dtype, item.shape, None, item.array)
        if self._max_shard_bytes is None or not _tensorflow_can_join(item):
            return [item]
        check_shard_count(item.array.nbytes // max(self._max_shard_bytes, item.dtype.itemsize))
        return list(split(item, lambda part: part.array.nbytes, self._max_shard_bytes))

    def _write_batch(self, items: Iterator[Item]) -> Item | None:
        if not self._shards:
            return next(items, None)
        output, shard = self._shards[-1], len(self._shards) - 1
        room = output.room()
        if self._max_shard_bytes is not None:
            room = room[: max(self._max_shard_bytes - output.size, 0)]
        used, item = pack(items, SMALL_BYTES - 1, room, shard, output.size, *self._rows)
        output.advance(used)
        self._meter.advance(used)
        return item

    def _write_item(self, item: Item) -> None:
        name, dtype, extents, array = item.name, item.dtype, item.extents, item.array
        key = name if extents is None else slice_key(name, extents)
        self._claim(key)
        output = self._shard_with_room(item)
        offset, other_fields = output.size, b""
        if dtype is STRING:
            crc = write_strings(output, item.array)
        elif dtype is VARIANT:
            crc = write_variants(output, [one.to_bytes() for one in item.array.reshape(-1)])
            self._meter.advance(array.nbytes)
        else:
            crc, chunks = output.stream(raw_stream(array, dtype))
            if chunks and self._options.chunk_checksums:
                other_fields = v2_index.encode_chunk_crcs(chunks)
        place = len(self._shards) - 1, offset, output.size - offset
        entry = Entry(dtype.code, array.shape, *place, _crc32c.mask(crc), (), other_fields)
        self._rows.add(key, entry)
        if extents is not None:
            if name not in self._sliced:
                self._claim(name)
                self._sliced[name] = Entry(dtype.code, item.shape)
            self._slices[name].append(extents)

    def commit(self) -> None:
        if not self._shards:
            self._shards.append(self._new_output())
        self._shards[-1].finish()
        for name, entry in self._sliced.items():
            entry.slices = tuple(self._slices[name])
            self._rows.add(name, entry)
        shards, header = (
            [shard.file.path for shard in self._shards],
            v2_index.Header(len(self._shards)),
        )
        replace_v1 = self._options.replace_other_formats
        commit.publish_v2(self._staging, self._prefix, shards, header, self._rows, replace_v1)

    def _claim(self, key: bytes) -> None:
        """Names never repeat, but one that begins with 00 can equal the key of a slice."""
        if key.startswith(b"\0"):
            if key in self._keys_from_zero:
                raise InvalidArgumentError("its key in the index is taken already")
            self._keys_from_zero.add(key)

    def _shard_with_room(self, item: Item) -> Output:
        """The output to append to, padded so that a large payload can be mapped aligned."""
        if self._shards:
            output = self._shards[-1]
            is_large = item.array.nbytes >= SMALL_BYTES
            padding = -output.size % self._options.alignment if is_large else 0
            limit = self._max_shard_bytes
            if limit is None or not output.size or output.size + padding + _size(item) <= limit:
                output.write(bytes(padding))
                return output
            output.finish()
        check_shard_count(len(self._shards) + 1)
        self._shards.append(self._new_output())
        return self._shards[-1]


def _tensorflow_can_join(item: Item) -> bool:
    return item.dtype.tensorflow_joins and len(item.shape) <= _MAX_RANK_TENSORFLOW_JOINS


def _size(item: Item) -> int:
    """At least the size of the item's payload."""
    if item.dtype is STRING:
        return int(lengths_of(item.array).sum() + 10 * item.array.size + 4)
    if item.dtype is VARIANT:
        return sum(len(variant.to_bytes()) + 14 for variant in item.array.reshape(-1))
    return int(item.array.nbytes)
