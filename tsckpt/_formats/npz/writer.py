"""Writes NumPy's .npz, uncompressed. Nothing is pickled."""

import functools
import io
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tsckpt._core.dtypes import STRING, VARIANT, DType
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.limits import MAX_PADDED_STRING_BYTES
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._formats.archive_writer import MAX_NAME_BYTES, ArchiveWriter
from tsckpt._formats.export import ExportWriter
from tsckpt._formats.joining import BufferedTensor
from tsckpt._formats.spool import as_streams
from tsckpt._formats.writer import WriteResult
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._transfer.output import Stream, raw_stream
from tsckpt._transfer.workers import SMALL_BYTES
from tsckpt._values.arrays import lengths_of
from tsckpt._values.tree_spec import Branch


class NpzWriter(ExportWriter):
    """Writes a whole tensor as it comes, and buffers one that comes in slices until the end."""

    def max_unprepared_bytes(self, dtype: DType) -> int:
        return -1 if dtype.is_from_ml_dtypes else SMALL_BYTES

    def _check(self, item: WriteItem) -> None:
        if b"\0" in item.name or len(item.name + b".npy") > MAX_NAME_BYTES:
            raise UnimplementedError("a zip archive cannot hold that name")
        if item.dtype is VARIANT or item.dtype.is_from_ml_dtypes:
            raise UnimplementedError(f".npz cannot hold the dtype {item.dtype.name}")
        if item.dtype is STRING:
            if any(string.endswith(b"\0") for string in item.array.reshape(-1)):
                raise UnimplementedError(".npz cannot hold a string that ends in a zero byte")
            longest = int(lengths_of(item.array).max(initial=0))
            if math.prod(item.shape) * longest > MAX_PADDED_STRING_BYTES:
                raise UnimplementedError(".npz would pad its strings to more than 2 GiB")

    def _write_item(self, item: WriteItem) -> None:
        if item.array.shape != item.shape:
            self._buffer.add(item)
        elif item.dtype is STRING:
            self._write_strings(item.name, item.array)
        else:
            self._write_numbers(item, raw_stream(item.array, item.dtype))

    def finish(self, tree_spec: Branch | None) -> WriteResult:
        for tensor in self._buffer:
            if tensor.dtype is STRING:
                self._write_strings(tensor.name, tensor.objects())
            else:
                self._write_numbers(tensor, next(as_streams([tensor.content()])))
        return WriteResult((self._archive.finish(),))

    @functools.cached_property
    def _archive(self) -> ArchiveWriter:
        return ArchiveWriter(self._new_output())

    def _write_strings(self, name: bytes, strings: Array) -> None:
        padded = strings.reshape(-1).astype(np.bytes_)  # the cast fails with more than 32 axes
        stream = Stream(padded.nbytes, padded.view(np.uint8), strings.nbytes)
        self._write_member(name, _header(padded.dtype, strings.shape), stream)

    def _write_numbers(self, tensor: WriteItem | BufferedTensor, stream: Stream) -> None:
        opaque = (self._options.opaque_labels or {}).get(tensor.name.decode())
        self._write_member(tensor.name, opaque or _header(tensor.dtype.numpy, tensor.shape), stream)

    def _write_member(self, name: bytes, header: bytes, elements: Stream) -> None:
        self._archive.add(f"{name.decode()}.npy", Stream.of(header), elements)


@functools.lru_cache(256)
def _header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()
