from typing import Any

from tsckpt._kernels.engine._job import Job, NativeFile
from tsckpt._kernels.engine._plan import Copy

class Spans:
    size: int
    wanted_size: int
    def __init__(self, copies: list[Copy], verify: bool, chunk_size: int) -> None: ...
    def samples(self, count: int) -> list[int]: ...
    def judge(self) -> list[tuple[Copy, bool, int, int]]: ...

class Reads(Job):
    def add(self, spans: Spans, port: NativeFile, pace: Any) -> None: ...
