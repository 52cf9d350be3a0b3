"""The `diff` command, which compares two checkpoints of any formats."""

from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.checkpoint import reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.errors import InvalidArgumentError, without_traceback
from tsckpt._core.types import Path
from tsckpt._formats.registry import format_of
from tsckpt._transfer.workers import Progress
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt._values.patterns import Patterns, RenameRules, apply_renames
from tsckpt.tools._common.names import NameFilter
from tsckpt.tools._common.reading import new_tracker, open_checkpoint, shard_set_of
from tsckpt.tools._common.transposing import transposed_view
from tsckpt.tools._compare.pairing import CheckpointValues, NamedValue, Pairing, moved_fields
from tsckpt.tools._compare.values import Change, TensorComparison, compare_values


@dataclass(frozen=True)
class Difference:
    """The result of `diff`.

    Attributes:
        added: The names of the values that only `b` has.
        removed: The names of the values that only `a` has.
        changed: A `Change` for each value that both have, and that differs.
        unchanged_count: The number of values that are equal, within the tolerance.
        notes: Remarks on what either checkpoint holds that was not compared.
    """

    added: list[str]
    removed: list[str]
    changed: list[Change]
    unchanged_count: int
    notes: list[str] = field(default_factory=list)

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
    rename: RenameRules = (),
    transpose: Patterns = (),
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Difference:
    """Compare the tensors and plain values of two checkpoints, whatever their formats.

    Two numbers are equal if `|a - b| <= atol + rtol * |b|`, or if both are NaN. A different dtype
    is a change even if the values are equal. Metadata and container types are not compared.

    Args:
        a: The old checkpoint, given by any path that `tsckpt.open` accepts.
        b: The new checkpoint.
        include: A glob, or several. If given, only values that match are compared. A glob may
            match a value's name in either checkpoint.
        exclude: A glob, or several, for values to leave out.
        rename: Patterns and replacements for the names in `a`, as in `convert`. The result has the
            new names.
        transpose: A glob, or several, for the tensors of `a` whose axes are reversed first.
        rtol: The tolerance relative to the values in `b`.
        atol: The absolute tolerance.
        progress: A function that is called with `(done_bytes, total_bytes)` as the work advances.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Difference`, whose `same` says whether the checkpoints are equal.

    Raises:
        CheckpointNotFoundError: A checkpoint, or one of its files, is missing.
        DataLossError: A checkpoint is damaged.
        InvalidArgumentError: A tolerance is negative, a pattern matches nothing, or `rename` gives
            two values the same name.

    Example:
        >>> import tsckpt
        >>> tsckpt.save("old", {"w": [1.0, 2.0]})
        >>> tsckpt.save("new", {"w": [1.0, 2.5], "step": 1})
        >>> difference = tsckpt.tools.diff("old", "new")
        >>> difference.added, [(c.name, c.max_difference) for c in difference.changed]
        (['step'], [('w', 0.5)])
    """
    if not (rtol >= 0 and atol >= 0):
        raise InvalidArgumentError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    # Two shards of one set are compared as files, since both would open the same whole set.
    single_shard = a != b and shard_set_of(a) is not None and shard_set_of(a) == shard_set_of(b)
    with (
        open_checkpoint(a, storage_options, single_shard) as old,
        open_checkpoint(b, storage_options, single_shard) as new,
    ):
        before, after = CheckpointValues(old), CheckpointValues(new)
        name_filter = NameFilter(include, exclude)
        for side in before, after:
            for error in name_filter.missing_errors(side.aliases):
                raise without_traceback(error)
        new_names = {name: name for name in (*old, *before.constants)}
        moved = moved_fields(before.tree_spec, after.tree_spec)
        new_names.update(pair for pair in moved if pair[0] in new_names)
        new_names = apply_renames(old.path, new_names, rename) if rename else new_names
        view = transposed_view(before.aliases, transpose, {name: new_names[name] for name in old})

        # Pair tensors of the same name directly, the usual case. `Pairing` does the rest.
        in_new = reader_of(new).entries
        tensors = {name: new_names[name] for name in old if new_names[name] in in_new}
        paired = set(tensors.values())
        # Only TensorFlow uses the object graph, so its absence from another format is no change.
        could_have_graphs = all(format_of(reader_of(one)).holds_object_graph for one in (old, new))
        ignored = () if could_have_graphs else (GRAPH_KEY,)
        old_rest = {n: to for n, to in new_names.items() if n not in tensors and n not in ignored}
        new_rest = {n: n for n in (*new, *after.constants) if n not in paired and n not in ignored}
        pairing = Pairing(old, new, [*before.items(old_rest, view)], [*after.items(new_rest, new)])

        def accepts(a: NamedValue | None, b: NamedValue | None) -> bool:
            return not name_filter or name_filter.accepts(*before.names_of(a), *after.names_of(b))

        if name_filter:
            tensors = {
                name: to
                for name, to in tensors.items()
                if name_filter.accepts(*before.aliases.names_of(name), *after.aliases.names_of(to))
            }
        removed = [item.name for item in pairing.removed if accepts(item, None)]
        added = [item.name for item in pairing.added if accepts(None, item)]
        values = []  # the pairs in which at least one side is not a stored tensor
        for one, other in (pair for pair in pairing.pairs if accepts(*pair)):
            if isinstance(one.value, StoredTensor) and isinstance(other.value, StoredTensor):
                tensors[one.origin] = other.origin
            else:
                values.append((one, other))
        name_filter.require_all_matched(old.path)

        tracker = new_tracker(old, tensors, progress)
        changes = TensorComparison(view, new, tensors, tracker).changes(rtol, atol)
        changed = [changes[name] for name in tensors if name in changes]
        found = (compare_values(y.name, x.value, y.value, rtol, atol) for x, y in values)
        changed += filter(None, found)
        tracker.finish()
        notes = [
            f"{one.path}: {note}"
            for one in (old, new)
            for note in reader_of(one).notes() + reader_of(one).rank_notes()
        ]
        return Difference(added, removed, changed, len(tensors) + len(values) - len(changed), notes)
