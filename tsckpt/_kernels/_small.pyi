from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tsckpt._kernels._entry import Entry
from tsckpt._kernels.types import Array, Buffer

def pack(
    pairs: Iterator[tuple[str, Any]],
    code_of: Callable[[np.dtype[Any]], int],
    max_size: int,
    out: Buffer,
    shard: int,
    offset: int,
    names: set[bytes],
    entries: dict[bytes, bytes],
) -> tuple[int, tuple[str, Any] | None]: ...
def survey(entries: list[Entry | None], itemsizes: bytes, max_size: int, places: Array) -> None: ...
def unpack(
    data: Buffer,
    offset: int,
    entries: list[Entry | None],
    chosen: list[int],
    dtype_of: Callable[[int], np.dtype[Any]],
    verify: bool,
    arrays: list[Array | None],
) -> None: ...
