from typing import Any

from tsckpt._kernels.engine._job import Job, NativeFile
from tsckpt._kernels.engine._plan import Copy

class Spans:
    size: int
    wanted_size: int
    def __init__(self, copies: list[Copy], verify: bool, chunk_size: int) -> None: ...
    def sample_offsets(self, count: int) -> list[int]: ...
    def find_damage(self) -> list[tuple[Copy, bool, int, int]]: ...

class Reads(Job):
    def add(self, spans: Spans, file: NativeFile, policy: Any) -> None: ...
