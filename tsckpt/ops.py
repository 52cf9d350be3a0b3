"""TensorFlow's checkpoint ops on NumPy arrays, with the arguments of `tf.raw_ops`.

They write the same bytes as TensorFlow. Unlike TensorFlow, they sync their files, replace a
checkpoint atomically, and refuse to save what could not be read back.

A slice spec gives the whole tensor's shape and then a `TensorSlice`: "4 16 2,2:-" is rows 2 and 3
of a 4 x 16 tensor. The empty spec "" means the whole tensor. Paths, names and specs may be str,
bytes or string tensors.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import (
    CheckpointNotFoundError,
    InvalidArgumentError,
    Subject,
    error_context,
)
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Extents, Shape, box_of, parse_shape_and_slice
from tsckpt._core.types import Array
from tsckpt._formats.base import Format
from tsckpt._formats.locate import locate_v1, locate_v2_or_v1
from tsckpt._formats.opening import Locator, open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v1.format import V1
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._formats.tensorflow.v2.merge import MergeInput
from tsckpt._formats.writer import WriteOptions
from tsckpt._kernels.engine._engine import Request
from tsckpt._save.commit import commit
from tsckpt._save.flatten import FlatState
from tsckpt._save.items import VerbatimSlice
from tsckpt._save.write import Destination, write
from tsckpt._storage.connect import absolute, connect
from tsckpt._storage.staging.base import Transaction
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker
from tsckpt._values.keys import to_name

__all__ = [
    "MergeV2Checkpoints",
    "Restore",
    "RestoreSlice",
    "RestoreV2",
    "Save",
    "SaveSlices",
    "SaveV2",
]

_AS_TENSORFLOW_WRITES = WriteOptions(
    allow_gaps=True,
    merge_replicas=False,
    replace_other_formats=False,
    chunk_checksums=False,
    alignment=1,
    split_large_slices=False,
    isolate_tensor_list=False,
)


def Save(filename: Any, tensor_names: Any, data: Sequence[Any], name: str | None = None) -> None:
    """Save whole tensors to one V1 file.

    Args:
        filename: The file to write.
        tensor_names: The name of each tensor.
        data: The tensors, one for each name.
        name: Ignored. TensorFlow's ops take it.

    Raises:
        InvalidArgumentError: The lists differ in length, or a name is repeated.
        UnimplementedError: V1 cannot store a tensor's dtype.

    Example:
        >>> from tsckpt import ops
        >>> ops.Save("model", ["w"], [[1, 2]])
    """
    _save(V1, filename, tensor_names, [""] * len(_vector(tensor_names)), data)


def SaveSlices(
    filename: Any,
    tensor_names: Any,
    shapes_and_slices: Any,
    data: Sequence[Any],
    name: str | None = None,
) -> None:
    """Save tensors, or slices of them, to one V1 file.

    Args:
        filename: The file to write.
        tensor_names: The name of each tensor. Several slices may have the same name.
        shapes_and_slices: For each name a slice spec such as "4 16 2,2:-", or "" for all of it.
        data: The values, one for each name, in the shape of its slice.
        name: Ignored. TensorFlow's ops take it.

    Raises:
        InvalidArgumentError: The lists differ in length, a value does not fit its spec, or slices
            overlap.
        UnimplementedError: V1 cannot store a tensor's dtype.

    Example:
        >>> from tsckpt import ops
        >>> ops.SaveSlices("model", ["w"], ["4 2,2"], [[1, 2]])  # the last 2 of 4 elements
    """
    _save(V1, filename, tensor_names, shapes_and_slices, data)


def SaveV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    tensors: Sequence[Any],
    name: str | None = None,
) -> None:
    """Save tensors, or slices of them, as a V2 checkpoint.

    Args:
        prefix: The prefix of the checkpoint's files.
        tensor_names: The name of each tensor. Several slices may have the same name.
        shape_and_slices: For each name a slice spec such as "4 16 2,2:-", or "" for all of it.
        tensors: The values, one for each name, in the shape of its slice.
        name: Ignored. TensorFlow's ops take it.

    Raises:
        InvalidArgumentError: The lists differ in length, a value does not fit its spec, or slices
            overlap.
        UnimplementedError: V2 cannot store a tensor's dtype.

    Example:
        >>> from tsckpt import ops
        >>> ops.SaveV2("model", ["w", "step"], ["4 2,2", ""], [[1, 2], 7])
    """
    _save(V2, prefix, tensor_names, shape_and_slices, tensors)


def Restore(
    file_pattern: Any, tensor_name: Any, dt: Any, preferred_shard: int = -1, name: str | None = None
) -> Array:
    """Read a whole tensor from V1 files.

    Args:
        file_pattern: A V1 file, or a glob pattern of shards.
        tensor_name: The tensor's name.
        dt: The tensor's dtype. Nothing is cast.
        preferred_shard: Ignored. All shards are opened, so that conflicts between them show.
        name: Ignored. TensorFlow's ops take it.

    Returns:
        A new array.

    Raises:
        NotFoundError: No V1 file matches, or there is no such tensor.
        InvalidArgumentError: `dt` is not the stored dtype, or the tensor is only partly stored.
        DataLossError: A file is damaged.

    Example:
        >>> from tsckpt import ops
        >>> ops.Save("model", ["w"], [[1, 2]])
        >>> ops.Restore("model", "w", "int64")
        array([1, 2])
    """
    return RestoreSlice(file_pattern, tensor_name, "", dt)


def RestoreSlice(
    file_pattern: Any,
    tensor_name: Any,
    shape_and_slice: Any,
    dt: Any,
    preferred_shard: int = -1,
    name: str | None = None,
) -> Array:
    """Read a slice of a tensor from V1 files.

    Args:
        file_pattern: A V1 file, or a glob pattern of shards.
        tensor_name: The tensor's name.
        shape_and_slice: A slice spec such as "4 16 2,2:-", or "" for the whole tensor.
        dt: The tensor's dtype. Nothing is cast.
        preferred_shard: Ignored. All shards are opened, so that conflicts between them show.
        name: Ignored. TensorFlow's ops take it.

    Returns:
        A new array in the shape of the slice.

    Raises:
        NotFoundError: No V1 file matches, or there is no such tensor.
        InvalidArgumentError: The dtype or shape is not the stored one, or the slice has a gap.
        DataLossError: A file is damaged.

    Example:
        >>> from tsckpt import ops
        >>> ops.Save("model", ["w"], [[1, 2, 3]])
        >>> ops.RestoreSlice("model", "w", "3 1,2", "int64")
        array([2, 3])
    """
    with _open(file_pattern, locate_v1) as reader:
        return _restore(reader, [(_text(tensor_name), _text(shape_and_slice), dt)])[0]


def RestoreV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    dtypes: Sequence[Any],
    name: str | None = None,
) -> list[Array]:
    """Read tensors, or slices of them, from a V2 or V1 checkpoint.

    Args:
        prefix: A V2 prefix, a V1 file, or a glob pattern of V1 shards.
        tensor_names: The name of each tensor.
        shape_and_slices: For each name a slice spec such as "4 16 2,2:-", or "" for all of it.
        dtypes: The dtype of each tensor. Nothing is cast.
        name: Ignored. TensorFlow's ops take it.

    Returns:
        A new array for each name.

    Raises:
        NotFoundError: There is no such checkpoint or tensor.
        InvalidArgumentError: The lists differ in length, a dtype or shape is not the stored one, or
            a slice has a gap.
        DataLossError: A file is damaged.

    Example:
        >>> from tsckpt import ops
        >>> ops.SaveV2("model", ["w"], [""], [[1, 2, 3]])
        >>> ops.RestoreV2("model", ["w"], ["3 1,2"], ["int64"])
        [array([2, 3])]
    """
    wanted = list(zip(*_columns(tensor_names, shape_and_slices, dtypes), strict=True))
    with _open(prefix, locate_v2_or_v1) as reader:
        return _restore(reader, wanted)


def MergeV2Checkpoints(
    checkpoint_prefixes: Any,
    destination_prefix: Any,
    delete_old_dirs: bool = True,
    allow_missing_files: bool = False,
    name: str | None = None,
) -> None:
    """Merge V2 checkpoints into one, and remove them. Within one file system no data is copied.

    Args:
        checkpoint_prefixes: The prefixes of the inputs.
        destination_prefix: The prefix of the result, on the same storage.
        delete_old_dirs: Whether to also remove the inputs' folders, if they are left empty.
        allow_missing_files: Whether to skip inputs that do not exist. At least one must exist.
        name: Ignored. TensorFlow's ops take it.

    Raises:
        CheckpointNotFoundError: An input is missing. This error is also an `InvalidArgumentError`.
        InvalidArgumentError: Two inputs have the same tensor or overlapping slices, or an input is
            on other storage.

    Example:
        >>> import tsckpt
        >>> tsckpt.ops.SaveV2("a", ["w"], ["2 0,1"], [[1]])
        >>> tsckpt.ops.SaveV2("b", ["w"], ["2 1,1"], [[2]])
        >>> tsckpt.ops.MergeV2Checkpoints(["a", "b"], "model")
        >>> tsckpt.load("model")
        {'w': array([1, 2])}
    """
    fs, destination = connect(_scalar(destination_prefix))
    prefixes = [connect(absolute(_scalar(prefix)))[1] for prefix in _vector(checkpoint_prefixes)]
    if not all(map(fs.serves, prefixes)):
        raise InvalidArgumentError(
            "it and its inputs must be on the same storage", path=destination
        )
    missing = [prefix for prefix in prefixes if not fs.is_file(files.index_path(prefix))]
    if missing and not allow_missing_files:
        raise _MissingInputError("this input is missing", path=files.index_path(missing[0]))
    if len(missing) == len(prefixes):
        raise _MissingInputError("there is no input to merge", path=destination)
    inputs = [MergeInput(fs, prefix) for prefix in prefixes if prefix not in missing]

    def apply(transaction: Transaction, operations: list[Operation]) -> None:
        for one in inputs:  # its data files are staged by now, and must be those of its index
            one.require_unchanged()
        transaction.apply(operations)

    merged = Destination(fs, destination, V2, _AS_TENSORFLOW_WRITES)
    with merged.staging() as staging:
        commit(staging, merged, [one.result for one in inputs], apply)
    for one in inputs:
        one.remove(with_folder=delete_old_dirs)


class _MissingInputError(CheckpointNotFoundError, InvalidArgumentError):
    """A merge input is missing: NotFound in TensorFlow 1, and InvalidArgument in TensorFlow 2."""


def _save(format: Format, path: Any, names: Any, specs: Any, values: Sequence[Any]) -> None:
    fs, prefix = connect(_scalar(path))
    names, specs, values = _columns(names, specs, values)
    for i in itertools.compress(range(len(specs)), specs):
        values[i] = VerbatimSlice(values[i], *_parse(prefix, names[i], specs[i]))
    destination = Destination(fs, prefix, format, _AS_TENSORFLOW_WRITES)
    with destination.staging() as staging:
        result = write(staging, destination, FlatState(names, values), ProgressTracker())
        commit(staging, destination, [result])


def _open(path: Any, locate: Locator) -> contextlib.closing[FormatReader]:
    return contextlib.closing(
        open_reader(*connect(_scalar(path)), verify=True, threads=None, locate=locate)
    )


def _restore(reader: FormatReader, wanted: list[tuple[str, str, Any]]) -> list[Array]:
    return reader.read(
        [Request(name, _selection(reader, name, spec, dtype)) for name, spec, dtype in wanted]
    )


def _selection(reader: FormatReader, name: str, spec: str, dtype: Any) -> Selection | None:
    """Check a request's dtype and shape, and return its selection, or None for the whole tensor."""
    shape, stored, wanted = reader.entry(name).shape, reader.dtype(name), dtypes.resolve(dtype)
    subject = Subject(tensor=name)
    if stored != wanted and not (stored.kind == "O" and dtype in (object, np.dtype(object))):
        fault = f"is {stored.name}, not {wanted.name}; nothing is cast"
        raise subject.error(InvalidArgumentError, reader.prefix, fault)
    if not spec:
        return None
    parsed = _parse(reader.prefix, name, spec)
    if parsed[0] != shape:
        fault = f"has the shape {shape}, not {parsed[0]}"
        raise subject.error(InvalidArgumentError, reader.prefix, fault)
    box = box_of(parsed[1], shape)
    return Selection.of(box)


