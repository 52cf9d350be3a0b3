"""Writes a safetensors file. Its header comes first, so all tensors wait for the commit."""

import json
from typing import Any

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._formats.export import ExportSink
from tsckpt._formats.joining import Kept
from tsckpt._formats.safetensors.header import METADATA_KEY, SPELLINGS
from tsckpt._formats.spool import as_streams
from tsckpt._kernels._item import Item
from tsckpt._transfer.workers import SMALL_BYTES


class SafetensorsSink(ExportSink):
    """The safetensors library would have to hold all tensors in memory."""

    def max_unprepared_bytes(self, dtype: DType) -> int:
        return SMALL_BYTES if dtype.name in SPELLINGS else -1

    def _check(self, item: Item) -> None:
        if item.dtype.name not in SPELLINGS:
            raise UnimplementedError(f"safetensors cannot hold the dtype {item.dtype.name}")
        if item.name.decode() == METADATA_KEY:
            raise UnimplementedError("safetensors reserves that name")

    def _write_item(self, item: Item) -> None:
        self._keeper.add(item)

    def _finish_file(self) -> str:
        # With the widest elements first, every tensor is aligned.
        tensors = sorted(self._keeper, key=lambda tensor: (-tensor.dtype.itemsize, tensor.name))
        header = self._header(tensors)
        output = self._new_output()
        output.write(len(header).to_bytes(8, "little") + header)
        for stream in as_streams(tensor.content() for tensor in tensors):
            if stream.size < SMALL_BYTES:
                output.stream(stream)
            else:
                output.queue(stream)
        return output.finish()

    def _header(self, tensors: list[Kept]) -> bytes:
        metadata = self._options.metadata
        fields: dict[str, Any] = {METADATA_KEY: metadata} if metadata else {}
        start = 0
        for tensor in tensors:
            fields[tensor.name.decode()] = {
                "dtype": SPELLINGS[tensor.dtype.name],
                "shape": tensor.shape,
                "data_offsets": [start, start + tensor.nbytes],
            }
            start += tensor.nbytes
        header = json.dumps(fields, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        if len(header) > MAX_JSON_BYTES:
            raise UnimplementedError("safetensors cannot list that many tensors", path=self._prefix)
        return header
