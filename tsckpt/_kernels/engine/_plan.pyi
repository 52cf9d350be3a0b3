from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.types import Array

class Request:
    name: str
    selection: Any  # a Selection, or None for the whole tensor
    out: Array | None
    def __init__(self, name: str, selection: Any = None, out: Array | None = None) -> None: ...

class Copy:
    tensor: str | None
    source: Any  # a SourceFile
    offset: int
    size: int
    crc: int | None
    out: Array | None
    stored: Any  # a ByteRange, or None
    region: Any  # a Region, or None
    swap_unit: int
    is_not_finite: bool
    def __init__(self, stored: Any, region: Any, swap_unit: int) -> None: ...
    def round_from(self, first: int) -> None: ...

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

def small_sizes(
    entries: dict[str, Entry], names: Iterable[str], itemsizes: bytes, limit: int
) -> dict[str, int]: ...
def whole_requests(names: Iterable[str]) -> list[Request]: ...
def copies_to_swap(copies: list[Copy]) -> list[Copy]: ...
def group_by_file(copies: list[Copy]) -> list[list[Copy]]: ...
