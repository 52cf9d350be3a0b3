"""Type names for the kernels' stubs. Only a type checker imports NumPy for them."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    Array: TypeAlias = npt.NDArray[Any]
    NumpyDType: TypeAlias = np.dtype[Any]
else:
    Array = NumpyDType = Any

Buffer: TypeAlias = bytes | bytearray | memoryview | Array  # arrays are a typed Buffer from 3.12
