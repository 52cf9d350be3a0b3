"""Changes the type of float tensors as they pass through."""

from typing import Any

import numpy as np

from tsckpt import _casts, _dtypes
from tsckpt._dtypes import DType
from tsckpt._lazy import Lazy
from tsckpt._slices import whole_box
from tsckpt._storage.workers import Meter
from tsckpt._typing import Array
from tsckpt.errors import InvalidArgumentError
from tsckpt.tools._input import Input, blocks


def float_type(spec: Any) -> DType:
    if not (dtype := _dtypes.resolve(spec)).is_float:
        raise InvalidArgumentError(f"only floats are cast, and {dtype.name} is no float type")
    return dtype


def recast(tensor: Lazy, target: DType) -> Lazy:
    @np.errstate(all="ignore")
    def make(start: int, stop: int) -> Array:
        return _casts.computable(tensor.run(start, stop), tensor.dtype).astype(target.numpy)

    return Lazy(tensor.shape, target, make)


def overflow(source: Input, name: str, target: DType, meter: Meter) -> str | None:
    """Describes a value of the tensor that would leave the target's range."""
    dtype = source.catalog.dtype(name)
    for box in blocks(whole_box(source.entries[name].shape)):
        block = source.read(name, box)
        numbers = _casts.computable(block, dtype)
        with np.errstate(all="ignore"):
            extremes = np.array([numbers.min(), numbers.max()])
        try:
            _casts.cast(
                extremes.astype(block.dtype) if np.isfinite(extremes).all() else block.reshape(-1),
                dtype,
                target,
            )
        except InvalidArgumentError as error:
            return str(error)
        meter.advance(block.nbytes)
    return None
