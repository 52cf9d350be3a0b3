"""Reads an array in an .npz. It can be checked, or decompressed, only from its start to its end."""

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.selection import Region
from tsckpt._formats.archive.unpacked import Unpacked
from tsckpt._formats.npz.arrays import Npy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload, Work

_HELD_BYTES = 4 << 20


class NpyPayload(Payload):
    """A whole read takes one pass. So does the first part, which later ones need not repeat."""

    def __init__(self, npy: Npy, dtype: DType, unpacked: Unpacked) -> None:
        self._npy, self._member, self._dtype, self._unpacked = npy, npy.member, dtype, unpacked
        self._swap_unit = 1 if npy.dtype.isnative else dtype.swap_unit
        self._is_checked = False

    def read(self, region: Region, verify: bool) -> Work:
        member = self._member
        is_held = member.is_compressed and member.size <= _HELD_BYTES and not region.is_whole
        if is_held or self._dtype is STRING:
            return self._read_from_memory(region)
        if self._npy.is_fortran:
            region = region.transposed()
        if region.is_whole and (verify or member.is_compressed):
            return self._read_in_one_pass(region)
        return self._read_in_place(region, verify)

    def verify(self) -> Work:
        return (0 for _ in self._member.segments(self._npy.subject))

    def plain_bytes(self) -> ByteRange | None:
        is_rearranged = self._npy.is_fortran or self._swap_unit > 1 or self._dtype is STRING
        if self._member.is_compressed or is_rearranged:
            return None
        return self._member.in_file(self._npy.subject)

    def stored_order(self, rank: int) -> list[int]:
        return list(range(rank))[:: -1 if self._npy.is_fortran else 1]

    def _read_from_memory(self, region: Region) -> Work:
        cache, key = self._unpacked.in_memory, self._npy.subject
        if (array := cache.get(key)) is None:
            array = self._npy.array()
            if not region.is_whole:
                cache.put(key, array, self._member.size)
        region.out[...] = region.pick(array)
        yield region.out.nbytes

    def _read_in_one_pass(self, region: Region) -> Work:
        scatter, position = _copy.Scatter(region.out, region.shape, region.ranges), 0
        for data in self._member.segments(self._npy.subject):
            if self._swap_unit > 1:
                data = np.frombuffer(data, f"u{self._swap_unit}").byteswap().tobytes()
            yield scatter.fill(data, position)
            position += len(data)

    def _read_in_place(self, region: Region, verify: bool) -> Work:
        if self._member.is_compressed:
            elements = self._unpacked.spooled(self._member, self._npy.subject)
        else:
            if verify and not self._is_checked:
                yield from self.verify()
                self._is_checked = True
            elements = self._member.in_file(self._npy.subject)
        yield elements.copy_to(region, self._swap_unit)
