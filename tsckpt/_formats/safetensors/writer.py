"""Writes safetensors files. The safetensors library would need all tensors in memory at once."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._formats.export import ExportWriter
from tsckpt._formats.joining import BufferedTensor
from tsckpt._formats.safetensors import float4, metadata
from tsckpt._formats.safetensors.header import DTYPE_NAMES, FLOAT4, METADATA_KEY, SIZE_BYTES, Label
from tsckpt._formats.shard_sets.index import encode_shard_index
from tsckpt._formats.spool import as_streams
from tsckpt._formats.writer import WriteResult, check_shard_count
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._storage.staging.base import UploadTarget
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import SMALL_BYTES
from tsckpt._values.tree_spec import Branch


class ShardIndex(NamedTuple):
    """What the `.index.json` of a set of shards is made from."""

    shard_of: dict[str, int]  # by tensor name
    total_size: int

    def encode(self, file_names: list[str]) -> bytes:
        return encode_shard_index(
            {t: file_names[n] for t, n in self.shard_of.items()}, self.total_size
        )


class SafetensorsWriter(ExportWriter):
    """Buffers every tensor until `finish`, since a file's header comes first and lists them all."""

    _is_one_file = True

    def max_unprepared_bytes(self, dtype: DType) -> int:
        return SMALL_BYTES if dtype.name in DTYPE_NAMES and dtype is not FLOAT4 else -1

    def _check(self, item: WriteItem) -> None:
        if item.dtype.name not in DTYPE_NAMES:
            raise UnimplementedError(f"safetensors cannot hold the dtype {item.dtype.name}")
        if item.dtype is FLOAT4 and math.prod(item.shape) % 2:
            raise UnimplementedError(f"safetensors cannot hold an odd number of {FLOAT4.name}")
        if item.name.decode() == METADATA_KEY:
            raise UnimplementedError("safetensors reserves that name")

    def _write_item(self, item: WriteItem) -> None:
        self._buffer.add(item)

    def finish(self, tree_spec: Branch | None) -> WriteResult:
        shards = list(self._shards())
        check_shard_count(len(shards))
        self._is_one_file = len(shards) == 1
        output, staged = self._new_output(), []
        for number, tensors in enumerate(shards):
            if number:
                output.switch_file(self._new_file())
            self._write_file(output, tensors, None if number else tree_spec)
            staged.append(output.file.path)
        output.finish()
        shard_of = {tensor.name.decode(): n for n, some in enumerate(shards) for tensor in some}
        return WriteResult(tuple(staged), ShardIndex(shard_of, sum(map(_size, self._buffer))))

    def _upload_targets(self) -> list[UploadTarget]:
        return super()._upload_targets() if self._is_one_file else []

    def _shards(self) -> Iterator[list[BufferedTensor]]:
        """Divide the tensors into shards, in order. One that is over the limit has its own."""
        tensors: list[BufferedTensor] = []
        limit, size = self._options.max_shard_bytes or math.inf, 0
        for tensor in self._buffer:
            if tensors and size + _size(tensor) > limit:
                yield tensors
                tensors, size = [], 0
            tensors.append(tensor)
            size += _size(tensor)
        yield tensors

    def _write_file(
        self, output: Output, tensors: list[BufferedTensor], tree_spec: Branch | None
    ) -> None:
        # With the widest elements first, every tensor is aligned.
        tensors = sorted(tensors, key=lambda tensor: (-tensor.dtype.itemsize, tensor.name))
        header = self._header(tensors, tree_spec)
        output.write(len(header).to_bytes(SIZE_BYTES, "little") + header)
        streams = as_streams(tensor.content() for tensor in tensors)
        for tensor, elements in zip(tensors, streams, strict=True):
            stream = float4.packed(elements) if tensor.dtype is FLOAT4 else elements
            if elements.size < SMALL_BYTES:
                output.stream(stream)
            else:
                output.queue(stream)

    def _header(self, tensors: list[BufferedTensor], tree_spec: Branch | None) -> bytes:
        strings = metadata.encode(self._options.metadata or {}, tree_spec)
        fields: dict[str, Any] = {METADATA_KEY: strings}
        start, opaque = 0, self._options.opaque_labels or {}
        for tensor in tensors:
            name, stop = tensor.name.decode(), start + _size(tensor)
            dtype, shape = opaque.get(name) or Label(DTYPE_NAMES[tensor.dtype.name], tensor.shape)
            fields[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
            start = stop
        header = json.dumps(fields, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        if len(header) > MAX_JSON_BYTES:
            raise UnimplementedError(
                f"safetensors allows {MAX_JSON_BYTES:,} bytes for its list of tensors, the "
                f"metadata and the values that are no tensors, and those take {len(header):,}",
                path=self._prefix,
            )
        return header


def _size(tensor: BufferedTensor) -> int:
    return tensor.nbytes // 2 if tensor.dtype is FLOAT4 else tensor.nbytes
