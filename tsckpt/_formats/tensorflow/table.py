"""Reads and writes LevelDB's sorted table, the container of a V1 checkpoint and of a V2 index.

    table   = data blocks, metaindex block, index block, footer
    trailer = after each block: 1 byte of type (raw or Snappy), masked CRC of the block and type
    handle  = varint offset, varint size without the trailer
    footer  = metaindex handle, index handle, zeros up to 40 bytes, magic number

For each data block, the index block maps a separator (a key at or after the block's last) to the
block's handle. Writing makes each choice as TensorFlow does.
"""

import bisect
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tsckpt import _table
from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.limits import MAX_BLOCK_BYTES, MAX_KEY_EXPANSION, MAX_SNAPPY_EXPANSION
from tsckpt._core.sniff import describe_file
from tsckpt._core.types import Buffer
from tsckpt._kernels.encoding import _crc32c, _wire
from tsckpt._kernels.encoding._wire import encode_varint
from tsckpt._storage.source import SourceFile
from tsckpt._table import BlockBuilder
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output, Stream

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_BYTES = 48
TRAILER = struct.Struct("<BI")
RAW, SNAPPY = 0, 1
BLOCK_BYTES = 256 << 10
OWN_BLOCK_BYTES = 2 * BLOCK_BYTES  # an entry this large is alone in its block
INDEX = Subject("the index")

Value: TypeAlias = bytes | tuple[bytes, Stream]  # a large value is a head, followed by a stream

_HEAD_BYTES = BLOCK_BYTES * 2  # holds all that can precede the value that overfills a block
_LARGE_BLOCK_BYTES = BLOCK_BYTES * 4
_FOOTER = Subject("the footer")
_RESTART_INTERVAL = 16
_ONE_RESTART = struct.pack("<II", 0, 1)


class _Handle(NamedTuple):
    """A block's offset and size, without its trailer."""

    offset: int
    size: int


class _Block(NamedTuple):
    """The entries of one block."""

    keys: list[bytes]
    values: Sequence[bytes]
    large_value: ByteRange | None = None  # the last key's value, if it is left in the file


def is_table(source: SourceFile) -> bool:
    """Return whether the file ends with a table's magic number."""
    if not source.exists or source.size < FOOTER_BYTES:
        return False
    return source.read(source.size - len(MAGIC), len(MAGIC), _FOOTER) == MAGIC


def read_value(value: bytes | ByteRange, verify: bool) -> bytes:
    """Return a result of `Table.get` as bytes, reading it if it was left in the file."""
    if isinstance(value, bytes):
        return value
    if value.size > MAX_BLOCK_BYTES:
        raise value.damage(f"is over the limit of {MAX_BLOCK_BYTES} bytes")
    data = bytearray(value.size)
    value.read_into(0, data, verify)
    return bytes(data)


