"""Reads tensors a portion at a time, so that memory does not grow with their size."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tsckpt._api import reader
from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._api.stored import StoredTensor, read_selection
from tsckpt._core.boxes import boxes_of_run, cut, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Box, shape_of, whole_box
from tsckpt._core.types import Array, Path
from tsckpt._storage.connect import options_for
from tsckpt._values.lazy import Lazy

_PORTION_ELEMENTS = 512 << 10


def open_checkpoint(path: Path, storage_options: dict[str, Any] | None) -> Checkpoint:
    return reader.open(path, storage_options=options_for(path, storage_options))


def array_bytes(checkpoint: Checkpoint, names: Iterable[str]) -> int:
    """The progress that reading those tensors makes."""
    return handle_of(checkpoint).array_bytes(names)


def dtype_of(checkpoint: Checkpoint, name: str) -> DType:
    return handle_of(checkpoint).catalog.dtype(name)


def portions(box: Box) -> Iterator[Box]:
    return cut(box, _PORTION_ELEMENTS) if volume(box) else iter(())


def read_box(tensor: StoredTensor, box: Box) -> Array:
    shape = shape_of(box)
    return read_selection(tensor, None if shape == tensor.shape else Selection(box, shape))


def read_run(tensor: StoredTensor, start: int, stop: int) -> Array:
    """The elements from `start` to `stop` in C order."""
    arrays = [read_box(tensor, box).reshape(-1) for box in boxes_of_run(tensor.shape, start, stop)]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def unread(checkpoint: Checkpoint, name: str) -> Lazy | StoredTensor:
    """A value to save, which is read only as it is written."""
    tensor, dtype = checkpoint[name], dtype_of(checkpoint, name)
    if dtype.kind == "O":
        return tensor
    # A file that lies about a shape must not get as far as reserving the disk for it.
    handle_of(checkpoint).catalog.payloads(name, whole_box(tensor.shape))
    return Lazy(tensor.shape, dtype, functools.partial(read_run, tensor))
