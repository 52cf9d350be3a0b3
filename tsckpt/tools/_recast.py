"""Changes the type of float tensors as they pass through."""

from typing import Any

import numpy as np

from tsckpt._core import casts, dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import whole_box
from tsckpt._core.types import Array
from tsckpt._transfer.workers import Meter
from tsckpt._values.lazy import Lazy
from tsckpt.tools._input import Input, blocks


def float_type(spec: Any) -> DType:
    if not (dtype := dtypes.resolve(spec)).is_float:
        raise InvalidArgumentError(f"only floats are cast, and {dtype.name} is no float type")
    return dtype


def recast(tensor: Lazy, target: DType) -> Lazy:
    @np.errstate(all="ignore")
    def make(start: int, stop: int) -> Array:
        return casts.computable(tensor.run(start, stop), tensor.dtype).astype(target.numpy)

    return Lazy(tensor.shape, target, make)


def overflow(source: Input, name: str, target: DType, meter: Meter) -> str | None:
    """Describes a value of the tensor that would leave the target's range."""
    dtype = source.catalog.dtype(name)
    for box in blocks(whole_box(source.entries[name].shape)):
        block = source.read(name, box)
        numbers = casts.computable(block, dtype)
        with np.errstate(all="ignore"):
            extremes = np.array([numbers.min(), numbers.max()])
        try:
            casts.cast(
                extremes.astype(block.dtype) if np.isfinite(extremes).all() else block.reshape(-1),
                dtype,
                target,
            )
        except InvalidArgumentError as error:
            return error.reason
        meter.advance(block.nbytes)
    return None
