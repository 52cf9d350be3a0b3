"""Encodes the table key under which a slice is stored.

    slice key = 00, escaped name, 00 01, rank, then each axis's start and length

The numbers are encoded so that keys sort in numeric order.
"""

import functools

from tsckpt._core.slices import Extents


def slice_key(name: bytes, extents: Extents) -> bytes:
    if 0 in name or 0xFF in name:
        name = b"\x00\xff".join(part.replace(b"\xff", b"\xff\x00") for part in name.split(b"\x00"))
    return b"\x00" + name + _encode_extents(extents)


@functools.lru_cache(256)
def _encode_extents(extents: Extents) -> bytes:
    rank = bytes([1, len(extents)]) if extents else b"\x00"
    numbers = [_encode_ordered(number) for extent in extents for number in extent]
    return b"".join([b"\x00\x01", rank, *numbers])


def _encode_ordered(number: int) -> bytes:
    """Encode a number as big-endian two's complement in n bytes, with the top n bits inverted."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    top_bits = ((1 << size) - 1) << (7 * size)
    return ((number % (1 << 8 * size)) ^ top_bits).to_bytes(size, "big")
