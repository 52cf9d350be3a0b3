"""Type names for the kernels' stubs."""

from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Buffer: TypeAlias = bytes | bytearray | memoryview | Array  # arrays are a typed Buffer from 3.12