class Table:
    """An open table. It holds its index block in memory, and caches the last data block used."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source
        source.require(0, 0, INDEX)
        if not is_table(source):
            raise DataLossError(describe_file(source.head(), source.path), path=source.path)
        self._separators, self._handles = self._read_index_block()
        self._cached: tuple[tuple[int, bool], _Block] | None = None

    def blocks(self) -> Iterator[tuple[list[bytes], Sequence[bytes]]]:
        """Yield the keys and values of each data block, in order."""
        for number in range(len(self._handles)):
            block = self._whole_block(self._handles[number], INDEX)
            self._check_order(number, block.keys)
            yield block.keys, block.values

    def get(self, key: bytes, subject: Subject, verify: bool = True) -> bytes | ByteRange | None:
        """Return the value for a key, or None.

        A large value is returned as a byte range, which is verified when it is read.
        """
        number = bisect.bisect_left(self._separators, key)
        if number == len(self._handles):
            return None
        cached = self._cached
        if cached is None or cached[0] != (number, verify):
            block = self._block(self._handles[number], subject, verify)
            cached = self._cached = (number, verify), block
        keys, values, large_value = cached[1]
        if large_value and key == keys[-1]:
            return large_value.with_subject(subject)
        if large_value and verify:
            large_value.check()  # one checksum covers it and its neighbours
        position = bisect.bisect_left(keys, key)
        return values[position] if keys[position : position + 1] == [key] else None

    def can_hold(self, key: bytes, size: int) -> bool:
        """Return whether the block for that key is large enough for a value of that size."""
        number = bisect.bisect_left(self._separators, key)
        if number == len(self._handles):
            return not size
        offset, stored = self._handles[number]
        if size <= stored:
            return True
        is_snappy = self.source.read(offset + stored, 1, INDEX)[0] == SNAPPY
        return is_snappy and size <= stored * MAX_SNAPPY_EXPANSION

    def forget(self) -> None:
        """Drop the cached block, so that the next `get` reads the file."""
        self._cached = None

    def fingerprint(self) -> int:
        """Return a CRC over all data blocks' trailers, which changes with the table's contents."""
        crc = 0
        for offset, size in self._handles:
            crc = _crc32c.crc32c(self.source.read(offset + size, TRAILER.size, INDEX), crc)
        return crc

    def _read_index_block(self) -> tuple[list[bytes], list[_Handle]]:
        """Return the separator and the handle of each data block."""
        at, size = self.source.size - FOOTER_BYTES, FOOTER_BYTES
        try:
            footer = self.source.read(at, size, _FOOTER)
            at, size = index = _decode_handle(footer, _decode_handle(footer, 0)[1])[0]
            separators, values, _ = self._whole_block(index, INDEX)
            handles = [_decode_handle(value, 0)[0] for value in values]
        except DataLossError:
            raise
        except ValueError as error:
            raise self.source.damage(INDEX, f"is malformed: {error}", at, size) from None
        end = 0
        for handle in [*handles, index]:
            if handle.offset < end:
                raise self.source.damage(INDEX, "lists blocks that overlap", at, size)
            end = handle.offset + handle.size + TRAILER.size
        return separators, handles

    def _check_order(self, number: int, keys: list[bytes]) -> None:
        """Raise unless a block's keys lie between its neighbouring separators."""
        too_low = keys and number and keys[0] <= self._separators[number - 1]
        if too_low or (keys and keys[-1] > self._separators[number]):
            raise self.source.damage(INDEX, "has keys out of order", *self._handles[number])

    def _block(self, handle: _Handle, subject: Subject, verify: bool) -> _Block:
        is_large = handle.size >= _LARGE_BLOCK_BYTES
        block = self._large_block(handle, subject, verify) if is_large else None
        return block or self._whole_block(handle, subject, verify)

    def _large_block(self, handle: _Handle, subject: Subject, verify: bool) -> _Block | None:
        """Read a block without its last value. Return None unless that is what makes it large."""
        offset, size = handle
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
        if verify:  # first in bounded memory, so that a damaged block is never loaded whole
            block.check()
        return None

    def _whole_block(self, handle: _Handle, subject: Subject, verify: bool = True) -> _Block:
        offset, size = handle
        self.source.require(offset, size + TRAILER.size, subject)
        try:
            _check_size(size)
            stored = memoryview(self.source.read(offset, size + TRAILER.size, subject))
            kind, masked_crc = TRAILER.unpack(stored[size:])
            if verify and _crc32c.mask(_crc32c.crc32c(stored[: size + 1])) != masked_crc:
                raise self.source.damage(subject, "fails its checksum", offset, size)
            data = _decompress(kind, stored[:size])
            return _Block(*_table.decode_block(data, MAX_KEY_EXPANSION * size))
        except DataLossError:
            raise
        except ValueError as error:
            raise self.source.damage(subject, f"is malformed: {error}", offset, size) from None


def _decode_handle(data: Buffer, position: int) -> tuple[_Handle, int]:
    """Return the handle at that position, and the position after it."""
    offset, position = _wire.decode_varint(data, position)
    size, position = _wire.decode_varint(data, position)
    return _Handle(offset, size), position


def _check_size(size: int) -> None:
    if size > MAX_BLOCK_BYTES:
        raise ValueError(f"a block of {size} bytes is over the limit of {MAX_BLOCK_BYTES}")


def _decompress(kind: int, stored: memoryview) -> Buffer:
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
    """Write entries, which must be in key order. A value with a stream gets its own block.

    TensorFlow does that only for entries of at least `OWN_BLOCK_BYTES`.
    """
    index = BlockBuilder(1)
    entry = next(entries, None)
    while entry is not None:
        last_key, value = entry
        if isinstance(value, tuple):
            head, stream = value
            sizes = b"".join(map(encode_varint, (0, len(last_key), len(head) + stream.size)))
            handle = _write_block(output, sizes + last_key + head, stream, _ONE_RESTART)
            entry = next(entries, None)
        else:
            block = BlockBuilder(_RESTART_INTERVAL)
            entry = block.fill(entry, entries, BLOCK_BYTES)
            last_key, handle = block.last_key, _write_block(output, block.finish())
        index.add(_separator(last_key, entry[0]) if entry else _successor(last_key), handle)

    handles = _write_block(output, BlockBuilder(1).finish()) + _write_block(output, index.finish())
    output.write(handles.ljust(FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC)


def _write_block(output: Output, *parts: bytes | Stream) -> bytes:
    """Write a block and its trailer, and return its encoded handle."""
    offset, crc = output.size, 0
    for part in parts:
        if isinstance(part, Stream):
            crc = _crc32c.combine(crc, output.stream(part), part.size)
        else:
            output.write(part)
            crc = _crc32c.crc32c(part, crc)
    handle = encode_varint(offset) + encode_varint(output.size - offset)
    output.write(TRAILER.pack(RAW, _crc32c.mask(_crc32c.crc32c(bytes([RAW]), crc))))
    return handle


def _separator(last: bytes, following: bytes) -> bytes:
    """Return a short key that is at least `last`, and less than `following`."""
    for at, (low, high) in enumerate(zip(last, following, strict=False)):
        if low != high:
            return last[:at] + bytes([low + 1]) if low + 1 < high else last
    return last


def _successor(last: bytes) -> bytes:
    """Return a short key that is at least `last`."""
    at = len(last) - len(last.lstrip(b"\xff"))
    return last[:at] + bytes([last[at] + 1]) if at < len(last) else last
