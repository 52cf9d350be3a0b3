"""What a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.slices import Shape, format_extents, whole_extents
from tsckpt._core.types import Path
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY
from tsckpt.tools._aliases import Aliases
from tsckpt.tools._reading import open_checkpoint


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
    metadata: dict[str, Any] = field(default_factory=dict)


def ls(
    path: Path, *, slices: bool = False, storage_options: dict[str, Any] | None = None
) -> Listing:
    """Lists a checkpoint's files, tensors and metadata, and with `slices`, where each is stored."""
    with open_checkpoint(path, storage_options) as source:
        files = handle_of(source).catalog.sources
        sizes = {file.path: file.size if file.exists else None for file in files}
        aliases = Aliases(source)
        tensors = [_describe(aliases, tensor, slices) for _, tensor in source.items()]
        return Listing(source.path, source.format, sizes, tensors, source.metadata)


def _describe(aliases: Aliases, tensor: StoredTensor, with_slices: bool) -> TensorInfo:
    name, checkpoint = tensor.name, aliases.checkpoint
    return TensorInfo(
        name,
        aliases.short_name(name) if GRAPH_KEY in checkpoint else name,
        aliases.variables.get(name),
        tensor.dtype_name,
        tensor.shape,
        tensor.nbytes,
        _file_of_each_slice(checkpoint, name) if with_slices else None,
    )


def _file_of_each_slice(checkpoint: Checkpoint, name: str) -> dict[str, str]:
    catalog = handle_of(checkpoint).catalog
    entry = catalog.entry(name)
    stored = enumerate(entry.slices or [whole_extents(entry.shape)])
    return {format_extents(extents): catalog.file_of(name, number) for number, extents in stored}
