"""TensorFlow's `CheckpointReader`, and the cache of readers behind `load_variable`."""

import contextlib
from typing import Any

from tsckpt._api.stored import stored_tensor
from tsckpt._core import dtypes
from tsckpt._core.errors import ReplacedFileError, Subject, TensorNotFoundError
from tsckpt._core.types import Path
from tsckpt._formats.locate import locate_v2_or_v1
from tsckpt._formats.opening import open_reader
from tsckpt._storage.connect import absolute, connect
from tsckpt._values.keys import to_name
from tsckpt.compat._tensors import DType, to_tensorflow_value
from tsckpt.compat.errors import InternalError

_MAX_CACHED = 8
_cached: dict[str, "CheckpointReader"] = {}


class CheckpointReader:
    """A reader of one V2 or V1 checkpoint. It keeps its values if the checkpoint is replaced.

    Args:
        filepattern: A V2 prefix, a V1 file, or a glob pattern of V1 shards.

    Raises:
        CheckpointNotFoundError: There is no such checkpoint.
        DataLossError: The index is damaged, or the file is in another format.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.CheckpointReader("run/model").get_tensor("w")
        array([1, 2], dtype=int32)
    """

    def __init__(self, filepattern: Path) -> None:
        self._fs, self._path = connect(filepattern)
        self._reader = open_reader(self._fs, self._path, True, None, locate_v2_or_v1)
        self._entries = self._reader.entries

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        """Return whether the checkpoint has a tensor.

        Args:
            tensor_str: The tensor's name.
        """
        return to_name(tensor_str) in self._entries

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """Read a tensor.

        Args:
            tensor_str: The tensor's name.

        Returns:
            A new array, or for a scalar tensor, a NumPy scalar or bytes.

        Raises:
            TensorNotFoundError: There is no such tensor.
            DataLossError: Its data is damaged.
            InternalError: It is a variant, which only `tsckpt.load` and `tsckpt.open` read.
        """
        tensor = stored_tensor(self._reader, to_name(tensor_str))
        if tensor.dtype_name == "variant":
            reason = "is a variant; use tsckpt.load"
            raise Subject(tensor=tensor.name).error(InternalError, self._path, reason)
        return to_tensorflow_value(tensor.read())

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Return a dict from each tensor's name to its shape, as a list."""
        return {name: list(entry.shape) for name, entry in self._entries.items()}

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        """Return a dict from each tensor's name to its `DType`."""
        by_code = {code: DType(code) for code in {entry.dtype for entry in self._entries.values()}}
        return {name: by_code[entry.dtype] for name, entry in self._entries.items()}

    def debug_string(self) -> bytes:
        """Return bytes with a line for each tensor, such as `w (DT_FLOAT) [3,4]`."""
        lines = []
        for name, entry in self._entries.items():
            slices = f", {len(entry.slices)} slices" if len(entry.slices) > 1 else ""
            shape = ",".join(map(str, entry.shape))
            lines.append(f"{name} ({dtypes.enum_name_of(entry.dtype)}) [{shape}]{slices}\n")
        return "".join(lines).encode("utf-8", "surrogateescape")

    def _is_current(self) -> bool:
        """Return whether the path still leads to the checkpoint that was opened."""
        reader = self._reader
        is_in_place = all(source.is_unchanged() for source in reader.index_sources)
        return is_in_place and locate_v2_or_v1(self._fs, self._path) == reader.location

    def _release_files(self) -> None:
        """Close the files until the next read, so that deleting them frees their disk space.

        Object stores do not need this.
        """
        if self._fs.abilities.rename:
            for source in self._reader.sources:
                source.release()


def read_through_cache(prefix: Path, name: str) -> Any:
    """Read one tensor, reusing the reader of a recent call if its checkpoint is unchanged.

    Without the cache, a loop over all tensors would parse the whole index for each of them.
    """
    path = absolute(prefix)
    reader = _cached.pop(path, None)
    if reader is not None and reader._is_current():
        with contextlib.suppress(ReplacedFileError):
            return _read_and_cache(path, reader, name)
    for oldest in list(_cached)[: 1 - _MAX_CACHED]:
        _cached.pop(oldest, None)
    return _read_and_cache(path, CheckpointReader(path), name)


def _read_and_cache(path: str, reader: CheckpointReader, name: str) -> Any:
    try:
        value = reader.get_tensor(name)  # any other error drops the reader from the cache
    except TensorNotFoundError:
        _cached[path] = reader
        raise
    finally:
        reader._release_files()
    _cached[path] = reader
    return value
