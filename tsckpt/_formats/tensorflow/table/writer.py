"""Writes a sorted table, making each choice as TensorFlow does. reader.py has the layout."""

import struct
from collections.abc import Iterator
from typing import TypeAlias

from tsckpt._formats.tensorflow.table.reader import BLOCK_BYTES, FOOTER_BYTES, MAGIC, RAW, TRAILER
from tsckpt._kernels.encoding import _crc32c
from tsckpt._kernels.encoding._wire import encode_varint
from tsckpt._table import BlockBuilder
from tsckpt._transfer.output import Output
from tsckpt._transfer.stream import Stream

OWN_BLOCK_BYTES = 2 * BLOCK_BYTES  # an entry this large is alone in its block

Value: TypeAlias = bytes | tuple[bytes, Stream]  # a stream comes after a head

_RESTART_INTERVAL = 16
_ONE_RESTART = struct.pack("<II", 0, 1)


def write_table(output: Output, entries: Iterator[tuple[bytes, Value]]) -> None:
    """Takes entries in key order. A value with a stream gets a block to itself.

    TensorFlow would do that only from OWN_BLOCK_BYTES up.
    """
    index = BlockBuilder(1)
    entry = next(entries, None)
    while entry is not None:
        last_key, value = entry
        if isinstance(value, tuple):
            head, stream = value
            sizes = b"".join(map(encode_varint, (0, len(last_key), len(head) + stream.size)))
            place = _write_block(output, sizes + last_key + head, stream, _ONE_RESTART)
            entry = next(entries, None)
        else:
            block = BlockBuilder(_RESTART_INTERVAL)
            entry = block.fill(entry, entries, BLOCK_BYTES)
            last_key, place = block.last_key, _write_block(output, block.finish())
        index.add(_separator(last_key, entry[0]) if entry else _successor(last_key), place)

    places = _write_block(output, BlockBuilder(1).finish()) + _write_block(output, index.finish())
    output.write(places.ljust(FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC)


def _write_block(output: Output, *parts: bytes | Stream) -> bytes:
    """Gives the block's place."""
    offset, crc = output.size, 0
    for part in parts:
        if isinstance(part, Stream):
            crc = _crc32c.combine(crc, output.stream(part), part.size)
        else:
            output.write(part)
            crc = _crc32c.crc32c(part, crc)
    place = encode_varint(offset) + encode_varint(output.size - offset)
    output.write(TRAILER.pack(RAW, _crc32c.mask(_crc32c.crc32c(bytes([RAW]), crc))))
    return place


def _separator(last: bytes, following: bytes) -> bytes:
    """A short key from `last` up to, but not including, `following`."""
    for at, (low, high) in enumerate(zip(last, following, strict=False)):
        if low != high:
            return last[:at] + bytes([low + 1]) if low + 1 < high else last
    return last


def _successor(last: bytes) -> bytes:
    at = len(last) - len(last.lstrip(b"\xff"))
    return last[:at] + bytes([last[at] + 1]) if at < len(last) else last
