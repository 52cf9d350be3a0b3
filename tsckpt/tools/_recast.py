"""Changes the type of float tensors as they pass through."""

from typing import Any

import numpy as np

from tsckpt._api.reader import Checkpoint
from tsckpt._core import casts, dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import whole_box
from tsckpt._core.types import Array
from tsckpt._transfer.workers import Meter
from tsckpt._values.lazy import Lazy
from tsckpt.tools._reading import dtype_of, portions, read_box


def float_type(spec: Any) -> DType:
    if not (dtype := dtypes.resolve(spec)).is_float:
        raise InvalidArgumentError(f"only floats are cast, and {dtype.name} is no float type")
    return dtype


def recast(tensor: Lazy, target: DType) -> Lazy:
    @np.errstate(all="ignore")
    def make(start: int, stop: int) -> Array:
        return casts.computable(tensor.run(start, stop), tensor.dtype).astype(target.numpy)

    return Lazy(tensor.shape, target, make)


def overflow(source: Checkpoint, name: str, target: DType, meter: Meter) -> str | None:
    """Describes a value of the tensor that would leave the target's range."""
    dtype = dtype_of(source, name)
    for box in portions(whole_box(source[name].shape)):
        portion = read_box(source[name], box)
        numbers = casts.computable(portion, dtype)
        with np.errstate(all="ignore"):
            extremes = np.array([numbers.min(), numbers.max()])
        try:
            casts.cast(
                extremes.astype(portion.dtype)
                if np.isfinite(extremes).all()
                else portion.reshape(-1),
                dtype,
                target,
            )
        except InvalidArgumentError as error:
            return error.reason
        meter.advance(portion.nbytes)
    return None
