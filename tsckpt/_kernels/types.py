"""Type aliases for the kernels' stubs."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
NumpyDType: TypeAlias = np.dtype[Any]
Buffer: TypeAlias = bytes | bytearray | memoryview | Array  # NumPy types Buffer only from 3.12
