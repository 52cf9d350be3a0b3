"""Takes along what a checkpoint holds beside its tensors, and notes what must be left behind."""

from dataclasses import dataclass

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core.text import listing
from tsckpt._values import leaf_types
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt._values.tree_spec import (
    Branch,
    Constant,
    constants_in,
    is_nested_at_slashes,
)
from tsckpt.tools import _hints
from tsckpt.tools._common.plain_values import as_tensor, is_text, plain_nodes_in
from tsckpt.tools._rewrite.destination import Destination
from tsckpt.tools._rewrite.source import Taken
from tsckpt.tools._rewrite.tensors import Rewrite
from tsckpt.tools._rewrite.tree_spec import following


def carry(
    source: Checkpoint,
    tree_spec: Branch | None,
    rewrite: Rewrite,
    destination: Destination,
    keep_text: bool,
) -> list[str]:
    """Give the destination the metadata and the structure, and return notes on what it lacks."""
    notes = _carry_metadata(source, destination)
    if tree_spec is not None:
        tree_spec = following(tree_spec, rewrite.new_names)
        if destination.format.holds_tree_spec:
            notes += _carry_tree_spec(tree_spec, destination)
        else:
            notes += _carry_as_tensors(source, tree_spec, rewrite, destination, keep_text)
    if not destination.format.holds_ties and (ties := rewrite.ties()):
        notes.append(
            f"{destination.format.name} cannot tie weights, so these are stored as copies of "
            f"others: {listing(list(ties))}"
        )
    return notes


def _carry_metadata(source: Checkpoint, destination: Destination) -> list[str]:
    metadata, holds = source.metadata, destination.format.holds_metadata
    destination.metadata = {key: value for key, value in metadata.items() if holds(key, value)}
    lost = {key: value for key, value in metadata.items() if not holds(key, value)}
    return [f"the {source.format} metadata is left out: {lost!r:.200}"] if lost else []


def _carry_tree_spec(tree_spec: Branch, destination: Destination) -> list[str]:
    destination.tree_spec = tree_spec
    plain = [path for path, value in constants_in(tree_spec) if value is not None]
    if plain and destination.format.is_for_publishing:
        return [f"plain values are kept in the header, for all to read: {listing(plain)}"]
    return []


def _carry_as_tensors(
    source: Checkpoint,
    tree_spec: Branch,
    rewrite: Rewrite,
    destination: Destination,
    keep_text: bool,
) -> list[str]:
    """Add the constants to the rewrite as tensors, which is how `save` would have stored them."""
    if is_nested_at_slashes(tree_spec):
        return []
    taken, lost = set(rewrite.new_names.values()), []
    for path, node in plain_nodes_in(tree_spec):
        if isinstance(node, Constant):
            is_wanted = leaf_types.is_array_leaf_type(node.leaf_type) and (
                keep_text or not is_text(node, path, source)
            )
            if is_wanted and path not in taken and (tensor := as_tensor(node.value)):
                rewrite.added[path] = tensor[0]
                taken.add(path)
            else:
                lost.append(path)
    for path in destination.cannot_hold(rewrite) if rewrite.added else ():
        if rewrite.added.pop(path, None) is not None:
            lost.append(path)
    note = f"{destination.format.name} holds no structure, so only names and tensors are kept"
    return [f"{note}; these values are left out: {listing(lost)}" if lost else note]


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
