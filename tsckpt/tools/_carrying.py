"""Takes along what a checkpoint holds beside its tensors, and notes what must be left behind."""

from tsckpt._api.reader import Checkpoint
from tsckpt._core.text import listing
from tsckpt._values.structure import Branch, constants_in, is_nested_at_slashes
from tsckpt.tools._destination import Destination
from tsckpt.tools._restructure import following
from tsckpt.tools._rewrite import Rewrite


def carry(
    source: Checkpoint, structure: Branch | None, rewrite: Rewrite, destination: Destination
) -> list[str]:
    """Gives the notes."""
    notes = _carry_metadata(source, destination)
    if structure is not None:
        notes += _carry_structure(following(structure, rewrite.new_names), destination)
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
    if destination.format.holds_structure:
        destination.structure = structure
        plain = [path for path, value in constants_in(structure) if value is not None]
        if plain and destination.format.ending:  # such a file is likely to be published
            return [f"plain values are kept in the header, for all to read: {listing(plain)}"]
        return []
    if is_nested_at_slashes(structure):
        return []
    note = f"{destination.format.name} holds no structure, so only names and tensors are kept"
    lost = [path for path, _ in constants_in(structure)]
    return [f"{note}; these values are left out: {listing(lost)}" if lost else note]
