"""What a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.slices import Shape, format_extents, whole_extents
from tsckpt._core.types import Path
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt.tools._common.names import Aliases, Choice, Patterns
from tsckpt.tools._common.reading import open_checkpoint
from tsckpt.tools._verify.damage import Damage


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
    format: str
    files: dict[str, int | None]  # each one's size, or None if it is missing
    tensors: list[TensorInfo]
    metadata: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)  # the tensors that only a list of shards has
    notes: list[str] = field(default_factory=list)  # about anything that is not among the tensors


def ls(
    path: Path,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    slices: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Listing:
    """Lists a checkpoint's files, tensors and metadata, and with `slices`, where each is stored.

    `include` and `exclude` are globs that choose the tensors.
    """
    with open_checkpoint(path, storage_options) as source:
        reader, aliases, choice = (
            reader_of(source),
            Aliases(source),
            Choice(include, exclude),
        )
        sizes = {file.path: file.size if file.exists else None for file in reader.sources}
        tensors = [_describe(aliases, source[name], slices) for name in choice.tensors(aliases)]
        missing = Damage({})
        missing.add(choice.missing(aliases))
        choice.require_used(source.path)
        notes = missing.problems + reader.listing_notes()
        return Listing(
            source.path,
            source.format,
            sizes,
            tensors,
            source.metadata,
            list(missing.tensors),
            notes,
        )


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
    reader = reader_of(checkpoint)
    entry = reader.entry(name)
    stored = enumerate(entry.slices or [whole_extents(entry.shape)])
    return {format_extents(extents): reader.file_of(name, number) for number, extents in stored}
