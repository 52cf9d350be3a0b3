"""Some values must be decoded to be indexed, so those read in part are kept for the next part."""

from collections.abc import Hashable

from tsckpt._core.types import Array

_MAX_BYTES = 32 << 20
_STRING_OVERHEAD_BYTES = 48


class DecodedCache:
    """Forgets everything when it is full. That needs no lock, which `fork` could find held."""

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
