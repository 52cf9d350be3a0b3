"""What a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.slices import Shape, format_extents, whole_extents
from tsckpt._core.types import Path
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt.tools._common.names import Aliases, NameFilter, Patterns
from tsckpt.tools._common.reading import open_checkpoint
from tsckpt.tools._verify.damage import Damage


@dataclass(frozen=True)
class TensorInfo:
    """One tensor in a `Listing`."""

    name: str
    short_name: str
    variable: str | None
    dtype: str
    shape: Shape
    nbytes: int
    slices: dict[str, str] | None


@dataclass(frozen=True)
class Listing:
    """What `ls` found."""

    path: str
    format: str
    files: dict[str, int | None]
    tensors: list[TensorInfo]
    metadata: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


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
        reader, aliases, name_filter = (
            reader_of(source),
            Aliases(source),
            NameFilter(include, exclude),
        )
        sizes = {file.path: file.size if file.exists else None for file in reader.sources}
        tensors = [_describe(aliases, source[name], slices) for name in name_filter.select(aliases)]
        missing = Damage({})
        missing.add(name_filter.missing_errors(aliases))
        name_filter.require_all_matched(source.path)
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
        _slice_files(checkpoint, name) if with_slices else None,
    )


def _slice_files(checkpoint: Checkpoint, name: str) -> dict[str, str]:
    reader = reader_of(checkpoint)
    entry = reader.entry(name)
    stored = enumerate(entry.slices or [whole_extents(entry.shape)])
    return {format_extents(extents): reader.file_of(name, number) for number, extents in stored}
