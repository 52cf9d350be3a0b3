from collections.abc import Iterator
from typing import Any, TypeAlias

from tsckpt._kernels.encoding._index import Rows
from tsckpt._kernels.types import Buffer

_Extents: TypeAlias = tuple[tuple[int, int], ...]

class WriteItem:
    name: bytes
    dtype: Any  # a DType
    shape: tuple[int, ...]  # of the whole tensor
    extents: _Extents | None  # None for the whole tensor
    array: Any  # a NumPy array, or a LazyTensor if the dtype is numeric
    is_borrowed: bool
    def __init__(
        self,
        name: bytes,
        dtype: Any,
        shape: tuple[int, ...],
        extents: _Extents | None,
        array: Any,
        is_borrowed: bool,
    ) -> None: ...
    def with_array(self, extents: _Extents | None, array: Any) -> WriteItem: ...

def pack(
    items: Iterator[WriteItem],
    max_size: int,
    room: Buffer,
    shard: int,
    offset: int,
    rows: Rows,
) -> tuple[int, WriteItem | None]: ...
