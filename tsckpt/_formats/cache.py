"""Caches values that must be decoded whole, so that reading another part of one is cheap."""

from collections.abc import Hashable

from tsckpt._core.types import Array

_MAX_BYTES = 32 << 20
_STRING_OVERHEAD_BYTES = 48


class DecodedCache:
    """A bounded cache of arrays that drops everything when it is full.

    This policy needs no lock, which a forked process could inherit in the locked state.
    """

    def __init__(self) -> None:
        self._arrays: dict[Hashable, Array] = {}
        self._size = 0

    def get(self, key: Hashable) -> Array | None:
        return self._arrays.get(key)

    def put(self, key: Hashable, array: Array, encoded_size: int) -> None:
        strings = encoded_size + array.size * _STRING_OVERHEAD_BYTES
        size = strings if array.dtype.hasobject else array.nbytes
        if self._size + size > _MAX_BYTES:
            self.clear()
        self._arrays[key] = array
        self._size += size

    def clear(self) -> None:
        self._arrays, self._size = {}, 0
