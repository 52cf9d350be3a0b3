"""The checkpoints of a training run."""

import functools
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tsckpt._api.reader import load
from tsckpt._api.writer import Writer, save
from tsckpt._core.errors import (
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
    has_overwritten,
    note_overwritten,
)
from tsckpt._core.types import Path
from tsckpt._formats import registry
from tsckpt._storage.connect import absolute, connect
from tsckpt._storage.paths import join
from tsckpt._training.background import Background
from tsckpt._training.parts import Part, commit_parts, save_part
from tsckpt._training.retention import Retention
from tsckpt._training.run_folder import History, RunFolder
from tsckpt._training.snapshot import Snapshots
from tsckpt._values import nests

_MAX_STEP = 10**18 - 1


class CheckpointManager:
    """Keeps step-numbered checkpoints in a folder, along with TensorFlow's `checkpoint` file.

    Retention keeps the last `max_to_keep` steps saved (None for all), every step that is a multiple
    of `keep_every`, and the step with the lowest or highest (`best_mode`) metric `keep_best`.
    Files are named `<checkpoint_name>-<step>`: by default as those in the folder are, or "ckpt".
    The other options mean what they do for `tsckpt.save`. Making a manager changes nothing on disk.
    """

    def __init__(
        self,
        directory: Path,
        max_to_keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best_mode: str = "min",
        checkpoint_name: str | None = None,
        format: str = "v2",
        durable: bool = True,
        max_shard_bytes: int | None = None,
        threads: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if checkpoint_name is not None and (
            not checkpoint_name or {"/", "\\"} & set(checkpoint_name)
        ):
            raise InvalidArgumentError(
                f"checkpoint_name must be a file name, not {checkpoint_name!r}"
            )
        self._retention = Retention(max_to_keep, keep_every, keep_best, best_mode)
        self._run = RunFolder(
            *connect(absolute(directory), storage_options), checkpoint_name, durable
        )
        # A state file lists prefixes, so steps cannot be files with endings.
        choices = [name for name in registry.writable_names() if not registry.named(name).ending]
        if format not in choices:
            raise InvalidArgumentError(f"a manager's format is one of {choices}, not {format!r}")
        self._format = registry.named(format)
        self._layout: dict[str, Any] = {"format": format, "max_shard_bytes": max_shard_bytes}
        self._durable, self._threads, self._storage_options = durable, threads, storage_options
        any_prefix = join(self._run.folder, ".any")
        Writer(any_prefix, **self._layout, **self._access).abort()  # refuses bad options now
        self._background, self._snapshots = Background(), Snapshots(threads)
        self._damaged: set[int] = set()
        self._restored_step: int | None = None

    def save(
        self,
        step: int,
        tensors: Any,
        *,
        metrics: Mapping[str, float] | None = None,
        background: bool = False,
    ) -> None:
        """Saves a step, and only then removes the steps that retention lets go.

        With `background`, it returns as soon as it has copied the tensors, into memory that it
        keeps for the next step until `close`. It first waits for an earlier background save, and
        raises if that failed.
        """
        self.wait()
        step, scores = _checked_step(step), self._checked_metrics(metrics)
        path = self.path(step)

        def write(values: Any) -> None:
            with self._run.writing(step):
                save(path, values, durable=self._durable, **self._layout, **self._access)
            self._record(step, scores)

        def write_and_recycle() -> None:
            try:
                write(snapshot)
            finally:
                self._snapshots.recycle(snapshot)

        if background:
            snapshot = self._snapshots.take(path, tensors)
            self._background.start(write_and_recycle)
        else:
            write(tensors)

    def save_part(self, step: int, tensors: Any) -> Part:
        """Writes one rank's share of a step, as `tsckpt.save_part` does. It is not sharded."""
        if not self._format.can_merge:
            raise InvalidArgumentError("only V2 can be saved in parts", path=self.path(step))
        return save_part(self.path(step), tensors, durable=self._durable, **self._access)

    def commit_parts(
        self, step: int, parts: Iterable[Part], *, metrics: Mapping[str, float] | None = None
    ) -> None:
        """Commits all ranks' shares as a step, which then counts like any that was saved."""
        self.wait()
        step, scores = _checked_step(step), self._checked_metrics(metrics)
        with self._run.writing(step):
            commit_parts(
                self.path(step), parts, durable=self._durable, storage_options=self._storage_options
            )
        self._record(step, scores)

    def restore(
        self,
        step: int | None = None,
        names: Iterable[str] | str | None = None,
        *,
        like: Any = None,
        into: Any = None,
    ) -> Any:
        """Loads a step, by default the newest that is intact. The other arguments are `load`'s.

        It warns of each damaged step that it passes over, and raises if it finds none to load.
        """
        self.wait()
        names = None if names is None else nests.to_names(names)
        if step is None:
            candidates = self._run.history().in_order_of_saving(with_lost=True)
        else:
            candidates = [_checked_step(step)]
        if not candidates:
            raise CheckpointNotFoundError("there is no step to restore", path=self._run.folder)
        overwritten = False
        for candidate in reversed(candidates):
            try:
                result = load(self.path(candidate), names, like=like, into=into, **self._access)
            except BaseException as error:
                if overwritten := overwritten or has_overwritten(error):
                    note_overwritten(error)
                is_damage = isinstance(error, DataLossError | CheckpointNotFoundError)
                if step is not None or not is_damage:
                    raise
                warnings.warn(
                    f"step {candidate} is not intact: {error}", RuntimeWarning, stacklevel=2
                )
                self._damaged.add(candidate)
                damage = str(error)
            else:
                self._restored_step = candidate
                return result
        raise DataLossError(f"no step is intact; in the oldest, {damage}", path=self._run.folder)

    @property
    def restored_step(self) -> int | None:
        """The step that `restore` last loaded."""
        return self._restored_step

    def wait(self) -> None:
        """Waits for a background save, and raises if it failed."""
        self._background.wait()

    def close(self) -> None:
        """Waits, and frees the memory of background saves. The manager can still be used."""
        try:
            self.wait()
        finally:
            self._snapshots.free()

    def steps(self) -> list[int]:
        """The steps that are in the folder, ascending."""
        return sorted(self._history().present)

    def latest_step(self) -> int | None:
        """The step that was saved last. After going back in a run, that is not the highest."""
        return next(reversed(self._history().in_order_of_saving()), None)

    def best_step(self) -> int | None:
        """The step that `keep_best` favours."""
        return self._retention.best(self._history().in_order_of_saving(), self._run.metrics)

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that were saved with a step."""
        metrics = self._run.metrics(_checked_step(step))
        if not metrics and step not in self._run.history().present:
            raise CheckpointNotFoundError(f"there is no step {step}", path=self._run.folder)
        return metrics

    def path(self, step: int) -> str:
        """A step's prefix, for `tsckpt.open` and the like."""
        return self._run.prefix(_checked_step(step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _access(self) -> dict[str, Any]:
        return {"threads": self._threads, "storage_options": self._storage_options}

    def _history(self) -> History:
        """For the answers by which a run decides whether to start afresh."""
        history = self._run.history()
        for surprise in self._run.surprises(history):
            warnings.warn(surprise, RuntimeWarning, stacklevel=3)
        return history

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        """Listing a step is what makes it count, so its metrics come first."""
        self._run.write_metrics(step, metrics)
        self._damaged.discard(step)
        history = self._run.history(newest=step)
        # Steps stay listed until they are gone, so that after a crash their removal is finished.
        self._run.write_state(history)
        self._run.tidy(list(history.saved_at))
        kept = self._kept([old for old in history.saved_at if old in history.present])
        if doomed := [old for old in history.saved_at if old not in kept]:
            for old in doomed:
                self._run.remove(old)
                del history.saved_at[old]
            self._run.write_state(history)

    def _kept(self, steps: list[int]) -> set[int]:
        """A damaged step takes no intact one's place, and one that cannot be judged stays."""
        unjudged = set()

        @functools.cache
        def metrics(step: int) -> dict[str, float]:
            try:
                return self._run.metrics(step)
            except DataLossError as error:
                warnings.warn(f"{error}; step {step} is kept", RuntimeWarning, stacklevel=1)
                unjudged.add(step)
                return {}

        intact = [step for step in steps if step not in self._damaged]
        return (
            self._retention.kept(steps, metrics) | self._retention.kept(intact, metrics) | unjudged
        )

    def _checked_metrics(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        try:
            scores = {str(name): float(value) for name, value in (metrics or {}).items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"metrics must map names to numbers: {error}") from None
        if scores and (wanted := self._retention.keep_best) not in (None, *scores):
            message = f"keep_best is {wanted!r}, but the metrics are {list(scores)}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return scores


def _checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if not 0 <= number <= _MAX_STEP:
        raise InvalidArgumentError(f"a step is a whole number from 0 up, not {step!r:.100}")
    return number
