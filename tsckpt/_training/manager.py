"""The checkpoints of a training run."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tsckpt._api.draft import Draft
from tsckpt._api.loading import Wanted, load_together
from tsckpt._api.parts import Part, require_mergeable, write_part
from tsckpt._api.shares import share_of
from tsckpt._api.writing import walk
from tsckpt._core.collective import Collective, Group
from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError, NotFoundError, warn
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Path
from tsckpt._formats import registry
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.flatten import Tensors
from tsckpt._storage.connect import absolute, connect
from tsckpt._storage.paths import join
from tsckpt._training import metrics as step_metrics
from tsckpt._training.background import Background
from tsckpt._training.history import History
from tsckpt._training.pruning import Pruner
from tsckpt._training.restoring import restore_newest
from tsckpt._training.retention import Retention
from tsckpt._training.run_folder import RunFolder
from tsckpt._training.saving import Saver
from tsckpt._training.snapshot import Snapshots
from tsckpt._training.step_writer import StepWriter
from tsckpt._transfer.workers import Progress, ProgressTracker

_MAX_STEP = 10**18 - 1
_MAX_LOOKS = 10


class CheckpointManager:
    """Keeps step-numbered checkpoints in a folder, along with TensorFlow's `checkpoint` file.

    Retention keeps the last `max_to_keep` steps saved (None for all), every step that is a multiple
    of `keep_every`, and the step with the lowest or highest (`best_mode`) metric `keep_best`.
    Files are named `<checkpoint_name>-<step>`: by default as those in the folder are, or "ckpt".
    The other options mean what they do for `tsckpt.save`. Making a manager changes nothing on disk.
    With `group`, every rank makes the same calls of `save` and `restore`.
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
        object_graph: bool = False,
        group: Group | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if checkpoint_name is not None and (
            not checkpoint_name or {"/", "\\"} & set(checkpoint_name)
        ):
            raise InvalidArgumentError(
                f"checkpoint_name must be a file name, not {checkpoint_name!r}"
            )
        self._retention = Retention(max_to_keep, keep_every, keep_best, best_mode)
        self._run = RunFolder(*connect(absolute(directory), storage_options), checkpoint_name)
        # A state file lists prefixes, so steps cannot be files with endings.
        choices = [name for name in registry.writable_names() if not registry.named(name).ending]
        if format not in choices:
            raise InvalidArgumentError(f"a manager's format is one of {choices}, not {format!r}")
        self._format = registry.named(format)
        self._options = WriteOptions(durable, threads, max_shard_bytes, object_graph=object_graph)
        self._ranks, self._progress, self._storage_options = (
            Collective(group),
            progress,
            storage_options,
        )
        if self._ranks.size > 1:
            require_mergeable(self._format, self._run.folder)
        any_prefix = join(self._run.folder, ".any")
        # This refuses bad options now, and touches no file.
        Draft.at(
            self._run.fs, any_prefix, self._format, self._options, ProgressTracker(progress)
        ).close()
        self._pruner = Pruner(self._run, self._retention, threads)
        self._saver = Saver(self._run, self._pruner, durable)
        self._background, self._snapshots = Background(), Snapshots(threads)
        self._restored_step: int | None = None

    def save(
        self,
        step: int,
        tensors: Any,
        *,
        metrics: Mapping[str, float] | None = None,
        metadata: Mapping[str, Any] | None = None,
        background: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Saves a state as a step, and only then removes the steps that retention lets go.

        With `background`, it returns as soon as it has copied the tensors, into memory that it
        keeps for the next step until `close`. It first waits for an earlier background save, and
        raises if that failed. A failure that the program never catches makes it exit with 120.
        A signal's handler may call it, even in the middle of another save. Without `metrics`, a
        step that is saved again with the same state keeps its old ones. `progress` is for this
        call, in place of the manager's.
        """

        def begin() -> tuple[StepWriter, Tensors]:
            writer = self._begin(step, metrics, metadata, progress)
            return writer, walk(writer.prefix, tensors, self._options.object_graph)

        ranks = self._ranks
        writer, given = ranks.each("save in the background" if background else "save", begin)
        if ranks.size > 1:
            given = share_of(ranks, f"save of step {writer.step}", writer.prefix, given)
        if not background:
            return writer.write(ranks, given)
        snapshot = ranks.each("save: copy", lambda: self._snapshots.take(writer.prefix, given))
        other_ranks = ranks.for_background(self._background.finish)

        def write_and_recycle() -> None:
            try:
                snapshot.require_same_process(writer.prefix)
                writer.write(other_ranks, snapshot)
            finally:
                self._snapshots.recycle(snapshot)

        self._background.start(write_and_recycle, writer.prefix)

    def save_part(self, step: int, tensors: Any) -> Part:
        """Writes one rank's share of a step, as `tsckpt.save_part` does."""
        self._run.settle_name_for_saving()
        prefix, options = self._run.prefix(step := _checked_step(step)), self._options
        require_mergeable(self._format, prefix)
        self._saver.make_room(step)
        given = walk(prefix, tensors, options.object_graph)
        return write_part(self._run.fs, prefix, given, options, self._progress)

    def commit_parts(
        self,
        step: int,
        parts: Iterable[Part],
        *,
        metrics: Mapping[str, float] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Commits all ranks' shares as a step, which then counts like any that was saved."""
        self._begin(step, metrics, metadata, None).commit(parts)

    def restore(
        self,
        step: int | None = None,
        names: Iterable[str] | str | None = None,
        *,
        like: Any = None,
        into: Any = None,
        nested: bool = False,
        progress: Progress | None = None,
    ) -> Any:
        """Loads a step, by default the newest that is intact. The other arguments are `load`'s.

        It warns of each damaged step that it passes over, and raises if it finds none to load.
        """

        def begin() -> tuple[int | None, Wanted]:
            self.wait()
            number = None if step is None else _checked_step(step)
            return number, Wanted.checked(names, like, into, nested)

        number, wanted = self._ranks.each("restore", begin)

        def load_from(prefix: str) -> Any:
            def open_path() -> FormatReader:
                fs, path = connect(self._run.fs.address(prefix), self._storage_options)
                return open_reader(fs, path, True, self._options.threads)

            return load_together(self._ranks, open_path, wanted, progress or self._progress)

        if number is None:
            number, result = restore_newest(self._run, self._ranks, load_from, self._pruner.damaged)
        else:
            result = load_from(self._run.prefix(number))
        self._restored_step = number
        return result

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
            self._run.manager.close()

    def steps(self) -> list[int]:
        """The steps that are in the folder, ascending."""
        return sorted(self._history().in_order_of_saving())

    def latest_step(self) -> int | None:
        """The step that was saved last. After going back in a run, that is not the highest."""
        return next(reversed(self._history().in_order_of_saving()), None)

    def best_step(self) -> int | None:
        """The step with the best value of the metric `keep_best`, or None if there is no step.

        It raises if there is no such metric to go by, since `restore(None)` loads the latest step.
        """
        if (metric := self._retention.keep_best) is None:
            reason = "best_step() has no metric to go by; make the manager with keep_best=<name>"
            raise InvalidArgumentError(reason, path=self._run.folder)
        history = self._history()
        for _ in range(_MAX_LOOKS):  # the best may be pruned for a better one before it is read
            metrics_of = functools.partial(step_metrics.read, self._run, history.listing.fs)
            best = self._retention.best(steps := history.in_order_of_saving(), metrics_of)
            earlier, history = history, self._run.look()
            if history.listed == earlier.listed:
                break
        if steps and best is None:
            reason = f"no step has a number for the metric {metric!r}"
            latest = f"step {steps[-1]} has {dict(metrics_of(steps[-1]))}"
            raise NotFoundError(f"{reason}; {latest}", path=self._run.folder)
        return best

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that were saved with a step."""
        metrics = step_metrics.read(self._run, self._run.fs, step := _checked_step(step))
        if not metrics and not self._run.look().has(step):
            raise CheckpointNotFoundError(f"there is no step {step}", path=self._run.folder)
        return metrics

    def path(self, step: int) -> str:
        """A step's prefix, for `tsckpt.open` and the like."""
        return self._run.fs.address(self._run.prefix(_checked_step(step)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        """It reads nothing, as the folder may be far away."""
        retention, ranks = self._retention, self._ranks
        options = {**vars(retention), "best_mode": retention.keep_best and retention.best_mode}
        words = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        if ranks.size > 1:
            words.append(f"rank {ranks.rank} of {ranks.size}")
        details = ", ".join([self._format.name, *words])
        return f"<CheckpointManager {self._run.fs.address(self._run.folder)!r}: {details}>"

    def _history(self) -> History:
        """For the answers by which a run decides whether to start afresh."""
        history = self._run.look()
        for surprise in self._run.surprises(history):
            warn(surprise)
        return history

    def _begin(
        self, step: int, metrics: Any, metadata: Any, progress: Progress | None
    ) -> StepWriter:
        options = self._options._replace(metadata=checked_metadata(metadata))
        save = self._saver.begin(_checked_step(step), self._checked_metrics(metrics))
        self.wait()
        return StepWriter(
            self._run, self._saver, save, self._format, options, progress or self._progress
        )

    def _checked_metrics(self, metrics: Mapping[str, Any] | None) -> step_metrics.Metrics | None:
        if metrics is None:
            return None
        scores = step_metrics.to_floats(metrics, self._run.folder)
        if scores and (wanted := self._retention.keep_best) not in (None, *scores):
            warn(f"keep_best is {wanted!r}, but the metrics are {list(scores)}")
        return scores


def _checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if not 0 <= number <= _MAX_STEP:
        raise InvalidArgumentError(f"a step is a whole number from 0 up, not {step!r:.100}")
    return number
