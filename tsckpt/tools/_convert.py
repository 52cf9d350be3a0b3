"""Rewrites a checkpoint. Whatever can be refused is refused before anything is written."""

from dataclasses import dataclass
from typing import Any

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import REASON_ONLY, InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._transfer.workers import Progress
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt.tools import _hints, _names, _recast, _surgery
from tsckpt.tools._aliases import Aliases, graph_in
from tsckpt.tools._carrying import carry
from tsckpt.tools._choice import Choice, Patterns
from tsckpt.tools._destination import Destination, enumerated
from tsckpt.tools._reading import open_checkpoint, open_one_shard, set_of_shard
from tsckpt.tools._rewrite import Rewrite, recipes_by_name
from tsckpt.tools._taking import Taken
from tsckpt.tools._transposing import transposed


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
    include: Patterns = (),
    exclude: Patterns = (),
    plain_names: bool = False,
    rename: _names.Rules = (),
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
    target = None if cast is None else _recast.float_type(cast)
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
        new_names = _names.plain(aliases, names) if plain_names else unchanged
        new_names = _names.renamed(original.path, new_names, rename)
        turned = transposed(aliases, transpose, new_names)
        is_rearranged = len(names) < len(original) or new_names != unchanged
        if is_rearranged or target or turned is not original:
            output.require_no_saved_model()

        weights = _weights(taken) if target else []
        recipes = recipes_by_name(original, weights, _recast.recipes(target)) if target else {}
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


def report(
    rewrite: Rewrite, destination: Destination, taken: Taken, notes: list[str]
) -> Conversion:
    written, damage = rewrite.new_names | {name: name for name in rewrite.added}, taken.damage
    known = {**dict.fromkeys(rewrite.source), **damage.tensors}
    dropped = [name for name in known if name not in written and name not in taken.inlined]
    return Conversion(
        destination.path,
        destination.format.name,
        rewrite.nbytes,
        written,
        dropped,
        damage.problems,
        notes,
    )


def fit(rewrite: Rewrite, destination: Destination, way_out: str) -> list[str]:
    """Refuses tensors that the destination cannot hold, but only notes an object graph."""
    causes, notes = destination.cannot_hold(rewrite), []
    if GRAPH_KEY in rewrite.others and (cause := causes.pop(GRAPH_KEY, None)):
        rewrite.drop(GRAPH_KEY)
        notes.append(f"the object graph, {GRAPH_KEY}, is left out: {cause}")
        notes.append(_hints.USE_PLAIN_NAMES)
    if causes:
        raise destination.refusal(causes, way_out)
    return notes


def _weights(taken: Taken) -> list[str]:
    others = taken.optimizers.non_weights()
    return [name for name in taken.names if name not in others]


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
