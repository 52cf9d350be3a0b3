from collections.abc import Iterator
from typing import TypeAlias

_Extents: TypeAlias = tuple[tuple[int, int], ...]

class Entry:
    dtype: int
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    masked_crc: int
    slices: tuple[_Extents, ...]
    other_fields: bytes
    def __init__(
        self,
        dtype: int,
        shape: tuple[int, ...],
        shard: int = 0,
        offset: int = 0,
        size: int = 0,
        masked_crc: int = 0,
        slices: tuple[_Extents, ...] = (),
        other_fields: bytes = b"",
    ) -> None: ...
    def encode(self) -> bytes: ...

def decode_entries(messages: tuple[bytes, ...], entries: list[Entry]) -> None: ...
def decode_shape(message: bytes) -> tuple[int, ...]: ...
def decode_slice(message: bytes) -> _Extents: ...
def shape_field(number: int, shape: tuple[int, ...]) -> bytes: ...
def slice_field(number: int, extents: _Extents) -> bytes: ...

class Rows:
    def add(self, key: bytes, entry: Entry) -> int: ...
    def in_key_order(self) -> Iterator[tuple[bytes, bytes]]: ...
