from collections.abc import Callable
from typing import Any

from tsckpt._kernels.engine._job import Job, NativeFile
from tsckpt._kernels.types import Array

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