def _parse(path: str, name: str, spec: str) -> tuple[Shape, Extents]:
    with error_context(path, name):
        return parse_shape_and_slice(spec)


def _columns(
    names: Any, specs: Any, others: Sequence[Any]
) -> tuple[list[str], list[str], list[Any]]:
    """Return an op's three parallel arguments as lists, and raise unless their lengths match."""
    if not isinstance(others, Iterable) or isinstance(others, str):
        raise InvalidArgumentError(f"expected a list with one item for each name, got {others!r}")
    names, specs, others = _vector(names), _vector(specs), list(others)
    if not len(names) == len(specs) == len(others):
        raise InvalidArgumentError(
            f"got {len(names)} names and {len(specs)} slices for {len(others)} tensors"
        )
    return _texts(names), _texts(specs), others


def _texts(strings: list[Any]) -> list[str]:
    return strings if set(map(type, strings)) == {str} else list(map(_text, strings))


def _vector(strings: Any) -> list[Any]:
    """Return one string, a sequence of them or a string tensor as a flat list."""
    if isinstance(strings, str | bytes | os.PathLike):
        return [strings]
    return np.asarray(strings).ravel().tolist() if hasattr(strings, "__array__") else list(strings)


def _scalar(string: Any) -> Any:
    """Unwrap a tensor of one string, as TensorFlow's ops accept. Return anything else as it is."""
    if isinstance(string, str | bytes) or not hasattr(string, "__array__"):
        return string
    if len(strings := _vector(string)) != 1:
        raise InvalidArgumentError(f"expected one string, got {len(strings)}")
    return strings[0]


def _text(string: Any) -> str:
    return to_name(_scalar(string))
