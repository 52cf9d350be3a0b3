"""Rewrites a checkpoint. Whatever can be refused is refused before anything is written."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tsckpt._dtypes import DType
from tsckpt._formats.object_graph import GRAPH_KEY
from tsckpt._formats.safetensors import SafetensorsCatalog
from tsckpt._storage.workers import Meter, Progress
from tsckpt._typing import Path
from tsckpt.errors import InvalidArgumentError
from tsckpt.tools import _names, _recast, _surgery
from tsckpt.tools._destination import Destination, enumerated, weight
from tsckpt.tools._input import Input
from tsckpt.tools._optimizer import optimizer_state


@dataclass(frozen=True)
class Conversion:
    """What `convert` or `average` wrote, or in a dry run, would write."""

    path: str
    format: str
    nbytes: int  # of the numbers, and 8 for each string
    written: dict[str, str]  # from each old name to the new one
    dropped: list[str]
    problems: list[str]  # the damage for which `salvage` dropped tensors
    notes: list[str]  # about anything else that the destination lacks


def convert(
    source: Path,
    destination: Path,
    *,
    format: str | None = None,
    include: Iterable[str] | str = (),
    exclude: Iterable[str] | str = (),
    rename: Iterable[tuple[str, str]] = (),
    cast: Any = None,
    strip_optimizer: bool = False,
    max_shard_bytes: int | None = None,
    salvage: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Copies a checkpoint, in the format that the destination's ending names, or else in V2.

    `include` and `exclude` are globs, and `rename` has pairs for `re.sub`, applied in turn. `cast`
    is the dtype for all floats. `salvage` drops damaged tensors instead of raising, and `force`
    replaces a destination that exists, which may be the source. An object graph is kept in step.
    """
    target = None if cast is None else _recast.float_type(cast)
    output = Destination(destination, format, max_shard_bytes, force, storage_options)
    with Input(source, storage_options) as original:
        names = _names.choose(original, _listed(include), _listed(exclude))
        notes: list[str] = []
        if strip_optimizer:
            graph = original.graph() if GRAPH_KEY in original.entries else None
            state = optimizer_state(original.entries, graph)
            names = [name for name in names if name not in state]
            notes += [] if state else ["there is no optimizer state to strip"]
        new_names = _names.renamed(original.prefix, names, rename)
        problems = _drop_damaged(original, new_names, progress) if salvage else []
        if original.entries and not new_names.keys() - {GRAPH_KEY}:
            cause = problems[0] if problems else "all are left out"
            raise InvalidArgumentError(f"{original.prefix}: there is no tensor to write; {cause}")

        values: dict[str, Any] = {new: original.elements(old) for old, new in new_names.items()}
        if GRAPH_KEY in new_names and new_names != {name: name for name in original.entries}:
            notes += _update_graph(values, original, new_names, output)
        if target:
            _cast(values, original, new_names, target, progress)
        notes += fit(values, original, output, "Use --exclude, or for floats, --cast float32")
        if not dry_run:
            output.write(values, Meter(progress, weight(values)))
        written = {old: new for old, new in new_names.items() if new in values}
        dropped = [name for name in original.entries if name not in written]
        return Conversion(
            output.path, output.format, weight(values), written, dropped, problems, notes
        )


def fit(values: dict[str, Any], source: Input, destination: Destination, way_out: str) -> list[str]:
    """Refuses tensors that the destination cannot hold, and notes what else is left behind."""
    causes, notes = destination.cannot_hold(values), []
    if cause := causes.pop(GRAPH_KEY, None):
        del values[GRAPH_KEY]
        notes.append(f"the object graph, {GRAPH_KEY}, is left out: {cause}")
    if causes:
        raise destination.refusal(causes, way_out)
    if isinstance(source.catalog, SafetensorsCatalog) and source.catalog.metadata:
        destination.metadata = source.catalog.metadata
        if destination.format != "safetensors":
            notes.append(f"the safetensors metadata is left out: {destination.metadata!r:.200}")
    return notes


def _listed(globs: Iterable[str] | str) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _drop_damaged(source: Input, new_names: dict[str, str], progress: Progress | None) -> list[str]:
    meter = Meter(progress, source.catalog.weight(new_names, {}))
    problems: list[str] = []
    for name in list(new_names):
        if found := list(source.catalog.tensor_problems(name, source.threads, meter)):
            del new_names[name]
            problems += map(str, found)
    meter.finish()
    return problems


def _update_graph(
    values: dict[str, Any], source: Input, new_names: dict[str, str], destination: Destination
) -> list[str]:
    graph = source.graph()
    try:
        _surgery.rewrite(graph, source.entries, new_names)
    except ValueError as error:
        if destination.is_tensorflow:
            raise InvalidArgumentError(
                f"{source.prefix}: {error}; for plain names, add --exclude {GRAPH_KEY}"
            ) from None
        del values[GRAPH_KEY]
        return [f"the object graph, {GRAPH_KEY}, is left out: it cannot have the new names"]
    values[GRAPH_KEY] = graph.encode()
    return []


def _cast(
    values: dict[str, Any],
    source: Input,
    new_names: dict[str, str],
    target: DType,
    progress: Progress | None,
) -> None:
    dtypes = {name: source.catalog.dtype(name) for name in new_names}
    floats = [name for name, dtype in dtypes.items() if _recast.is_float(dtype) and dtype != target]
    meter = Meter(progress, source.catalog.weight(floats, {}))
    if causes := {
        n: cause for n in floats if (cause := _recast.overflow(source, n, target, meter))
    }:
        raise InvalidArgumentError(
            f"{source.prefix}: the cast would overflow in {enumerated(causes)}. "
            "Choose a type with more range, such as bfloat16 or float32"
        )
    meter.finish()
    for name in floats:
        values[new_names[name]] = _recast.recast(values[new_names[name]], target)
