"""Writes a V1 checkpoint. v1_reader.py has the layout.

A table needs the list of its tensors first and its keys in order, so nothing can be written until
all tensors are known. Until then arrays are borrowed where that is safe, and otherwise spooled.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.errors import InvalidArgumentError, Subject, UnimplementedError
from tsckpt._core.slices import Extents, Shape, whole_extents
from tsckpt._formats.sink import Item, check_shard_count, split
from tsckpt._formats.tensorflow import commit, version
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.strings import lengths_of
from tsckpt._formats.tensorflow.table.writer import OWN_BLOCK_BYTES, write_table
from tsckpt._formats.tensorflow.v1 import values as v1_values
from tsckpt._kernels import _entry
from tsckpt._kernels._wire import delimited, encode_varint
from tsckpt._storage.staging import Staging
from tsckpt._transfer.output import Output, Stream

MAX_SLICE_BYTES = 2**31 - 1024  # TensorFlow's bound on a value's label and worst-case elements
_MAX_EXTENT_BYTES = 24


class _Slice(NamedTuple):
    name: bytes
    dtype: DType
    shape: Shape
    extents: Extents
    elements: Callable[[], Stream]


class V1Sink:
    def __init__(
        self,
        staging: Staging,
        prefix: str,
        max_shard_bytes: int | None,
        like_tensorflow: bool,
        borrow: bool,
    ) -> None:
        self._staging, self._prefix, self._borrow = staging, prefix, borrow
        self._max_shard_bytes, self._like_tensorflow = max_shard_bytes, like_tensorflow
        self._shards: list[dict[bytes, _Slice]] = [{}]
        self._last_shard_cost = 0
        self._spool: Output | None = None

    def prepare(self, item: Item) -> list[Item]:
        if not item.dtype.v1_cost:
            raise UnimplementedError(f"V1 cannot hold {item.dtype.name}; use V2")
        try:
            item.name.decode()
        except UnicodeDecodeError:
            raise InvalidArgumentError("V1 needs a name that is valid UTF-8") from None
        items = [item]
        if not self._like_tensorflow:
            limit = MAX_SLICE_BYTES - len(item.name) - _MAX_EXTENT_BYTES * (len(item.shape) + 1)
            limit = min(limit, self._max_shard_bytes or limit)
            check_shard_count(
                item.array.size * item.dtype.v1_cost // max(limit, item.dtype.v1_cost)
            )
            items = list(split(item, _worst_cost, limit))
        for part in items:
            label = v1_values.label(part.name, part.extents or whole_extents(part.shape))
            if len(label) + _worst_cost(part) > MAX_SLICE_BYTES:
                raise InvalidArgumentError(
                    f"it could take {_worst_cost(part)} bytes, over V1's limit of 2 GiB for a "
                    "slice; save it in smaller slices, or use V2"
                )
        return items

    def write(self, item: Item) -> None:
        name, dtype, shape, extents, _ = item
        extents = extents or whole_extents(shape)
        elements: Callable[[], Stream]
        elements = functools.partial(v1_values.element_stream, item, self._staging.threads)
        if not self._borrow:
            elements = self._spooled(elements())
        if self._max_shard_bytes:
            cost = _worst_cost(item)
            self._last_shard_cost += cost
            if self._shards[-1] and self._last_shard_cost > self._max_shard_bytes:
                check_shard_count(len(self._shards) + 1)
                self._shards.append({})
                self._last_shard_cost = cost
        key = slice_key(name, extents)
        if key in self._shards[-1]:
            raise InvalidArgumentError("that slice is given twice")
        self._shards[-1][key] = _Slice(name, dtype, shape, extents, elements)

    def write_small(
        self, tensors: Iterator[tuple[str, Any]], names: set[bytes]
    ) -> tuple[str, Any] | None:
        return next(tensors, None)

    def commit(self) -> None:
        if self._spool:
            self._spool_source = self._staging.open_spool(self._spool)
        tables = list(map(self._stage_table, self._shards))
        stage_empty = functools.partial(self._stage_table, {})
        commit.publish_v1(
            self._staging, self._prefix, tables, stage_empty, not self._like_tensorflow
        )

    def _stage_table(self, slices: dict[bytes, _Slice]) -> str:
        output = self._staging.create()
        write_table(output, self._entries(slices))
        output.finish()
        return output.path

    def _spooled(self, stream: Stream) -> Callable[[], Stream]:
        self._spool = self._spool or self._staging.create_spool()
        offset, size = self._spool.size, stream.size
        self._spool.stream(stream)
        return lambda: Stream.from_file(
            self._spool_source, offset, size, Subject("the spooled values")
        )

    def _entries(self, slices: dict[bytes, _Slice]) -> Iterator[tuple[bytes, bytes | Stream]]:
        metadata = _metadata(list(slices.values()))
        # In a block of its own, it outlives damage to the first tensors.
        yield b"", metadata if self._like_tensorflow else Stream.of(metadata)
        for key in sorted(slices):
            name, dtype, _, extents, elements = slices[key]
            stream = elements()
            frame = v1_values.frame(v1_values.label(name, extents), dtype, stream.size)
            if len(key) + len(frame) + stream.size >= OWN_BLOCK_BYTES:
                yield key, stream.after(frame)
            else:
                yield key, frame + stream.join()
                self._staging.meter.advance(stream.weight)


def _worst_cost(item: Item) -> int:
    text_bytes = int(lengths_of(item.objects).sum()) if item.dtype is STRING else 0
    return item.array.size * item.dtype.v1_cost + text_bytes


def _metadata(slices: list[_Slice]) -> bytes:
    by_name = defaultdict(list)
    for one in slices:
        by_name[one.name].append(one)
    tensors = []
    for name, group in sorted(by_name.items()):
        fields = [
            v1_values.name_field(name),
            _entry.shape_field(2, group[0].shape),
            b"\x18" + encode_varint(group[0].dtype.code),
            *(_entry.slice_field(4, one.extents) for one in group),
        ]
        tensors.append(delimited(1, b"".join(fields)))
    return delimited(1, b"".join([*tensors, delimited(2, version.CURRENT)]))
