"""Finds all damage in one checkpoint."""

from dataclasses import dataclass, field

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.text import listing
from tsckpt._transfer.workers import Progress
from tsckpt.tools._aliases import Aliases
from tsckpt.tools._choice import Choice
from tsckpt.tools._damage import find_damage
from tsckpt.tools._finite import find_damage_and_non_finite


@dataclass(frozen=True)
class Verdict:
    """What `verify` found in a checkpoint, or in all that a folder holds."""

    path: str
    format: str | None  # of a folder's first checkpoint; None if damage keeps all from opening
    tensor_count: int
    problems: list[str]  # each names the file, the tensor and the cause
    damaged: list[str]  # the tensors that have any
    notes: list[str] = field(default_factory=list)  # about what could not be checked or read
    checkpoints: list["Verdict"] = field(default_factory=list)  # of each one in a folder

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems


def check(source: Checkpoint, choice: Choice, finite: bool, progress: Progress | None) -> Verdict:
    """Check the chosen tensors of an open checkpoint, and all else that its files hold."""
    reader, aliases = reader_of(source), Aliases(source)
    names, missing = choice.tensors(aliases), choice.missing(aliases)
    damage = (find_damage_and_non_finite if finite else find_damage)(source, names, progress)
    damage.add([*missing, *reader.index_problems()])
    notes = reader.listing_notes()
    if odd := [n for n in names if not reader.entries[n].dtype and n not in damage.tensors]:
        notes.append(f"tsckpt cannot give the values of {listing(odd)}")
    if not reader.has_checksums:
        notes.append("it has no checksums, so altered values cannot be found")
    count = len({*names, *damage.tensors})
    return Verdict(source.path, source.format, count, damage.problems, list(damage.tensors), notes)
