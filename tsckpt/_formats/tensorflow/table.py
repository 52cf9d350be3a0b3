"""Reads a sorted table: the container of a V1 checkpoint and of a V2 index.

    table   = data blocks, metaindex block, index block, footer
    trailer = after each block: 1 byte of type (raw or Snappy), masked CRC of the block and type
    place   = varint offset, varint size without the trailer
    footer  = metaindex place, index place, zeros up to 40 bytes, magic number

The index block maps a key at or after each data block's last to that block's place.

Writes a sorted table, making each choice as TensorFlow does. reader.py has the layout.
"""

import bisect
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tsckpt import _table
from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.limits import MAX_BLOCK_BYTES, MAX_KEY_EXPANSION, MAX_SNAPPY_EXPANSION
from tsckpt._core.sniff import what_is
from tsckpt._core.types import Buffer
from tsckpt._kernels.encoding import _crc32c, _wire
from tsckpt._kernels.encoding._wire import encode_varint
from tsckpt._storage.source import SourceFile
from tsckpt._table import BlockBuilder
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.stream import Stream

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_BYTES = 48
TRAILER = struct.Struct("<BI")
RAW, SNAPPY = 0, 1
BLOCK_BYTES = 256 << 10
INDEX = Subject("the index")

_HEAD_BYTES = BLOCK_BYTES * 2  # holds all that can precede the value that overfills a block
_LARGE_BLOCK_BYTES = BLOCK_BYTES * 4
_FOOTER = Subject("the footer")
OWN_BLOCK_BYTES = 2 * BLOCK_BYTES  # an entry this large is alone in its block
Value: TypeAlias = bytes | tuple[bytes, Stream]  # a stream comes after a head
_RESTART_INTERVAL = 16
_ONE_RESTART = struct.pack("<II", 0, 1)


class _Place(NamedTuple):
    """Where a block lies, without its trailer."""

    offset: int
    size: int


class _Block(NamedTuple):
    """The entries of one block."""

    keys: list[bytes]
    values: Sequence[bytes]
    large_value: ByteRange | None = None  # of the last key, left in the file


def is_table(source: SourceFile) -> bool:
    if not source.exists or source.size < FOOTER_BYTES:
        return False
    return source.read(source.size - len(MAGIC), len(MAGIC), _FOOTER) == MAGIC


def read_value(value: bytes | ByteRange, verify: bool) -> bytes:
    if isinstance(value, bytes):
        return value
    if value.size > MAX_BLOCK_BYTES:
        raise value.damage(f"is over the limit of {MAX_BLOCK_BYTES} bytes")
    data = bytearray(value.size)
    value.read_into(0, data, verify)
    return bytes(data)


