"""TensorFlow's CheckpointReader."""

import contextlib
from typing import Any

from tsckpt._api.stored import stored_tensor
from tsckpt._core import dtypes
from tsckpt._core.errors import AS_SENTENCE, ReplacedFileError, TensorNotFoundError
from tsckpt._core.types import Path
from tsckpt._formats.locate import locate_v2_or_v1
from tsckpt._formats.opening import open_reader
from tsckpt._storage.connect import absolute, connect
from tsckpt._values.keys import to_name
from tsckpt.compat._tensors import DType, as_tensorflow_gives
from tsckpt.compat.errors import InternalError

_MAX_CACHED = 8
_cached: dict[str, "CheckpointReader"] = {}


class CheckpointReader:
    """Reads one checkpoint, and keeps giving its values if it is replaced."""

    def __init__(self, filepattern: Path) -> None:
        self._fs, self._path = connect(filepattern)
        self._reader = open_reader(self._fs, self._path, True, None, locate_v2_or_v1)
        self._entries = self._reader.entries

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        """Whether there is a tensor of that name."""
        return to_name(tensor_str) in self._entries

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """An array, or for a tensor without axes, a NumPy scalar or bytes."""
        tensor = stored_tensor(self._reader, to_name(tensor_str))
        if tensor.dtype_name == "variant":
            raise InternalError(
                "is a variant; use tsckpt.load",
                path=self._path,
                tensor=tensor.name,
                wording=AS_SENTENCE,
            )
        return as_tensorflow_gives(tensor.read())

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Each tensor's shape, by name."""
        return {name: list(entry.shape) for name, entry in self._entries.items()}

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        """Each tensor's `DType`, by name."""
        dtypes = {code: DType(code) for code in {entry.dtype for entry in self._entries.values()}}
        return {name: dtypes[entry.dtype] for name, entry in self._entries.items()}

    def debug_string(self) -> bytes:
        """A line for each tensor, such as `w (DT_FLOAT) [3,4]`."""
        lines = []
        for name, entry in self._entries.items():
            slices = f", {len(entry.slices)} slices" if len(entry.slices) > 1 else ""
            shape = ",".join(map(str, entry.shape))
            lines.append(f"{name} ({dtypes.enum_name_of(entry.dtype)}) [{shape}]{slices}\n")
        return "".join(lines).encode("utf-8", "surrogateescape")

    def _is_current(self) -> bool:
        reader = self._reader
        is_in_place = all(source.is_in_place() for source in reader.index_sources)
        return is_in_place and locate_v2_or_v1(self._fs, self._path) == reader.location

    def _release_files(self) -> None:
        """An open file keeps its disk space after it is deleted. An object of a store does not."""
        if self._fs.abilities.rename:
            for source in self._reader.sources:
                source.release()


def read_through_cache(prefix: Path, name: str) -> Any:
    """Reads one tensor. It caches the last few indexes, so that a loop over tensors is linear."""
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
        value = reader.get_tensor(name)  # after any other failure, the next call starts afresh
    except TensorNotFoundError:
        _cached[path] = reader
        raise
    finally:
        reader._release_files()
    _cached[path] = reader
    return value
