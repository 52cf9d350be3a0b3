from collections.abc import Callable
from typing import Any

from tsckpt._kernels._job import Job
from tsckpt._kernels._port import Port
from tsckpt._kernels.types import Array

class Writes(Job):
    def __init__(self, segment_bytes: int, chunk_size: int) -> None: ...
    def add(
        self,
        parts: list[tuple[Any, Array | None]],
        offset: int,
        port: Port,
        direct_port: Port | None,
        write_back: Callable[[int], None] | None,
        write_back_bytes: int,
    ) -> None: ...
