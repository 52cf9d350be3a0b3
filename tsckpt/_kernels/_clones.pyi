from tsckpt._kernels._job import Job
from tsckpt._kernels.types import Array

class Clones(Job):
    def add(self, target: Array, source: Array) -> None: ...
