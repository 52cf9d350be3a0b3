"""How two checkpoints differ."""

from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.checkpoint import reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.errors import InvalidArgumentError, without_frames
from tsckpt._core.types import Path
from tsckpt._formats.registry import format_of
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt.tools._common.names import Aliases, Choice, Patterns, Rules, renamed
from tsckpt.tools._common.reading import (
    array_bytes,
    open_checkpoint,
    open_one_shard,
    set_of_shard,
)
from tsckpt.tools._common.transposing import transposed
from tsckpt.tools._compare.pairing import Item, Pairing, Side, moved_fields
from tsckpt.tools._compare.values import Change, TensorComparison, change_of_value


@dataclass(frozen=True)
class Difference:
    """What `diff` found."""

    added: list[str]  # only in the second
    removed: list[str]  # only in the first
    changed: list[Change]
    unchanged_count: int
    notes: list[str] = field(default_factory=list)  # about what either holds that was not compared

    @property
    def same(self) -> bool:
        """Whether nothing was added, removed or changed."""
        return not (self.added or self.removed or self.changed)


def diff(
    a: Path,
    b: Path,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Rules = (),
    transpose: Patterns = (),
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Difference:
    """Compares the tensors and plain values of two checkpoints, whatever their formats.

    Numbers are alike if `|a - b| <= atol + rtol * |b|`, or if both are NaN.
    `rename` and `transpose` apply to `a`, as in `convert`, and the result has the new names.
    `include` and `exclude` are globs that choose values by their names on either side.
    """
    if not (rtol >= 0 and atol >= 0):
        raise InvalidArgumentError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    are_of_one_set = a != b and set_of_shard(a) is not None and set_of_shard(a) == set_of_shard(b)
    open_one = open_one_shard if are_of_one_set else open_checkpoint
    with open_one(a, storage_options) as old, open_one(b, storage_options) as new:
        first, second, before, after = Aliases(old), Aliases(new), Side(old), Side(new)
        choice = Choice(include, exclude)
        for loss in (*choice.missing(first), *choice.missing(second)):
            raise without_frames(loss)
        new_names = {name: name for name in (*old, *before.constants)}
        moved = moved_fields(before.tree_spec, after.tree_spec)
        new_names.update(pair for pair in moved if pair[0] in new_names)
        new_names = renamed(old.path, new_names, rename) if rename else new_names
        turned = transposed(first, transpose, {name: new_names[name] for name in old})

        # Tensors of one name are the usual case, and are paired at once.
        in_new = reader_of(new).entries
        twins = {name: new_names[name] for name in old if new_names[name] in in_new}
        paired = set(twins.values())
        # An export is complete without the object graph, which only TensorFlow has a use for.
        could_have_graphs = all(format_of(reader_of(one)).holds_object_graph for one in (old, new))
        ignored = () if could_have_graphs else (GRAPH_KEY,)
        rest = {was: n for was, n in new_names.items() if was not in twins and was not in ignored}
        others = {n: n for n in (*new, *after.constants) if n not in paired and n not in ignored}
        pairing = Pairing(old, new, [*before.items(rest, turned)], [*after.items(others, new)])

        def takes(a: Item | None, b: Item | None) -> bool:
            return not choice or choice.takes(*_names_of(first, a), *_names_of(second, b))

        if choice:
            twins = {
                was: n for was, n in twins.items() if choice.takes(*first.of(was), *second.of(n))
            }
        removed = [item.name for item in pairing.removed if takes(item, None)]
        added = [item.name for item in pairing.added if takes(None, item)]
        values = []
        for one, other in (pair for pair in pairing.pairs if takes(*pair)):
            if isinstance(one.value, StoredTensor) and isinstance(other.value, StoredTensor):
                twins[one.origin] = other.origin
            else:
                values.append((one, other))
        choice.require_used(old.path)

        tracker = ProgressTracker(progress, array_bytes(old, twins) if progress else None)
        changes = TensorComparison(turned, new, twins, tracker).changes(rtol, atol)
        changed = [changes[name] for name in twins if name in changes]
        found = (change_of_value(y.name, x.value, y.value, rtol, atol) for x, y in values)
        changed += filter(None, found)
        tracker.finish()
        notes = [f"{one.path}: {note}" for one in (old, new) for note in reader_of(one).notes()]
        return Difference(added, removed, changed, len(twins) + len(values) - len(changed), notes)


def _names_of(aliases: Aliases, item: Item | None) -> tuple[str, ...]:
    """Return all that a pattern may choose an item by. As a tensor, its name could have dots."""
    if item is None:
        return ()
    return item.name, item.path, item.path.replace("/", "."), *aliases.of(item.origin)
