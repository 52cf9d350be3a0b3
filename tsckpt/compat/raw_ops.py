"""`tf.raw_ops`: the functions of `tsckpt.ops`, with TensorFlow's default dtypes and its tensors.

Python values are converted as by `constant`, and results are `Tensor`s. `tsckpt.ops` describes the
slice specs and the errors.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tsckpt import ops
from tsckpt.compat._tensors import Tensor, as_dtype, to_op_input
from tsckpt.compat._unsupported import unsupported_getattr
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
    """Save whole tensors to one V1 file. It raises as `tsckpt.ops.Save` does.

    Args:
        filename: The file to write.
        tensor_names: The name of each tensor.
        data: The tensors, one for each name.
        name: Ignored. TensorFlow's ops take it.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.Save("model", ["w"], [[1, 2]])
    """
    ops.Save(filename, tensor_names, list(map(to_op_input, data)))


def SaveSlices(
    filename: Any,
    tensor_names: Any,
    shapes_and_slices: Any,
    data: Sequence[Any],
    name: str | None = None,
) -> None:
    """Save slices of tensors to one V1 file. It raises as `tsckpt.ops.SaveSlices` does.

    Args:
        filename: The file to write.
        tensor_names: The name of each tensor.
        shapes_and_slices: For each name a slice spec such as "4 16 2,2:-", or "" for all of it.
        data: The values, one for each name.
        name: Ignored. TensorFlow's ops take it.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveSlices("model", ["w"], ["4 2,2"], [[1, 2]])
    """
    ops.SaveSlices(filename, tensor_names, shapes_and_slices, list(map(to_op_input, data)))


def SaveV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    tensors: Sequence[Any],
    name: str | None = None,
) -> None:
    """Save tensors or slices as a V2 checkpoint. It raises as `tsckpt.ops.SaveV2` does.

    Args:
        prefix: The prefix of the checkpoint's files.
        tensor_names: The name of each tensor.
        shape_and_slices: For each name a slice spec such as "4 16 2,2:-", or "" for all of it.
        tensors: The values, one for each name.
        name: Ignored. TensorFlow's ops take it.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("model", ["w"], [""], [[1, 2]])
    """
    ops.SaveV2(prefix, tensor_names, shape_and_slices, list(map(to_op_input, tensors)))


def Restore(
    file_pattern: Any, tensor_name: Any, dt: Any, preferred_shard: int = -1, name: str | None = None
) -> Tensor:
    """Return a whole `Tensor` from V1 files. It raises as `tsckpt.ops.Restore` does.

    Args:
        file_pattern: A V1 file, or a glob pattern of shards.
        tensor_name: The tensor's name.
        dt: The tensor's dtype.
        preferred_shard: Ignored.
        name: Ignored. TensorFlow's ops take it.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.Save("model", ["w"], [[1, 2]])
        >>> tf.raw_ops.Restore("model", "w", tf.int32).numpy()
        array([1, 2], dtype=int32)
    """
    return RestoreSlice(file_pattern, tensor_name, "", dt)


def RestoreSlice(
    file_pattern: Any,
    tensor_name: Any,
    shape_and_slice: Any,
    dt: Any,
    preferred_shard: int = -1,
    name: str | None = None,
) -> Tensor:
    """Return a slice from V1 files as a `Tensor`. It raises as `tsckpt.ops.RestoreSlice` does.

    Args:
        file_pattern: A V1 file, or a glob pattern of shards.
        tensor_name: The tensor's name.
        shape_and_slice: A slice spec such as "4 16 2,2:-", or "" for the whole tensor.
        dt: The tensor's dtype.
        preferred_shard: Ignored.
        name: Ignored. TensorFlow's ops take it.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.Save("model", ["w"], [[1, 2]])
        >>> tf.raw_ops.RestoreSlice("model", "w", "2 1,1", tf.int32).numpy()
        array([2], dtype=int32)
    """
    dtype = as_dtype(dt)
    return Tensor(ops.RestoreSlice(file_pattern, tensor_name, shape_and_slice, dtype), dtype)


def RestoreV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    dtypes: Sequence[Any],
    name: str | None = None,
) -> list[Tensor]:
    """Return a list of `Tensor`s from a checkpoint. It raises as `tsckpt.ops.RestoreV2` does.

    Args:
        prefix: A V2 prefix, a V1 file, or a glob pattern of V1 shards.
        tensor_names: The name of each tensor.
        shape_and_slices: For each name a slice spec such as "4 16 2,2:-", or "" for all of it.
        dtypes: The dtype of each tensor.
        name: Ignored. TensorFlow's ops take it.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("model", ["w"], [""], [[1, 2]])
        >>> tf.raw_ops.RestoreV2("model", ["w"], [""], [tf.int32])[0].numpy()
        array([1, 2], dtype=int32)
    """
    types = list(map(as_dtype, dtypes))
    return list(map(Tensor, ops.RestoreV2(prefix, tensor_names, shape_and_slices, types), types))


if not TYPE_CHECKING:  # or type checkers would accept any attribute
    __getattr__ = unsupported_getattr("tensorflow.raw_ops")
