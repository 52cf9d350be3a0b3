"""The `convert` command, which copies a checkpoint and changes it on the way."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core import casts, dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import REASON_ONLY, InvalidArgumentError
from tsckpt._core.types import Array, Path
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Progress, Scratch
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt._values.patterns import Patterns, RenameRules, apply_renames
from tsckpt.tools import _hints
from tsckpt.tools._common.names import Aliases, NameFilter, read_graph, to_plain_names
from tsckpt.tools._common.reading import (
    BlockReader,
    batch_names,
    block_tasks,
    new_tracker,
    open_checkpoint,
    shard_set_of,
)
from tsckpt.tools._common.transposing import transposed_view
from tsckpt.tools._rewrite import object_graph
from tsckpt.tools._rewrite.destination import CheckedDestination, format_causes
from tsckpt.tools._rewrite.output import Conversion, write_output
from tsckpt.tools._rewrite.source import SourceSelection
from tsckpt.tools._rewrite.tensors import Rewrite, Transform, transforms_by_name


def convert(
    source: Path,
    destination: Path,
    *,
    format: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    plain_names: bool = False,
    rename: RenameRules = (),
    transpose: Patterns = (),
    cast: Any = None,
    strip_optimizer: bool = False,
    keep_text: bool = False,
    max_shard_bytes: int | None = None,
    salvage: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Copy a checkpoint, optionally changing its format, names or dtypes, or dropping tensors.

    The tree structure, the metadata and a TensorFlow 2 object graph are copied too, and follow what
    is renamed or dropped. The request is checked in full before anything is written.

    Args:
        source: The checkpoint to read, given by any path that `tsckpt.open` accepts.
        destination: The prefix, or the .safetensors, .pt or .npz file, to write.
        format: "v1", "v2", "safetensors", "pytorch" or "npz". The default follows from the
            extension of `destination`, or else is "v2".
        include: A glob, or several. If given, only tensors that match are copied. A glob must
            match the whole of any name that `ls` shows, and `*` also matches "/".
        exclude: A glob, or several, for tensors to leave out.
        plain_names: Name TensorFlow 2's tensors after their variables, and drop the object graph.
        rename: Patterns and replacements for `re.sub`, as pairs or as a mapping. They are applied
            in turn, after `include`, `exclude` and `plain_names`.
        transpose: A glob, or several, for the tensors whose axes are reversed. It may match the old
            name or the new one.
        cast: The float dtype to store the float weights as. Optimizer state, scheduler state and
            Python numbers keep theirs.
        strip_optimizer: Leave out optimizer state.
        keep_text: Keep the state's strings, bytes and paths. They may hold secrets, so by default
            they are left out of safetensors, and whenever `strip_optimizer` is set.
        max_shard_bytes: Split V1, V2 or safetensors output into files of at most this size.
        salvage: Drop the tensors that cannot be read, instead of raising.
        dry_run: Return what would be written, but write nothing.
        force: Replace `destination` if it exists. It may even be the source.
        progress: A function that is called with `(done_bytes, total_bytes)` as the work advances.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Conversion` that describes what was written and what was left out.

    Raises:
        CheckpointNotFoundError: The source, or one of its files, is missing.
        DataLossError: The source is damaged.
        InvalidArgumentError: A pattern matches nothing, two tensors would get the same name, the
            cast would overflow, or no tensor is left to write.
        UnimplementedError: A tensor has a dtype that tsckpt or the destination does not support.
        FileExistsError: The destination exists, and `force` is not set.

    Example:
        >>> import numpy as np, tsckpt
        >>> tsckpt.save("model", {"enc": {"w": np.ones(2)}, "head": {"w": np.ones(1)}})
        >>> result = tsckpt.tools.convert(
        ...     "model", "body.safetensors", include="enc/*", rename={"^enc/": ""}, cast="float16"
        ... )
        >>> result.written, result.dropped
        ({'enc/w': 'w'}, ['head/w'])
    """
    target = None if cast is None else _float_dtype(cast)
    output = CheckedDestination(destination, format, max_shard_bytes, force, storage_options)
    # If both paths are named like shards, convert just that shard and not its whole set.
    single_shard = bool(shard_set_of(source) and shard_set_of(destination))
    with open_checkpoint(source, storage_options, single_shard) as original:
        aliases = Aliases(original)
        name_filter = NameFilter(include, exclude)
        decoded = reader_of(original).salvage_tree_spec()
        selection = SourceSelection(aliases, name_filter, decoded, salvage, progress)
        if strip_optimizer:
            selection.strip_optimizer()
        selection.fit_plain_values(output.format, keep_text, strip_optimizer)
        selection.finalize(copies_opaque=output.format.name == original.format)
        names = selection.names
        unchanged = {name: name for name in names}
        new_names = to_plain_names(aliases, names) if plain_names else unchanged
        new_names = apply_renames(original.path, new_names, rename)
        view = transposed_view(aliases, transpose, new_names)
        is_rearranged = len(names) < len(original) or new_names != unchanged
        if is_rearranged or target or view is not original:
            output.require_no_saved_model()

        non_weights = selection.optimizers.non_weights() if target else set()
        weights = [name for name in names if name not in non_weights] if target else []
        by_dtype = _cast_transforms(target) if target else {}
        rewrite = Rewrite([view], new_names, transforms_by_name(original, weights, by_dtype))
        if GRAPH_KEY in new_names and is_rearranged:
            selection.notes += _update_graph(rewrite, output)
        if target:
            _require_no_overflow(original, weights, target, progress)
        if target and not weights:
            note = "nothing is cast, as optimizer state and plain values keep their types"
            selection.notes.append(note)
        hint = _hints.EXCLUDE_OR_CAST
        return write_output(selection, rewrite, output, keep_text, hint, progress, dry_run)


