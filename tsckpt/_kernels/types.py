"""Type aliases for the kernels' stubs."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
NumpyDType: TypeAlias = np.dtype[Any]
Buffer: TypeAlias = bytes | bytearray | memoryview | Array  # arrays are a typed Buffer from 3.12
