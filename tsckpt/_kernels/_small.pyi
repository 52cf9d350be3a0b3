from collections.abc import Callable
from typing import Any

import numpy as np

from tsckpt._kernels._entry import Entry
from tsckpt._kernels.types import Array, Buffer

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