def _update_graph(rewrite: Rewrite, destination: CheckedDestination) -> list[str]:
    """Make the object graph follow the dropped and renamed tensors, and return any notes.

    If no graph can have the new names, this raises, or drops the graph if the format has no use for
    one.
    """
    source = rewrite.source
    graph = read_graph(source)
    try:
        object_graph.update_graph(graph, source, rewrite.new_names)
    except ValueError as error:
        if destination.format.holds_object_graph:
            raise InvalidArgumentError(
                str(error), path=source.path, hint=_hints.DROP_THE_GRAPH
            ) from None
        rewrite.drop(GRAPH_KEY)
        return [f"the object graph, {GRAPH_KEY}, is left out: it cannot have the new names"]
    rewrite.unbatched[GRAPH_KEY] = graph.encode()
    return []


def _float_dtype(spec: Any) -> DType:
    """Return the dtype that the `cast` argument names. Raise unless weights can be cast to it."""
    if not (dtype := dtypes.resolve(spec)).is_float:
        raise InvalidArgumentError(f"only floats are cast, and {dtype.name} is no float type")
    if dtype is dtypes.E8M0:
        raise InvalidArgumentError(f"{dtype.name} is only for scales, as it has no sign and no 0")
    return dtype


def _cast_transforms(target: DType) -> dict[int, Transform]:
    """Return a transform to `target` for every other float dtype, by dtype code."""

    def cast(dtype: DType, blocks: Iterator[Array], out: Array, _: Scratch) -> None:
        casts.cast_floats(next(blocks), dtype, out, target)

    floats = (dtype for dtype in dtypes.ALL if dtype.is_float and dtype != target)
    return {dtype.code: Transform(target, functools.partial(cast, dtype)) for dtype in floats}


def _require_no_overflow(
    source: Checkpoint, names: list[str], target: DType, progress: Progress | None
) -> None:
    """Read the tensors, and raise if the cast would overflow in any, naming each such tensor."""
    blocks, codes = BlockReader(source), _cast_transforms(target)
    entries = blocks.reader.entries
    floats = [name for name in names if entries[name].dtype in codes]
    tracker = new_tracker(source, floats, progress)
    found: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def check(name: str, start: int, block: Array) -> None:
        if cause := _overflow_reason(block, blocks.reader.dtype(name), target):
            found[name].append((start, cause))

    small = blocks.reader.small_among(floats)
    for code in {entries[name].dtype for name in small}:
        same_dtype = {name: size for name, size in small.items() if entries[name].dtype == code}
        for batch, size in batch_names(same_dtype):
            if _overflow_reason(blocks.read_concatenated(batch), dtypes.BY_CODE[code], target):
                for name, array in zip(batch, blocks.read_small(batch), strict=True):
                    check(name, 0, array.reshape(-1))
            tracker.advance(size)
    large = ((name, [blocks.lazy_tensor(name)]) for name in floats if name not in small)
    tasks = (t for name, lazy in large for t in block_tasks(lazy, functools.partial(check, name)))
    workers.run(tasks, blocks.threads.for_cpu, tracker)
    tracker.finish()
    if causes := {name: min(found[name])[1] for name in floats if name in found}:
        raise InvalidArgumentError(
            f"the cast would overflow in {format_causes(causes)}. "
            "Choose a type with more range, such as bfloat16 or float32",
            path=source.path,
            tensor=next(iter(causes)),
            wording=REASON_ONLY,
        )


def _overflow_reason(block: Array, dtype: DType, target: DType) -> str | None:
    """Describe a value in the block that is out of the target's range, or return None."""
    try:
        casts.require_in_range(block, dtype, target)
    except InvalidArgumentError as error:
        return error.reason
    return None
