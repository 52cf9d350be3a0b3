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

class Job:
    segment_count: int
    buffer_bytes: int
    def work(self, scratch: Any, seconds: float) -> bool: ...
    def stop(self) -> None: ...
    def take_progress(self) -> int: ...

class NativeFile:
    def __init__(self, file: object) -> None: ...

class Descriptor:
    number: int
    def __init__(self, number: int, numbers: set[int]) -> None: ...
    def close(self) -> None: ...

class Spans:
    size: int
    wanted_size: int
    def __init__(self, copies: list[Copy], verify: bool, chunk_size: int) -> None: ...
    def sample_offsets(self, count: int) -> list[int]: ...
    def find_damage(self) -> list[tuple[Copy, bool, int, int]]: ...

class Reads(Job):
    def add(self, spans: Spans, file: NativeFile, policy: Any) -> None: ...

class Writes(Job):
    def __init__(self, segment_bytes: int, chunk_size: int) -> None: ...
    def add(
        self,
        parts: list[tuple[Any, Array | None]],
        offset: int,
        buffered: NativeFile,
        direct: NativeFile | None,
        write_back: Callable[[int], None] | None,
        write_back_bytes: int,
    ) -> None: ...

class Clones(Job):
    def add(self, target: Array, source: Array) -> None: ...
