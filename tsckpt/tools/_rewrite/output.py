"""Fits the result of `convert` or `average` to its format, writes it and reports on it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.text import listing
from tsckpt._transfer.workers import Progress
from tsckpt._values.leaf_types import is_array_leaf_type
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt._values.renaming import update_tree_spec
from tsckpt._values.tree_spec import Branch, Constant, TreeSpec, constants_in, is_nested_at_slashes
from tsckpt.tools import _hints
from tsckpt.tools._common.plain_values import as_tensor, is_text, map_leaves, plain_nodes_in
from tsckpt.tools._rewrite.destination import CheckedDestination
from tsckpt.tools._rewrite.source import SourceSelection
from tsckpt.tools._rewrite.tensors import Rewrite


@dataclass(frozen=True)
class Conversion:
    """The result of `convert` or `average`: what was written, or would be in a dry run.

    Attributes:
        path: The destination's path or prefix.
        format: The name of its format.
        nbytes: The total size of its tensors in bytes.
        written: The new name of each tensor that was written, by its old name.
        dropped: The names of the source's tensors that were left out.
        problems: Messages about the damage for which `salvage` dropped tensors.
        notes: Remarks on anything else that the destination lacks.
    """

    path: str
    format: str
    nbytes: int
    written: dict[str, str]
    dropped: list[str]
    problems: list[str]
    notes: list[str]


def write_output(
    selection: SourceSelection,
    rewrite: Rewrite,
    destination: CheckedDestination,
    keep_text: bool,
    hint: str,
    progress: Progress | None,
    dry_run: bool = False,
) -> Conversion:
    """Write the tensors with the metadata and the tree spec, and report what was kept and lost.

    If the format cannot hold a tensor, this raises an error that ends in `hint`, before anything
    is written. An object graph that it cannot hold is only dropped, with a note.
    """
    source, format, notes = selection.source, destination.format, selection.notes
    causes = destination.cannot_hold(rewrite)
    if GRAPH_KEY in rewrite.unbatched and (cause := causes.pop(GRAPH_KEY, None)):
        rewrite.drop(GRAPH_KEY)
        notes += f"the object graph, {GRAPH_KEY}, is left out: {cause}", _hints.USE_PLAIN_NAMES
    if causes:
        raise destination.unsupported_error(causes, hint)

    notes += _copy_metadata(source, destination)
    if selection.tree_spec is not None:
        tree_spec = update_tree_spec(selection.tree_spec, rewrite.new_names)
        if format.holds_tree_spec:
            notes += _copy_tree_spec(tree_spec, destination)
        else:
            notes += _add_constants_as_tensors(source, tree_spec, rewrite, destination, keep_text)
    if not format.holds_ties and (ties := rewrite.ties()):
        note = f"{format.name} cannot tie weights, so these are stored as copies of others"
        notes.append(f"{note}: {listing(list(ties))}")
    if not dry_run:
        destination.write(rewrite, progress)

    written, damage = rewrite.new_names | {name: name for name in rewrite.added}, selection.damage
    known = dict.fromkeys(rewrite.source) | damage.tensors
    dropped = [name for name in known if name not in written and name not in selection.inlined]
    return Conversion(
        destination.path, format.name, rewrite.nbytes, written, dropped, damage.problems, notes
    )


def _copy_metadata(source: Checkpoint, destination: CheckedDestination) -> list[str]:
    """Copy the metadata that the format can hold, and return a note on the rest."""
    metadata, holds = source.metadata, destination.format.holds_metadata
    destination.metadata = {key: value for key, value in metadata.items() if holds(key, value)}
    lost = {key: value for key, value in metadata.items() if not holds(key, value)}
    return [f"the {source.format} metadata is left out: {lost!r:.200}"] if lost else []


def _copy_tree_spec(tree_spec: Branch, destination: CheckedDestination) -> list[str]:
    """Copy the tree spec, and return notes on constants that change, or that a reader could see."""
    format, changed = destination.format, defaultdict(list)

    def storable(node: TreeSpec, path: str) -> TreeSpec:
        if isinstance(node, Constant):
            try:
                format.check_constant(node)
            except UnimplementedError:
                is_path = isinstance(node.value, PurePath)
                changed["strings" if is_path else "None"].append(path)
                return Constant(str(node.value) if is_path else None)
        return node

    destination.tree_spec = (
        tree_spec if format.holds_all_constants else map_leaves(tree_spec, storable)
    )
    notes = [
        f"{format.name} cannot hold these values, so they become {kind}: {listing(paths)}"
        for kind, paths in changed.items()
    ]
    plain = [path for path, node in constants_in(tree_spec) if node.value is not None]
    if plain and format.is_for_publishing:
        notes.append(f"plain values are kept in the header, for all to read: {listing(plain)}")
    return notes


def _add_constants_as_tensors(
    source: Checkpoint,
    tree_spec: Branch,
    rewrite: Rewrite,
    destination: CheckedDestination,
    keep_text: bool,
) -> list[str]:
    """Add a tree spec's constants to the rewrite as tensors, as `save` would have stored them.

    This is for a format that holds no tree spec. Returns a note on what is lost.
    """
    if is_nested_at_slashes(tree_spec):
        return []
    used_names, lost = set(rewrite.new_names.values()), []
    for path, node in plain_nodes_in(tree_spec):
        if isinstance(node, Constant):
            is_wanted = is_array_leaf_type(node.leaf_type) and (
                keep_text or not is_text(node, path, source)
            )
            if is_wanted and path not in used_names and (tensor := as_tensor(node.value)):
                rewrite.added[path] = tensor[0]
                used_names.add(path)
            else:
                lost.append(path)
    for path in destination.cannot_hold(rewrite) if rewrite.added else ():
        if rewrite.added.pop(path, None) is not None:
            lost.append(path)
    note = f"{destination.format.name} holds no structure, so only names and tensors are kept"
    return [f"{note}; these values are left out: {listing(lost)}" if lost else note]