class Table:
    """An open table. It holds its index block, and the data block that was last used."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source
        source.require(0, 0, INDEX)
        if not is_table(source):
            raise DataLossError(what_is(source.head(), source.path), path=source.path)
        self._separators, self._places = self._read_index_block()
        self._latest: tuple[tuple[int, bool], _Block] | None = None

    def blocks(self) -> Iterator[tuple[list[bytes], Sequence[bytes]]]:
        """The keys and values of each block, in order."""
        for number in range(len(self._places)):
            block = self._whole_block(self._places[number], INDEX)
            self._check_order(number, block.keys)
            yield block.keys, block.values

    def get(self, key: bytes, subject: Subject, verify: bool = True) -> bytes | ByteRange | None:
        """The value for a key. A large one is not read, and is checked when it is."""
        number = bisect.bisect_left(self._separators, key)
        if number == len(self._places):
            return None
        latest = self._latest
        if latest is None or latest[0] != (number, verify):
            block = self._block(self._places[number], subject, verify)
            latest = self._latest = (number, verify), block
        keys, values, large_value = latest[1]
        if large_value and key == keys[-1]:
            return large_value.about(subject)
        if large_value and verify:
            large_value.check()  # one checksum covers it and its neighbours
        position = bisect.bisect_left(keys, key)
        return values[position] if keys[position : position + 1] == [key] else None

    def can_hold(self, key: bytes, size: int) -> bool:
        """Whether the block for that key is large enough for a value of that size."""
        number = bisect.bisect_left(self._separators, key)
        if number == len(self._places):
            return not size
        offset, stored = self._places[number]
        if size <= stored:
            return True
        is_snappy = self.source.read(offset + stored, 1, INDEX)[0] == SNAPPY
        return is_snappy and size <= stored * MAX_SNAPPY_EXPANSION

    def forget(self) -> None:
        """Makes the next `get` go to the file."""
        self._latest = None

    def fingerprint(self) -> int:
        """Differs between tables with different contents."""
        crc = 0
        for offset, size in self._places:
            crc = _crc32c.crc32c(self.source.read(offset + size, TRAILER.size, INDEX), crc)
        return crc

    def _read_index_block(self) -> tuple[list[bytes], list[_Place]]:
        at, size = self.source.size - FOOTER_BYTES, FOOTER_BYTES
        try:
            footer = self.source.read(at, size, _FOOTER)
            at, size = index = _decode_place(footer, _decode_place(footer, 0)[1])[0]
            separators, values, _ = self._whole_block(index, INDEX)
            places = [_decode_place(value, 0)[0] for value in values]
        except DataLossError:
            raise
        except ValueError as error:
            raise self.source.damage(INDEX, f"is malformed: {error}", at, size) from None
        end = 0
        for place in [*places, index]:
            if place.offset < end:
                raise self.source.damage(INDEX, "lists blocks that overlap", at, size)
            end = place.offset + place.size + TRAILER.size
        return separators, places

    def _check_order(self, number: int, keys: list[bytes]) -> None:
        too_low = keys and number and keys[0] <= self._separators[number - 1]
        if too_low or (keys and keys[-1] > self._separators[number]):
            raise self.source.damage(INDEX, "has keys out of order", *self._places[number])

    def _block(self, place: _Place, subject: Subject, verify: bool) -> _Block:
        if place.size >= _LARGE_BLOCK_BYTES and (
            block := self._large_block(place, subject, verify)
        ):
            return block
        return self._whole_block(place, subject, verify)

    def _large_block(self, place: _Place, subject: Subject, verify: bool) -> _Block | None:
        """Reads around the last value, if that is what makes the block large."""
        offset, size = place
        end = self.source.read(offset + size - 4, 4 + TRAILER.size, subject)
        kind, masked_crc = TRAILER.unpack(end[4:])
        block = ByteRange(self.source, offset, size + 1, _crc32c.unmask(masked_crc), subject)
        restarts_size = 4 * int.from_bytes(end[:4], "little") + 4
        if kind == RAW and restarts_size < _HEAD_BYTES:
            head = block.peek(0, _HEAD_BYTES)
            try:
                keys, values, start, stop = _table.decode_block_head(
                    head, MAX_KEY_EXPANSION * len(head)
                )
            except ValueError:
                start = stop = 0
            if start < stop == size - restarts_size:
                value = block.between(head[:start], block.peek(stop, restarts_size + 1))
                return _Block(keys, values, value)
        if verify:  # so that mere damage does not get the whole block read into memory
            block.check()
        return None

    def _whole_block(self, place: _Place, subject: Subject, verify: bool = True) -> _Block:
        offset, size = place
        self.source.require(offset, size + TRAILER.size, subject)
        try:
            _check_size(size)
            stored = memoryview(self.source.read(offset, size + TRAILER.size, subject))
            kind, masked_crc = TRAILER.unpack(stored[size:])
            if verify and _crc32c.mask(_crc32c.crc32c(stored[: size + 1])) != masked_crc:
                raise self.source.damage(subject, "fails its checksum", offset, size)
            return _Block(
                *_table.decode_block(_expand(kind, stored[:size]), MAX_KEY_EXPANSION * size)
            )
        except DataLossError:
            raise
        except ValueError as error:
            raise self.source.damage(subject, f"is malformed: {error}", offset, size) from None


def _decode_place(data: Buffer, position: int) -> tuple[_Place, int]:
    offset, position = _wire.decode_varint(data, position)
    size, position = _wire.decode_varint(data, position)
    return _Place(offset, size), position


def _check_size(size: int) -> None:
    if size > MAX_BLOCK_BYTES:
        raise ValueError(f"a block of {size} bytes is over the limit of {MAX_BLOCK_BYTES}")


def _expand(kind: int, stored: memoryview) -> Buffer:
    if kind == RAW:
        return stored
    if kind != SNAPPY:
        raise ValueError(f"a block has the unknown compression type {kind}")
    size, _ = _wire.decode_varint(stored, 0)
    if size > MAX_SNAPPY_EXPANSION * len(stored):
        raise ValueError(f"a Snappy block of {len(stored)} bytes cannot expand to {size}")
    _check_size(size)

    import cramjam  # only TensorFlow 1 wrote Snappy

    expanded = bytearray(size)
    try:
        cramjam.snappy.decompress_raw_into(stored, expanded)
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None
    return expanded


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
