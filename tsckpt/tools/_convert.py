"""Rewrites a checkpoint. Whatever can be refused is refused before anything is written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import REASON_ONLY, InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY, VALUE_SUFFIX
from tsckpt._transfer.workers import Progress
from tsckpt._values.structure import constants_in
from tsckpt.tools import _hints, _names, _recast, _surgery
from tsckpt.tools._aliases import Aliases, graph_in
from tsckpt.tools._damage import find_damage
from tsckpt.tools._destination import Destination, enumerated
from tsckpt.tools._optimizer import optimizer_state, weights_filed_under_optimizers
from tsckpt.tools._reading import open_checkpoint
from tsckpt.tools._restructure import following
from tsckpt.tools._rewrite import Rewrite

_BOOKKEEPING = {GRAPH_KEY, f"save_counter{VALUE_SUFFIX}"}


@dataclass(frozen=True)
class Conversion:
    """What `convert` or `average` wrote, or in a dry run, would write."""

    path: str
    format: str
    nbytes: int  # of the tensors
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
    plain_names: bool = False,
    rename: Mapping[str, str] | Iterable[tuple[str, str]] = (),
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

    `include` and `exclude` are globs. `plain_names` replaces TensorFlow 2's keys and object graph
    with the variables' own names. `rename` has patterns and replacements for `re.sub`, as pairs or
    a mapping, applied in turn. `cast` is the dtype for all floats. `salvage` drops damaged tensors
    instead of raising. A destination that exists, which may be the source, raises `FileExistsError`
    unless `force` is set. The structure, the metadata and an object graph are kept in step.
    """
    target = None if cast is None else _recast.float_type(cast)
    output = Destination(destination, format, max_shard_bytes, force, storage_options)
    with open_checkpoint(source, storage_options) as original:
        aliases = Aliases(original)
        names = _names.choose(aliases, _listed(include), _listed(exclude))
        notes = _warn_of_lost_weights(original, names)
        damage = find_damage(original, names if salvage else [], progress)
        names = [name for name in names if name not in damage.tensors]
        if strip_optimizer:
            has_graph = GRAPH_KEY in original and GRAPH_KEY not in damage.tensors
            state = optimizer_state(original, graph_in(original) if has_graph else None)
            names = [name for name in names if name not in state]
            if not state:
                notes.append("found no optimizer state to strip")
        if set(names) <= _BOOKKEEPING and not original.keys() <= _BOOKKEEPING:
            cause = damage.problems[0] if damage.problems else "all are left out"
            raise InvalidArgumentError(f"there is no tensor to write; {cause}", path=original.path)
        unchanged = {name: name for name in names}
        new_names = _names.plain(aliases, names) if plain_names else unchanged
        new_names = _names.renamed(original.path, new_names, _rules(rename))
        is_rearranged = len(names) < len(original) or new_names != unchanged
        if is_rearranged or target:
            output.require_no_saved_model()

        rewrite = Rewrite([original], new_names, _recast.recipes(target) if target else {})
        if GRAPH_KEY in new_names and is_rearranged:
            notes += _update_graph(rewrite, output)
        if target:
            _require_no_overflow(original, names, target, progress)
            notes += _warn_of_rounded_settings(original, names, target)
        notes += fit(rewrite, output, _hints.EXCLUDE_OR_CAST)
        if not dry_run:
            output.write(rewrite, progress)
        return report(rewrite, output, damage.problems, notes)


def report(
    rewrite: Rewrite, destination: Destination, problems: list[str], notes: list[str]
) -> Conversion:
    written = rewrite.new_names
    dropped = [name for name in rewrite.source if name not in written]
    return Conversion(
        destination.path, destination.format.name, rewrite.nbytes, written, dropped, problems, notes
    )


def fit(rewrite: Rewrite, destination: Destination, way_out: str) -> list[str]:
    """Refuses tensors that the destination cannot hold, and notes what else is left behind."""
    causes, notes = destination.cannot_hold(rewrite), []
    if GRAPH_KEY in rewrite.others and (cause := causes.pop(GRAPH_KEY, None)):
        rewrite.drop(GRAPH_KEY)
        notes.append(f"the object graph, {GRAPH_KEY}, is left out: {cause}")
        notes.append(_hints.USE_PLAIN_NAMES)
    if causes:
        raise destination.refusal(causes, way_out)
    return notes + _carry_metadata(rewrite, destination) + _carry_structure(rewrite, destination)


def _carry_metadata(rewrite: Rewrite, destination: Destination) -> list[str]:
    metadata, holds = rewrite.source.metadata, destination.format.holds_metadata
    destination.metadata = {key: value for key, value in metadata.items() if holds(value)}
    lost = {key: value for key, value in metadata.items() if not holds(value)}
    return [f"the {rewrite.source.format} metadata is left out: {lost!r:.200}"] if lost else []


def _carry_structure(rewrite: Rewrite, destination: Destination) -> list[str]:
    if (structure := handle_of(rewrite.source).catalog.read_structure()) is None:
        return []
    structure = following(structure, rewrite.new_names)
    if destination.format.holds_structure:
        destination.structure = structure
    elif lost := [path for path, _ in constants_in(structure)]:
        return [f"the values that are no tensors are left out: {lost!r:.200}"]
    return []


def _listed(globs: Iterable[str] | str) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _rules(rename: Mapping[str, str] | Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    rules = list(rename.items() if isinstance(rename, Mapping) else rename)
    if not all(isinstance(rule, tuple | list) and len(rule) == 2 for rule in rules):
        raise InvalidArgumentError("rename must be a list of (pattern, replacement), or a mapping")
    return rules


def _warn_of_lost_weights(source: Checkpoint, names: list[str]) -> list[str]:
    weights = weights_filed_under_optimizers(source)
    if not weights or not weights.isdisjoint(names):
        return []
    return [
        f"the model's weights are left out, since Keras gave them keys such as {min(weights)!r}",
        _hints.STRIP_INSTEAD,
    ]


def _warn_of_rounded_settings(source: Checkpoint, names: list[str], target: DType) -> list[str]:
    """In bfloat16, Adam's 0.999 is 1, with which it stops learning."""
    settings = [name for name in names if "param_groups/" in name and source[name].dtype == float]
    if not settings or target.itemsize == 8:
        return []
    return [
        f"an optimizer's settings are rounded too, such as {settings[0]!r}; do not resume from it"
    ]


def _update_graph(rewrite: Rewrite, destination: Destination) -> list[str]:
    source = rewrite.source
    graph = graph_in(source)
    try:
        _surgery.rewrite(graph, source, rewrite.new_names)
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
    if causes := _recast.overflows(source, names, target, progress):
        raise InvalidArgumentError(
            f"the cast would overflow in {enumerated(causes)}. "
            "Choose a type with more range, such as bfloat16 or float32",
            path=source.path,
            tensor=next(iter(causes)),
            wording=REASON_ONLY,
        )
