"""Reads and writes the payload of a V2 variant tensor.

    element = varint n, n bytes of VariantTensorDataProto, uint32 M

A running CRC covers each element's n (as a uint64), bytes and M. M is that CRC so far, masked.
"""

import numpy as np

from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _crc32c, _wire
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.plan import Payload, Work
from tsckpt._values.variant import Variant


def write_variants(output: Output, encoded: list[bytes]) -> int:
    """Append the payload to `output`, and return its CRC."""
    crc = 0
    for element in encoded:
        masked_crc, crc = _checksums(element, crc)
        for part in _wire.encode_varint(len(element)), element, masked_crc:
            output.write(part)
    return crc


def _checksums(element: bytes, crc: int) -> tuple[bytes, int]:
    """Return the element's M, and the running CRC after it."""
    crc = _crc32c.crc32c(element, _crc32c.crc32c(len(element).to_bytes(8, "little"), crc))
    masked_crc = _crc32c.mask(crc).to_bytes(4, "little")
    return masked_crc, _crc32c.crc32c(masked_crc, crc)


class VariantPayload(Payload):
    """A variant tensor. After a partial read, it holds all encoded elements in memory."""

    def __init__(self, byte_range: ByteRange, count: int) -> None:
        self._range, self._count = byte_range, count
        self._encoded: Array | None = None

    def read(self, region: Region, verify: bool) -> Work:
        encoded = self._split(verify) if self._encoded is None else self._encoded
        self._encoded = None if region.is_whole else encoded
        np.frompyfunc(Variant.from_bytes, 1, 1)(region.pick(encoded), out=region.out)
        yield region.out.nbytes

    def verify(self) -> Work:
        self._split(verify=True)
        yield 0

    def _split(self, verify: bool) -> Array:
        """Read the payload, and return an array of each element's encoded bytes."""
        data = memoryview(self._range.peek(0, self._range.size))
        encoded = np.empty(self._count, object)
        at = crc = 0
        for i in range(self._count):
            try:
                size, start = _wire.decode_varint(data, at)
            except ValueError as error:
                raise self._range.damage(f"has a malformed variant: {error}") from None
            at = start + size + 4
            if at > len(data):
                raise self._range.damage("has a variant that reaches past its end")
            encoded[i] = bytes(data[start : at - 4])
            masked_crc, crc = _checksums(encoded[i], crc)
            if verify and masked_crc != data[at - 4 : at]:
                raise self._range.damage("fails its checksum", start, size)
        if at != len(data) or (verify and crc != self._range.crc):
            raise self._range.damage("fails its checksum")
        return encoded
