"""Rewrites a checkpoint. Whatever can be refused is refused before anything is written.

Changes the type of float tensors as they pass through.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core import casts, dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import REASON_ONLY, InvalidArgumentError
from tsckpt._core.types import Array, Path
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Progress, ProgressTracker, Scratch
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt.tools import _hints
from tsckpt.tools._common.names import Aliases, Choice, Patterns, Rules, graph_in, plain, renamed
from tsckpt.tools._common.reading import (
    Runs,
    array_bytes,
    batches,
    open_checkpoint,
    open_one_shard,
    set_of_shard,
    visits,
)
from tsckpt.tools._common.transposing import transposed
from tsckpt.tools._rewrite import object_graph
from tsckpt.tools._rewrite.destination import Destination, enumerated
from tsckpt.tools._rewrite.output import Conversion, carry, fit, report
from tsckpt.tools._rewrite.source import Taken
from tsckpt.tools._rewrite.tensors import Recipe, Rewrite, recipes_by_name


def convert(
    source: Path,
    destination: Path,
    *,
    format: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    plain_names: bool = False,
    rename: Rules = (),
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
    """Copies a checkpoint, in the format that the destination's ending names, or else in V2.

    `include` and `exclude` are globs. `plain_names` replaces TensorFlow 2's keys and object graph
    with the variables' own names. `rename` has patterns and replacements for `re.sub`, as pairs or
    a mapping, applied in turn. `transpose` has globs for the tensors whose axes are to be reversed.
    `cast` is the dtype for the float weights; optimizer state and Python's numbers keep theirs.
    `salvage` drops the tensors that cannot be read instead of raising.

    A state's strings, bytes and paths are left out of safetensors, and with `strip_optimizer`,
    unless `keep_text` is set. The structure, the metadata and an object graph are kept in step.
    A destination that exists, which may be the source, raises `FileExistsError` without `force`.
    """
    target = None if cast is None else float_type(cast)
    output = Destination(destination, format, max_shard_bytes, force, storage_options)
    open_source = (
        open_one_shard if set_of_shard(source) and set_of_shard(destination) else open_checkpoint
    )
    with open_source(source, storage_options) as original:
        aliases = Aliases(original)
        taken = Taken(aliases, Choice(include, exclude), salvage, progress)
        if strip_optimizer:
            taken.strip_optimizer()
        taken.settle_text(output.format, keep_text, strip_optimizer)
        taken.settle(copies_foreign=output.format.name == original.format)
        names, notes = taken.names, taken.notes
        unchanged = {name: name for name in names}
        new_names = plain(aliases, names) if plain_names else unchanged
        new_names = renamed(original.path, new_names, rename)
        turned = transposed(aliases, transpose, new_names)
        is_rearranged = len(names) < len(original) or new_names != unchanged
        if is_rearranged or target or turned is not original:
            output.require_no_saved_model()

        weights = _weights(taken) if target else []
        recipes = recipes_by_name(original, weights, _cast_recipes(target)) if target else {}
        rewrite = Rewrite([turned], new_names, recipes)
        if GRAPH_KEY in new_names and is_rearranged:
            notes += _update_graph(rewrite, output)
        if target:
            _require_no_overflow(original, weights, target, progress)
            if not weights:
                notes.append(
                    "nothing is cast, as optimizer state and plain values keep their types"
                )
        notes += fit(rewrite, output, _hints.EXCLUDE_OR_CAST)
        notes += carry(original, taken.tree_spec, rewrite, output, keep_text)
        if not dry_run:
            output.write(rewrite, progress)
        return report(rewrite, output, taken, notes)


def _weights(taken: Taken) -> list[str]:
    others = taken.optimizers.non_weights()
    return [name for name in taken.names if name not in others]


def _update_graph(rewrite: Rewrite, destination: Destination) -> list[str]:
    source = rewrite.source
    graph = graph_in(source)
    try:
        object_graph.rewrite(graph, source, rewrite.new_names)
    except ValueError as error:
        if destination.format.holds_object_graph:
            raise InvalidArgumentError(
                str(error), path=source.path, hint=_hints.DROP_THE_GRAPH
            ) from None
        rewrite.drop(GRAPH_KEY)
        return [f"the object graph, {GRAPH_KEY}, is left out: it cannot have the new names"]
    rewrite.others[GRAPH_KEY] = graph.encode()
    return []


def _require_no_overflow(
    source: Checkpoint, names: list[str], target: DType, progress: Progress | None
) -> None:
    if causes := overflows(source, names, target, progress):
        raise InvalidArgumentError(
            f"the cast would overflow in {enumerated(causes)}. "
            "Choose a type with more range, such as bfloat16 or float32",
            path=source.path,
            tensor=next(iter(causes)),
            wording=REASON_ONLY,
        )


def float_type(spec: Any) -> DType:
    if not (dtype := dtypes.resolve(spec)).is_float:
        raise InvalidArgumentError(f"only floats are cast, and {dtype.name} is no float type")
    if dtype is dtypes.E8M0:
        raise InvalidArgumentError(f"{dtype.name} is only for scales, as it has no sign and no 0")
    return dtype


def _cast_recipes(target: DType) -> dict[int, Recipe]:
    """For every other float type."""

    @np.errstate(all="ignore")
    def cast(dtype: DType, runs: Iterator[Array], out: Array, _: Scratch) -> None:
        np.copyto(out, casts.computable(next(runs), dtype), "unsafe")

    floats = (dtype for dtype in dtypes.ALL if dtype.is_float and dtype != target)
    return {dtype.code: Recipe(target, functools.partial(cast, dtype)) for dtype in floats}


def overflows(
    source: Checkpoint, names: list[str], target: DType, progress: Progress | None
) -> dict[str, str]:
    """Describes a value that would leave the target's range, for each tensor that has one."""
    runs, codes = Runs(source), _cast_recipes(target)
    entries = runs.reader.entries
    floats = [name for name in names if entries[name].dtype in codes]
    tracker = ProgressTracker(progress, array_bytes(source, floats) if progress else None)
    found: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def check(name: str, start: int, run: Array) -> None:
        if cause := _overflow(run, runs.reader.dtype(name), target):
            found[name].append((start, cause))

    small = runs.reader.small_among(floats)
    for code in {entries[name].dtype for name in small}:
        alike = {name: size for name, size in small.items() if entries[name].dtype == code}
        for batch, size in batches(alike):
            if _overflow(runs.read_as_one(batch), dtypes.BY_CODE[code], target):
                for name, array in zip(batch, runs.read(batch), strict=True):
                    check(name, 0, array.reshape(-1))
            tracker.advance(size)
    large = (name for name in floats if name not in small)
    tasks = (t for name in large for t in visits([runs.lazy(name)], functools.partial(check, name)))
    workers.run(tasks, runs.threads.for_cpu, tracker)
    tracker.finish()
    return {name: min(found[name])[1] for name in floats if name in found}


@np.errstate(all="ignore")
def _overflow(run: Array, dtype: DType, target: DType) -> str | None:
    numbers = casts.computable(run, dtype)
    extremes = np.array([numbers.min(initial=0), numbers.max(initial=0)])
    try:
        casts.cast(
            extremes.astype(run.dtype) if np.isfinite(extremes).all() else run, dtype, target
        )
    except InvalidArgumentError as error:
        return error.reason
    return None
