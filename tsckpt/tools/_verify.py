"""Finds all damage."""

from dataclasses import dataclass
from typing import Any

from tsckpt._api.reader import handle_of
from tsckpt._core.errors import DataLossError, NotACheckpointError
from tsckpt._core.types import Path
from tsckpt._transfer.workers import Progress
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

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems


def verify(
    path: Path,
    *,
    finite: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Verdict:
    """Checks every checksum, and that slices cover their tensors. `finite` finds NaN and Inf."""
    try:
        source = open_checkpoint(path, storage_options)
    except NotACheckpointError:
        raise
    except DataLossError as error:
        return Verdict(str(path), None, 0, [str(error)], [])
    with source:
        find = find_damage_and_non_finite if finite else find_damage
        damage = find(source, list(source), progress)
        problems = [*map(str, handle_of(source).catalog.index_problems()), *damage.problems]
        count = len(source)
        return Verdict(source.path, source.format, count, problems, list(damage.tensors))
