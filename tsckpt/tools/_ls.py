"""What a checkpoint holds."""

from dataclasses import dataclass
from typing import Any

from tsckpt._core.slices import Shape, format_extents, whole_extents
from tsckpt._core.types import Path
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY
from tsckpt.tools._input import Input


@dataclass(frozen=True)
class TensorInfo:
    """One tensor in a `Listing`."""

    name: str
    short_name: str  # beside an object graph, without "/.ATTRIBUTES/VARIABLE_VALUE"
    variable: str | None  # what the object graph says that the variable was called
    dtype: str
    shape: Shape
    nbytes: int
    slices: dict[str, str] | None  # on request, the file of each stored slice


@dataclass(frozen=True)
class Listing:
    """What `ls` found."""

    path: str
    format: str  # "v1", "v2", "safetensors" or "npz"
    files: dict[str, int | None]  # each one's size, or None if it is missing
    tensors: list[TensorInfo]


def ls(
    path: Path, *, slices: bool = False, storage_options: dict[str, Any] | None = None
) -> Listing:
    """Lists a checkpoint's files and tensors, and with `slices`, where each tensor is stored."""
    with Input(path, storage_options) as source:
        catalog = source.catalog
        sizes = {file.path: file.size if file.exists else None for file in catalog.sources}
        tensors = [_describe(source, name, slices) for name in source.entries]
        return Listing(source.prefix, catalog.format, sizes, tensors)


def _describe(source: Input, name: str, with_slices: bool) -> TensorInfo:
    entry, slices = source.entries[name], None
    if with_slices:
        stored = enumerate(entry.slices or [whole_extents(entry.shape)])
        slices = {format_extents(spec): source.catalog.file_of(name, i) for i, spec in stored}
    short_name = source.short_name(name) if GRAPH_KEY in source.entries else name
    names = name, short_name, source.variables.get(name)
    dtype = source.catalog.dtype_name(name)
    return TensorInfo(*names, dtype, entry.shape, source[name].nbytes, slices)
