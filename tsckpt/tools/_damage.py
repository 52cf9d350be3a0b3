"""Which tensors cannot be read, and why."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core.errors import CheckpointError, MissingFileError
from tsckpt._transfer.workers import Meter, Progress
from tsckpt.tools._reading import array_bytes

Check = Callable[[Checkpoint, str, Meter], Iterable[CheckpointError]]


class Damage:
    """The problems of some tensors. `then` is a second check, for each tensor that is intact."""

    def __init__(
        self,
        source: Checkpoint,
        names: Collection[str],
        progress: Progress | None,
        then: Check | None = None,
    ) -> None:
        self.tensors: dict[str, None] = {}  # an ordered set
        errors: list[CheckpointError] = []
        meter = Meter(progress, array_bytes(source, names) * (2 if then else 1))
        problems = handle_of(source).find_problems(names, meter)
        for name in names:
            found = problems.get(name, [])
            if then and not found:
                found = list(then(source, name, meter))
            if found:
                self.tensors[name] = None
                errors += found
        if names:
            meter.finish()
        self.problems = _one_for_each_missing_file(errors)


def _one_for_each_missing_file(errors: list[CheckpointError]) -> list[str]:
    """The errors' texts. A missing file is named once, with a count of what else it held."""
    groups: dict[object, list[CheckpointError]] = defaultdict(list)
    for error in errors:
        groups[error.path if isinstance(error, MissingFileError) else id(error)].append(error)
    return [
        f"{first} and {len(others):,} more" if others else str(first)
        for first, *others in groups.values()
    ]
