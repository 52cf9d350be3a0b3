"""Which steps of a training run to keep. This only decides; it touches no files."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tsckpt._core.errors import InvalidArgumentError


@dataclass(frozen=True)
class Retention:
    """The manager's options on what to keep, checked."""

    max_to_keep: int | None
    keep_every: int | None
    keep_best: str | None
    best_mode: str

    def __post_init__(self) -> None:
        for name in "max_to_keep", "keep_every":
            value = getattr(self, name)
            if value is not None and (not hasattr(value, "__index__") or value < 1):
                raise InvalidArgumentError(f"{name} must be None or from 1 up, not {value!r}")
        if not isinstance(self.keep_best, str | None):
            raise InvalidArgumentError(
                f"keep_best names a metric, so it cannot be {self.keep_best!r}"
            )
        if self.best_mode not in ("min", "max"):
            raise InvalidArgumentError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")

    def choose(
        self, steps: Sequence[int], metrics: Callable[[int], Mapping[str, float]]
    ) -> tuple[set[int], int | None]:
        """The steps to keep, and the best, if that mattered. `steps` are in the order of saving."""
        if self.max_to_keep is None:
            return set(steps), None
        kept = set(steps[-self.max_to_keep :])
        if every := self.keep_every:
            kept.update([step for step in steps if step % every == 0])
        if self.keep_best is None or len(kept) == len(steps):
            return kept, None
        if (best := self.best(steps, metrics)) is not None:
            return kept | {best}, best
        if not any(self.keep_best in metrics(step) for step in steps):
            # The name may be misspelt, and then any step with other metrics could be the best.
            kept.update(filter(metrics, steps))
        return kept, None

    def best(
        self, steps: Sequence[int], metrics: Callable[[int], Mapping[str, float]]
    ) -> int | None:
        """The earliest of equals. A step whose metric is NaN or absent is never the best."""
        if self.keep_best is None:
            return None
        scores = {step: metrics(step).get(self.keep_best, math.nan) for step in steps}
        scored = [step for step in steps if not math.isnan(scores[step])]
        return (min if self.best_mode == "min" else max)(
            scored, key=scores.__getitem__, default=None
        )
