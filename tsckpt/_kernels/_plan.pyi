from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tsckpt._kernels._entry import Entry
from tsckpt._kernels.types import Array, Buffer

class Request:
    name: str
    selection: Any  # a Selection, or None for the whole tensor
    out: Array | None
    def __init__(self, name: str, selection: Any = None, out: Array | None = None) -> None: ...

class Copy:
    tensor: str
    source: Any  # a Source
    offset: int
    size: int
    crc: int | None
    out: Array | None  # in C order
    detail: str  # which of the tensor's slices this is
    chunks: Any  # ChunkCrcs that combine into the CRC, or None
    def __init__(
        self,
        tensor: str,
        source: Any,
        offset: int,
        size: int,
        crc: int | None,
        out: Array | None,
        detail: str,
        chunks: Any,
    ) -> None: ...

class EntryPlanner:
    def __init__(
        self,
        entries: dict[str, Entry],
        sources: Sequence[Any],
        has_crcs: bool,
        itemsizes: bytes,
        dtype_of: Callable[[int], np.dtype[Any]],
    ) -> None: ...
    def plan(
        self, requests: list[Request], arrays: list[Any] | None, copies: list[Copy]
    ) -> list[int]: ...

def whole_requests(names: Iterable[str]) -> list[Request]: ...
def batches(
    copies: list[Copy], max_size: int, segment: int, max_gap: int
) -> list[tuple[int, int, int, list[Copy]]]: ...
def unpack(data: Buffer, offset: int, copies: list[Copy], verify: bool) -> list[Copy]: ...
