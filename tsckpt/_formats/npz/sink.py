"""Writes NumPy's .npz, uncompressed, for the tools. Nothing is pickled."""

import io
import zipfile

import numpy as np
from numpy.lib import format as npy

from tsckpt._core.dtypes import STRING, VARIANT
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.limits import MAX_PADDED_STRING_BYTES
from tsckpt._formats.foreign import ForeignSink
from tsckpt._formats.raw import raw_stream
from tsckpt._formats.sink import Item
from tsckpt._formats.tensorflow.strings import lengths_of
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import Scratch

_MAX_MEMBER_NAME_BYTES = 65_535


class NpzSink(ForeignSink):
    def _check(self, item: Item) -> None:
        if b"\0" in item.name or len(item.name + b".npy") > _MAX_MEMBER_NAME_BYTES:
            raise UnimplementedError("a zip archive cannot hold that name")
        if item.dtype is VARIANT or item.dtype.is_from_ml_dtypes:
            raise UnimplementedError(f".npz cannot hold the dtype {item.dtype.name}")
        if item.dtype is STRING:
            strings = item.objects
            if any(string.endswith(b"\0") for string in strings.reshape(-1)):
                raise UnimplementedError(".npz cannot hold a string that ends in a zero byte")
            if strings.size * int(lengths_of(strings).max(initial=0)) > MAX_PADDED_STRING_BYTES:
                raise UnimplementedError(".npz would pad its strings to more than 2 GiB")

    def _write_file(self, output: Output, items: list[Item]) -> None:
        with zipfile.ZipFile(_Appending(output), "w") as archive:
            for item in items:
                info = zipfile.ZipInfo(f"{item.name.decode()}.npy")
                with archive.open(info, "w", force_zip64=True) as member:
                    if item.dtype is STRING:
                        # Flattened, since this cast fails with more than 32 axes.
                        padded = item.objects.reshape(-1).astype(np.bytes_)
                        npy.write_array(member, padded.reshape(item.shape))
                        self._staging.meter.advance(item.array.nbytes)
                        continue
                    descr, scratch = npy.dtype_to_descr(item.dtype.numpy), Scratch()
                    header = {"descr": descr, "fortran_order": False, "shape": item.shape}
                    npy.write_array_header_1_0(member, header)
                    for size, produce in raw_stream(item.array, item.dtype).pieces:
                        member.write(produce(scratch))
                        self._staging.meter.advance(size)


class _Appending(io.RawIOBase):
    """An Output as the file object that zipfile wants."""

    def __init__(self, output: Output) -> None:
        self._output = output

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._output.write(data)
        return len(data)
