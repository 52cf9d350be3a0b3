"""Anything with `__array__` or `__dlpack__`, such as JAX's arrays."""

from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.types import Array
from tsckpt._kernels.arrays import _dlpack

_DLPACK_CPU_DEVICES = (1, 3)  # plain and pinned memory
_DLPACK_TYPES_BEYOND_NUMPY = {
    4: "bfloat16",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}


def to_numpy(value: Any) -> Array:
    if not hasattr(value, "__array__"):
        return _from_dlpack(value)
    try:
        return np.asarray(value)
    except TypeError:  # PyTorch's answer for the dtypes that NumPy lacks
        if not hasattr(value, "__dlpack__"):
            raise
        return _from_dlpack(value)


class _Exported:
    """Offers NumPy a DLPack capsule that has been taken already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def _from_dlpack(value: Any) -> Array:
    if value.__dlpack_device__()[0] not in _DLPACK_CPU_DEVICES:
        raise ValueError("it is not in CPU memory; move it there first")
    capsule = value.__dlpack__()
    name = _DLPACK_TYPES_BEYOND_NUMPY.get(_dlpack.type_code(capsule))
    if name:
        _dlpack.relabel_as_unsigned(capsule)
    array = np.from_dlpack(_Exported(capsule))
    return array.view(dtypes.BY_NAME[name].numpy) if name else array
