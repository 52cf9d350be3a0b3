"""The `ls` command, which lists a checkpoint without reading its values."""

from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.slices import Shape, format_extents, whole_extents
from tsckpt._core.types import Path
from tsckpt._training.run import name_and_step
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt._values.patterns import Patterns
from tsckpt.tools._common.names import Aliases, NameFilter
from tsckpt.tools._common.reading import open_checkpoint
from tsckpt.tools._runs.steps import find_run
from tsckpt.tools._verify.damage import Damage


@dataclass(frozen=True)
class TensorInfo:
    """One tensor in a `Listing`.

    Attributes:
        name: The tensor's full name.
        short_name: The name without "/.ATTRIBUTES/VARIABLE_VALUE" if the checkpoint has a
            TensorFlow 2 object graph, and else the same as `name`.
        variable: The name of its variable in the object graph, or None.
        dtype: The name of its dtype.
        shape: Its shape.
        nbytes: Its size in bytes.
        slices: The file of each stored slice, by slice spec. None unless `slices` was requested.
    """

    name: str
    short_name: str
    variable: str | None
    dtype: str
    shape: Shape
    nbytes: int
    slices: dict[str, str] | None


@dataclass(frozen=True)
class Listing:
    """The result of `ls`.

    Attributes:
        path: The checkpoint's path or prefix.
        format: The name of its format, such as "v2" or "safetensors".
        files: The size of each file in bytes, by path. The size is None if the file is missing.
        tensors: The tensors that pass `include` and `exclude`.
        metadata: The metadata that was saved with the checkpoint.
        missing: The tensors that a list of shards names, but that no shard provides.
        notes: Remarks on what is missing, or is stored but is not among the tensors.
        step: For a training run's folder, the step that is listed. Otherwise None.
        steps: All the steps of that run, in ascending order.
    """

    path: str
    format: str
    files: dict[str, int | None]
    tensors: list[TensorInfo]
    metadata: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    step: int | None = None
    steps: list[int] = field(default_factory=list)


def ls(
    path: Path,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    slices: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Listing:
    """List a checkpoint's tensors, files and metadata, without reading the tensors' values.

    Args:
        path: The checkpoint, given by any path that `tsckpt.open` accepts. For a training run, it
            is the latest step that is there.
        include: A glob, or several. If given, only tensors that match are listed. A glob must
            match the whole of any name that `ls` shows, and `*` also matches "/".
        exclude: A glob, or several, for tensors to leave out.
        slices: Also report the stored slices of each tensor, and the file that holds each.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Listing`.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at the path.
        DataLossError: The index is damaged, or the file is not a checkpoint.
        InvalidArgumentError: A glob matches no tensor.

    Example:
        >>> import tsckpt
        >>> tsckpt.save("model", {"enc": {"w": [1.5, 2.5]}, "step": 7})
        >>> [(t.name, t.dtype, t.shape) for t in tsckpt.tools.ls("model").tensors]
        [('enc/w', 'float64', (2,)), ('step', 'int64', ())]
    """
    steps, run_notes = list[int](), []
    if found := find_run(path, storage_options):
        run, state = found
        if (steps := state.in_order_of_saving()) and (gone := state.missing_latest()) is not None:
            path = run.fs.address(run.prefix(steps[-1]))
            run_notes.append(f"step {gone} was saved last, but its files are missing")
    with open_checkpoint(path, storage_options) as source:
        reader, aliases = reader_of(source), Aliases(source)
        name_filter = NameFilter(include, exclude)
        sizes = {file.path: file.size if file.exists else None for file in reader.sources}
        tensors = [_describe(aliases, source[name], slices) for name in name_filter.select(aliases)]
        missing = Damage({})
        missing.add(name_filter.missing_errors(aliases))
        name_filter.require_all_matched(source.path)
        absent = list(missing.tensors)
        notes = run_notes + missing.problems + reader.listing_notes() + reader.rank_notes()
        key = name_and_step(reader.prefix) if steps else None
        in_run = (key[1], sorted({*steps, key[1]})) if key else (None, [])
        contents = tensors, source.metadata, absent, notes
        return Listing(source.path, source.format, sizes, *contents, *in_run)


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
    """Return the file of each stored slice of a tensor, by slice spec."""
    reader = reader_of(checkpoint)
    entry = reader.entry(name)
    stored = enumerate(entry.slices or [whole_extents(entry.shape)])
    return {format_extents(extents): reader.file_of(name, number) for number, extents in stored}
