"""Which tensors cannot be read, and why."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.errors import CheckpointError, MissingFileError
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt.tools._reading import array_bytes


class Damage:
    """The problems of some tensors, and of their files."""

    def __init__(self, errors: Mapping[str, list[CheckpointError]]) -> None:
        self.tensors = dict.fromkeys(errors)  # an ordered set
        self._errors = [*itertools.chain(*errors.values())]

    def add(self, errors: Iterable[CheckpointError]) -> None:
        for error in errors:
            self._errors.append(error)
            if error.tensor is not None:
                self.tensors[error.tensor] = None

    @property
    def problems(self) -> list[str]:
        return _one_for_each_missing_file(self._errors)


def find_damage(source: Checkpoint, names: Collection[str], progress: Progress | None) -> Damage:
    tracker = ProgressTracker(progress, array_bytes(source, names) if progress else None)
    damage = Damage(reader_of(source).find_problems(names, tracker))
    if names:
        tracker.finish()
    return damage


def _one_for_each_missing_file(errors: list[CheckpointError]) -> list[str]:
    """The errors' texts. A missing file is named once, with a count of what else it held."""
    groups: dict[object, list[CheckpointError]] = defaultdict(list)
    for error in errors:
        groups[error.path if isinstance(error, MissingFileError) else id(error)].append(error)
    return [
        f"{first} and {len(others):,} more" if others else str(first)
        for first, *others in groups.values()
    ]
