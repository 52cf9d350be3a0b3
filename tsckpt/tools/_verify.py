"""Finds all damage."""

from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.reader import handle_of
from tsckpt._core.errors import DataLossError, NotACheckpointError
from tsckpt._core.text import listing
from tsckpt._core.types import Path
from tsckpt._transfer.workers import Progress
from tsckpt.tools._aliases import Aliases
from tsckpt.tools._choice import Choice, Patterns
from tsckpt.tools._damage import find_damage
from tsckpt.tools._finite import find_damage_and_non_finite
from tsckpt.tools._reading import open_checkpoint


@dataclass(frozen=True)
class Verdict:
    """What `verify` found."""

    path: str
    format: str | None  # None if the damage keeps it from being opened
    tensor_count: int
    problems: list[str]  # each names the file, the tensor and the cause
    damaged: list[str]  # the tensors that have any
    notes: list[str] = field(default_factory=list)  # about what could not be checked or read

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems


def verify(
    path: Path,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    finite: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Verdict:
    """Checks every checksum, and that slices cover their tensors. `finite` finds NaN and Inf.

    `include` and `exclude` are globs that choose the tensors. The index is checked in any case.
    """
    try:
        source = open_checkpoint(path, storage_options)
    except NotACheckpointError:
        raise
    except DataLossError as error:
        return Verdict(str(path), None, 0, [str(error)], [])
    with source:
        catalog, choice, aliases = (
            handle_of(source).catalog,
            Choice(include, exclude),
            Aliases(source),
        )
        names, losses = choice.tensors(aliases), choice.losses(aliases)
        choice.require_used(source.path)
        damage = (find_damage_and_non_finite if finite else find_damage)(source, names, progress)
        damage.add([*losses, *catalog.index_problems()])
        notes = catalog.listing_notes()
        odd = [n for n in names if not catalog.entries[n].dtype and n not in damage.tensors]
        if odd:
            notes.append(f"tsckpt cannot give the values of {listing(odd)}")
        if not catalog.has_checksums:
            notes.append("it has no checksums, so altered values cannot be found")
        count = len({*names, *damage.tensors})
        return Verdict(
            source.path, source.format, count, damage.problems, list(damage.tensors), notes
        )
