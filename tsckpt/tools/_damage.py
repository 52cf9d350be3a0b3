"""Which tensors cannot be read, and why."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from tsckpt._storage.source import MissingFileError
from tsckpt._transfer.workers import Meter, Progress
from tsckpt.errors import CheckpointError
from tsckpt.tools._input import Input

Check = Callable[[Input, str, Meter], Iterable[CheckpointError]]


class Damage:
    """`then` is a second pass over each tensor that is intact."""

    def __init__(
        self,
        source: Input,
        names: Collection[str],
        progress: Progress | None,
        then: Check | None = None,
    ) -> None:
        self.tensors: dict[str, None] = {}  # an ordered set
        errors: list[CheckpointError] = []
        meter = Meter(progress, source.catalog.weight(names, {}) * (2 if then else 1))
        for name in names:
            found = list(source.catalog.tensor_problems(name, source.threads, meter))
            if found := found or (list(then(source, name, meter)) if then else []):
                self.tensors[name] = None
                errors += found
        if names:
            meter.finish()
        self.problems = _one_for_each_missing_file(errors)


def _one_for_each_missing_file(errors: list[CheckpointError]) -> list[str]:
    def topic(error: CheckpointError) -> str:
        return (
            str(error).partition("; it holds ")[0]
            if isinstance(error, MissingFileError)
            else str(error)
        )

    counts = Counter(map(topic, errors))
    firsts: dict[str, str] = {}
    for error in errors:
        firsts.setdefault(topic(error), str(error))
    return [
        text + f" and {counts[key] - 1:,} more" * (counts[key] > 1) for key, text in firsts.items()
    ]
