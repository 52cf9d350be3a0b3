"""Type names that Python code and the kernels' stubs share."""

import os
from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Buffer: TypeAlias = bytes | bytearray | memoryview | Array  # arrays are a typed Buffer from 3.12
Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
