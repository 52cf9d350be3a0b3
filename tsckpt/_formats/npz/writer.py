"""Writes NumPy's .npz, uncompressed. Nothing is pickled."""

import functools
import io
import math
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tsckpt._core.dtypes import STRING, VARIANT, DType
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.limits import MAX_PADDED_STRING_BYTES
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._formats.export import ExportWriter
from tsckpt._formats.joining import BufferedTensor
from tsckpt._formats.spool import as_streams
from tsckpt._formats.writer import WriteResult
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._transfer.output import Output, Stream, raw_stream
from tsckpt._transfer.workers import SMALL_BYTES, Scratch
from tsckpt._values.arrays import lengths_of
from tsckpt._values.tree_spec import Branch

_MAX_MEMBER_NAME_BYTES = 65_535


class NpzWriter(ExportWriter):
    """Writes a whole tensor as it comes, and buffers one that comes in slices until the end."""

    def max_unprepared_bytes(self, dtype: DType) -> int:
        return -1 if dtype.is_from_ml_dtypes else SMALL_BYTES

    def _check(self, item: WriteItem) -> None:
        if b"\0" in item.name or len(item.name + b".npy") > _MAX_MEMBER_NAME_BYTES:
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
        self._archive.close()
        return WriteResult((self._archive.output.finish(),))

    @functools.cached_property
    def _archive(self) -> "_Archive":
        return _Archive(self._new_output())

    def _write_strings(self, name: bytes, strings: Array) -> None:
        padded = strings.reshape(-1).astype(np.bytes_)  # the cast fails with more than 32 axes
        with self._archive.new_member(name) as member:
            npy.write_array(member, padded.reshape(strings.shape))
        self._tracker.advance(strings.nbytes)

    def _write_numbers(self, tensor: WriteItem | BufferedTensor, stream: Stream) -> None:
        """Write one member. `zipfile` checksums and then writes, so it gets unchanging copies."""
        reported, opaque = 0, self._options.opaque_labels or {}
        with self._archive.new_member(tensor.name) as member:
            member.write(opaque.get(tensor.name.decode()) or _header(tensor.dtype, tensor.shape))
            for start in range(0, stream.size, stream.segment_bytes):
                data = self._scratch.take(min(stream.segment_bytes, stream.size - start))
                stream.fill(start, data, self._scratch.second)
                member.write(data)
                done = stream.array_bytes * (start + len(data)) // stream.size
                self._tracker.advance(done - reported)
                reported = done

    @functools.cached_property
    def _scratch(self) -> Scratch:
        return Scratch()


@functools.lru_cache(256)
def _header(dtype: DType, shape: Shape) -> bytes:
    fields = {"descr": npy.dtype_to_descr(dtype.numpy), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


class _Archive(zipfile.ZipFile):
    """A zip archive that is written to an Output."""

    def __init__(self, output: Output) -> None:
        super().__init__(_Appending(output), "w")
        self.output = output

    def new_member(self, name: bytes) -> IO[bytes]:
        return self.open(zipfile.ZipInfo(f"{name.decode()}.npy"), "w", force_zip64=True)

    def __del__(self) -> None:
        """Do nothing. `ZipFile` would write its directory now, to an abandoned file."""


class _Appending(io.RawIOBase):
    """Wraps an `Output` as the file object that `zipfile` needs."""

    def __init__(self, output: Output) -> None:
        self._output = output

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._output.write(data)
        return len(data)
