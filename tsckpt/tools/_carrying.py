"""Takes along what a checkpoint holds beside its tensors, and notes what must be left behind."""

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core.text import listing
from tsckpt._values import forms
from tsckpt._values.structure import (
    Branch,
    Constant,
    constants_in,
    is_nested_at_slashes,
)
from tsckpt.tools._destination import Destination
from tsckpt.tools._plain_values import as_tensor, is_text, plain_nodes_in
from tsckpt.tools._restructure import following
from tsckpt.tools._rewrite import Rewrite


def carry(
    source: Checkpoint,
    structure: Branch | None,
    rewrite: Rewrite,
    destination: Destination,
    keep_text: bool,
) -> list[str]:
    """Give the destination the metadata and the structure, and return notes on what it lacks."""
    notes = _carry_metadata(source, destination)
    if structure is not None:
        structure = following(structure, rewrite.new_names)
        if destination.format.holds_structure:
            notes += _carry_structure(structure, destination)
        else:
            notes += _carry_as_tensors(source, structure, rewrite, destination, keep_text)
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


def _carry_structure(structure: Branch, destination: Destination) -> list[str]:
    destination.structure = structure
    plain = [path for path, value in constants_in(structure) if value is not None]
    if plain and destination.format.is_for_publishing:
        return [f"plain values are kept in the header, for all to read: {listing(plain)}"]
    return []


def _carry_as_tensors(
    source: Checkpoint,
    structure: Branch,
    rewrite: Rewrite,
    destination: Destination,
    keep_text: bool,
) -> list[str]:
    """Add the constants to the rewrite as tensors, which is how `save` would have stored them."""
    if is_nested_at_slashes(structure):
        return []
    taken, lost = set(rewrite.new_names.values()), []
    for path, node in plain_nodes_in(structure):
        if isinstance(node, Constant):
            is_wanted = forms.is_array_form(node.form) and (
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
