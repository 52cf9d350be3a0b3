"""Type aliases that all layers share."""

import os
from typing import TypeAlias

from tsckpt._kernels.types import Array, Buffer, NumpyDType

__all__ = ["Array", "Buffer", "NumpyDType", "Path", "Ranks"]

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Ranks: TypeAlias = tuple[int, ...]  # some ranks of a job, in ascending order
