"""`tf.raw_ops`: the functions of `tsckpt.ops`, taking and giving tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tsckpt import ops
from tsckpt.compat._absent import refusing
from tsckpt.compat._tensors import Tensor, as_dtype, to_saved
from tsckpt.ops import MergeV2Checkpoints

__all__ = [
    "MergeV2Checkpoints",
    "Restore",
    "RestoreSlice",
    "RestoreV2",
    "Save",
    "SaveSlices",
    "SaveV2",
]


def Save(filename: Any, tensor_names: Any, data: Sequence[Any], name: str | None = None) -> None:
    """Saves whole tensors to one V1 file."""
    ops.Save(filename, tensor_names, list(map(to_saved, data)))


def SaveSlices(
    filename: Any,
    tensor_names: Any,
    shapes_and_slices: Any,
    data: Sequence[Any],
    name: str | None = None,
) -> None:
    """Saves slices to one V1 file."""
    ops.SaveSlices(filename, tensor_names, shapes_and_slices, list(map(to_saved, data)))


def SaveV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    tensors: Sequence[Any],
    name: str | None = None,
) -> None:
    """Saves tensors or slices as a V2 checkpoint."""
    ops.SaveV2(prefix, tensor_names, shape_and_slices, list(map(to_saved, tensors)))


def Restore(
    file_pattern: Any, tensor_name: Any, dt: Any, preferred_shard: int = -1, name: str | None = None
) -> Tensor:
    """Reads a whole tensor from V1 files."""
    return RestoreSlice(file_pattern, tensor_name, "", dt)


def RestoreSlice(
    file_pattern: Any,
    tensor_name: Any,
    shape_and_slice: Any,
    dt: Any,
    preferred_shard: int = -1,
    name: str | None = None,
) -> Tensor:
    """Reads a slice from V1 files."""
    dtype = as_dtype(dt)
    return Tensor(ops.RestoreSlice(file_pattern, tensor_name, shape_and_slice, dtype), dtype)


def RestoreV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    dtypes: Sequence[Any],
    name: str | None = None,
) -> list[Tensor]:
    """Reads tensors or slices from a V1 or V2 checkpoint."""
    types = list(map(as_dtype, dtypes))
    return list(map(Tensor, ops.RestoreV2(prefix, tensor_names, shape_and_slices, types), types))


if not TYPE_CHECKING:  # or every name would seem to be here
    __getattr__ = refusing("tensorflow.raw_ops")
