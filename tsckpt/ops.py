"""TensorFlow's checkpoint ops, on NumPy arrays, with the arguments of `tf.raw_ops`.

Their files are byte for byte TensorFlow's. Unlike TensorFlow they sync, replace a checkpoint in one
step, and refuse what could not be read back. `name` is accepted and ignored.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError, Subject, about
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
from tsckpt._kernels.engine._plan import Request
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
    """Saves whole tensors to one V1 file."""
    _save(V1, filename, tensor_names, [""] * len(_vector(tensor_names)), data)


def SaveSlices(
    filename: Any,
    tensor_names: Any,
    shapes_and_slices: Any,
    data: Sequence[Any],
    name: str | None = None,
) -> None:
    """Saves slices such as "4 16 2,2:-", or whole tensors for "", to one V1 file."""
    _save(V1, filename, tensor_names, shapes_and_slices, data)


def SaveV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    tensors: Sequence[Any],
    name: str | None = None,
) -> None:
    """Saves slices such as "4 16 2,2:-", or whole tensors for "", as a V2 checkpoint."""
    _save(V2, prefix, tensor_names, shape_and_slices, tensors)


def Restore(
    file_pattern: Any, tensor_name: Any, dt: Any, preferred_shard: int = -1, name: str | None = None
) -> Array:
    """Reads a whole tensor from the V1 files that match. All are opened, whichever is preferred."""
    return RestoreSlice(file_pattern, tensor_name, "", dt)


def RestoreSlice(
    file_pattern: Any,
    tensor_name: Any,
    shape_and_slice: Any,
    dt: Any,
    preferred_shard: int = -1,
    name: str | None = None,
) -> Array:
    """Reads a slice from the V1 files that match. All are opened, whichever is preferred."""
    with _open(file_pattern, locate_v1) as reader:
        return _restore(reader, [(_text(tensor_name), _text(shape_and_slice), dt)])[0]


def RestoreV2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    dtypes: Sequence[Any],
    name: str | None = None,
) -> list[Array]:
    """Reads slices, or whole tensors for "", from a V1 or V2 checkpoint."""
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
    """Joins V2 checkpoints into one, then removes them. On one file system, no data is copied."""
    fs, destination = connect(_scalar(destination_prefix))
    prefixes = [connect(absolute(_scalar(prefix)))[1] for prefix in _vector(checkpoint_prefixes)]
    if not all(map(fs.reaches, prefixes)):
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
    """TensorFlow 1 calls this NotFound, and TensorFlow 2 InvalidArgument."""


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
    """Checks a request. None stands for the whole tensor."""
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
    with about(path, name):
        return parse_shape_and_slice(spec)


def _columns(
    names: Any, specs: Any, others: Sequence[Any]
) -> tuple[list[str], list[str], list[Any]]:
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
    if isinstance(strings, str | bytes | os.PathLike):
        return [strings]
    return np.asarray(strings).ravel().tolist() if hasattr(strings, "__array__") else list(strings)


def _scalar(string: Any) -> Any:
    """TensorFlow's ops take their strings as tensors too."""
    if isinstance(string, str | bytes) or not hasattr(string, "__array__"):
        return string
    if len(strings := _vector(string)) != 1:
        raise InvalidArgumentError(f"expected one string, got {len(strings)}")
    return strings[0]


def _text(string: Any) -> str:
    return to_name(_scalar(string))
