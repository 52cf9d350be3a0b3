from typing import Any

from tsckpt._kernels._job import Job
from tsckpt._kernels._port import Port
from tsckpt._kernels._spans import Spans

class Reads(Job):
    def add(self, spans: Spans, port: Port, pace: Any) -> None: ...
