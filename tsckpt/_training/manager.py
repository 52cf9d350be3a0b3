"""`CheckpointManager`, which keeps the checkpoints of a training run."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from tsckpt._api.loading import LoadRequest, load_on_all_ranks
from tsckpt._api.parts import Part, new_part, results_in
from tsckpt._core.collective import Group
from tsckpt._core.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    has_overwritten,
    warn,
)
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Path
from tsckpt._formats import registry
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.flatten import FlatState, flatten
from tsckpt._save.parts import require_mergeable
from tsckpt._save.pipeline import SavePlan, plan_save, ranks_of, require_format_for
from tsckpt._save.write import Destination
from tsckpt._storage.connect import absolute, connect
from tsckpt._storage.paths import join
from tsckpt._training import editing
from tsckpt._training import metrics as step_metrics
from tsckpt._training.background import BackgroundSaves
from tsckpt._training.incremental import History
from tsckpt._training.policy import SavePolicy
from tsckpt._training.restoring import restore_newest
from tsckpt._training.retention import Pruner, Retention, best_step
from tsckpt._training.rewind import RewindTracker
from tsckpt._training.run import RunDirectory, RunState, check_name, checked_step
from tsckpt._training.saving import SaveRequest, StepSaver
from tsckpt._training.snapshot import Snapshot, Snapshots
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.adaptation import Adaptation
from tsckpt._values.patterns import Patterns, RenameRules

_MAX_READS = 10


class CheckpointManager:
    """Keeps step-numbered checkpoints in a directory, and prunes the old ones.

    The directory also gets TensorFlow's `checkpoint` state file, which lists the steps. Making a
    manager changes nothing on disk. As a context manager, it calls `close` on exit.

    Args:
        directory: The run's folder, as a local path or a URL.
        max_to_keep: How many of the most recently saved steps to keep. By default, all.
        save_every: Have `should_save` say yes to each step that is a multiple of this.
        save_every_seconds: Also once this long has passed since the last save.
        save_on_signal: Also after this signal, or any of a list, has come to any rank. Its handler
            is set at once, and only sets a flag. See `preempted`.
        keep_every: Also keep every step that is a multiple of this.
        keep_best: Also keep the step with the best value of the metric of this name.
        best_mode: "min" if the lowest value is the best, or "max".
        checkpoint_name: Steps are named `<checkpoint_name>-<step>`. By default the manager adopts
            the steps that it finds, or else uses "ckpt". If several share a folder, name each.
        format: "v2" or "v1".
        durable: Whether to sync the files, so that a save outlasts a power loss.
        max_shard_bytes: Spread each step's data over files of about this size at most.
        incremental: Whether a step reuses the files of an earlier one for the tensors that have not
            changed. It is still a whole checkpoint by itself. Only for V2.
        object_graph: Whether to add what `tf.train.Checkpoint` needs to restore the tensors.
        group: The ranks of a job, such as `tsckpt.torch.group()`. Every rank then makes the same
            calls of `should_save`, `save`, `restore`, `pin`, `unpin` and `remove`. Only for V2.
        threads: The most threads to use. By default, one for each usable CPU, up to 8.
        progress: Called as `progress(done_bytes, total_bytes)` during saves and restores. A
            background save calls it in its own thread.
        storage_options: Passed to fsspec, for a URL.

    Raises:
        InvalidArgumentError: An option is wrong.

    Example:
        >>> import numpy as np, tsckpt
        >>> state = {"weights": np.zeros(3), "step": 0}
        >>> with tsckpt.CheckpointManager("run", max_to_keep=2, save_every=10) as manager:
        ...     if manager.steps():
        ...         state = manager.restore(into=state)
        ...     for step in range(state["step"] + 1, 31):
        ...         state["step"] = step
        ...         if manager.should_save(step):
        ...             manager.save(step, state, background=True)
        >>> manager.steps()
        [20, 30]
    """

    def __init__(
        self,
        directory: Path,
        max_to_keep: int | None = None,
        *,
        save_every: int | None = None,
        save_every_seconds: float | None = None,
        save_on_signal: int | Iterable[int] | None = None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best_mode: str = "min",
        checkpoint_name: str | None = None,
        format: str = "v2",
        durable: bool = True,
        max_shard_bytes: int | None = None,
        incremental: bool = False,
        object_graph: bool = False,
        group: Group | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        check_name(checkpoint_name)
        self._retention = Retention(max_to_keep, keep_every, keep_best, best_mode)
        self._run = RunDirectory(*connect(absolute(directory), storage_options), checkpoint_name)
        choices = [one.name for one in registry.FORMATS if one.has_prefix]  # as a state file lists
        if format not in choices:
            raise InvalidArgumentError(f"a manager's format is one of {choices}, not {format!r}")
        if incremental and format != "v2":
            raise InvalidArgumentError(f"incremental steps need the format 'v2', not {format!r}")
        self._format = registry.named(format)
        self._options = WriteOptions(durable, threads, max_shard_bytes, object_graph=object_graph)
        self._ranks, self._storage_options = ranks_of(group), storage_options
        self._rank_shown = "" if group is None else f"rank {group.rank} of {group.size}"
        require_format_for(self._ranks, self._format, self._run.folder)
        self._destination(join(self._run.folder, ".any")).check_options()
        self._progress = progress
        ProgressTracker(progress)  # refuses one that cannot be called
        self._pruner = Pruner(self._run, self._retention, threads)
        self._history = History(self._run, self._pruner, self._options) if incremental else None
        self._saver = StepSaver(self._run, self._pruner, durable, self._history)
        self._background, self._snapshots = BackgroundSaves(), Snapshots(threads)
        self._restored_step: int | None = None
        self._rewinds = RewindTracker()
        self._policy = SavePolicy(self._ranks, save_every, save_every_seconds, save_on_signal)
        self._policy.signals.start()

    def should_save(self, step: int) -> bool:
        """Return whether to save a step, by `save_every`, `save_every_seconds` or `save_on_signal`.

        Once the time has passed or the signal has come, it is true until the next save. In a group,
        every rank must call it at every step, and all get the same answer without waiting.
        After `restore`, the step also tells the manager whether the run has gone back.

        Args:
            step: The step that the loop has come to.

        Raises:
            InvalidArgumentError: The step is not a whole number from 0 up.
        """
        self._rewinds.record_step(step := checked_step(step))
        return self._policy.should_save(step)

    @property
    def preempted(self) -> bool:
        """Whether the signal has come to any rank. One `should_save` sets it on all."""
        return self._policy.is_preempted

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
        """Save a state as a step, and only then prune the steps that retention does not keep.

        It first waits for any background save. Without a group, a signal handler may call it, even
        in the middle of another save.

        Args:
            step: A whole number from 0 up. A step that exists is replaced atomically.
            tensors: The state, as for `tsckpt.save`.
            metrics: Numbers by name, for `keep_best` and `metrics`. Without them, a step that is
                saved again with the same state keeps its old ones.
            metadata: A JSON object of your own, which `Checkpoint.metadata` returns.
            background: Whether to return as soon as the tensors are copied. The copy's memory is
                kept for the next step until `close`. An error is raised by the next `save`,
                `restore`, `wait` or `close`. If none catches it, the process exits with status 120.
            progress: A callback for this save, in place of the manager's.

        Raises:
            InvalidArgumentError: The step or a metric is wrong, or a value cannot be saved.
            UnimplementedError: The format cannot hold a tensor's dtype, or the metadata.
            OSError: The storage failed, in this save or in the background save before it.
        """
        ranks, progress = self._ranks, progress or self._progress

        def check_and_flatten() -> tuple[SaveRequest, FlatState]:
            request = self._new_request(step, metrics, metadata, tensors)
            return request, flatten(tensors, request.destination.prefix, self._options.object_graph)

        with ranks.call():
            stage = "save in the background" if background else "save"
            request, state = ranks.each(stage, check_and_flatten)
            destination, stage = request.destination, f"save of step {request.step}"
            plan = plan_save(ranks, stage, self._run.prefix(0), destination, state)
            # This may well be refused, which should not show only at the next save.
            is_over_a_pin = request.rewind and request.step in request.rewind.pinned
            if background and not is_over_a_pin:
                snapshot = self._snapshots.take(destination.prefix, plan.state)
                plan = plan._replace(state=snapshot.state)
                ranks.defer(lambda: self._start_saving(request, plan, snapshot, progress))
            else:
                self._saver.save(request, ranks, plan, progress)
        self._policy.record_save()

    def save_part(self, step: int, tensors: Any) -> Part:
        """Write one process's share of a step. It stays hidden until `commit_parts`.

        Args:
            step: The step that the part is for.
            tensors: A state, as for `tsckpt.save_part`.

        Returns:
            The receipt to send to the process that commits.

        Raises:
            InvalidArgumentError: The step is wrong, a value cannot be saved, or the format is V1.
            OSError: The storage failed.
        """
        self._run.settle_name_for_saving()
        destination = self._destination(self._run.prefix(step := checked_step(step)))
        require_mergeable(self._format, destination.prefix)
        self._saver.make_room(step)
        return new_part(destination, tensors, self._progress)

    def commit_parts(
        self,
        step: int,
        parts: Iterable[Part],
        *,
        metrics: Mapping[str, float] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Commit parts as a step, which then counts like any other that was saved.

        Args:
            step: The step that was given to `save_part`.
            parts: The receipts that `save_part` returned.
            metrics: Numbers by name, as for `save`.
            metadata: A JSON object of your own, which `Checkpoint.metadata` returns.

        Raises:
            InvalidArgumentError: The parts overlap, conflict or leave a gap.
            NotFoundError: A part's files are not there.
            OSError: The storage failed.
        """
        request = self._new_request(step, metrics, metadata)
        self._saver.commit_parts(request, results_in(parts, request.destination))
        self._policy.record_save()

    def restore(
        self,
        step: int | None = None,
        names: Iterable[str] | str | None = None,
        *,
        like: Any = None,
        into: Any = None,
        nested: bool = False,
        rename: RenameRules = (),
        exclude: Patterns = (),
        resize: Patterns = (),
        cast: bool = False,
        device: Any = None,
        strict: bool = True,
        progress: Progress | None = None,
    ) -> Any:
        """Load a step, by default the newest that is intact. It warns of each damaged one it skips.

        If the run goes on from an earlier step than its latest, the next save marks the later ones
        as abandoned. Those are pruned first, and are only ever restored by their number.

        Args:
            step: The step to load. If it is given, there is no falling back to another.
            names: Load only these tensors, or those in these scopes.
            like: Return new values in the same nesting as this template.
            into: Restore this state in place, as `tsckpt.load` does.
            nested: Whether to return the state in the containers that it was saved in.
            rename: Changes the stored names. From here to `strict`, see `tsckpt.load`.
            exclude: Globs for the names that are neither read nor missed.
            resize: Globs for the tensors that may differ in shape.
            cast: Whether to convert floats to their target's float type.
            device: Where the PyTorch tensors that are on `meta` get their memory.
            strict: If false, load what fits, and warn of the rest.
            progress: A callback for this call, in place of the manager's.

        Returns:
            What `tsckpt.load` returns. `restored_step` then says which step that was.

        Raises:
            NotFoundError: There is no step, or it lacks a tensor that is asked for.
            DataLossError: The step that was given is damaged, or every step is.
            MismatchError: The template does not match what was saved.
        """

        wanted: LoadRequest

        def begin() -> tuple[int | None, LoadRequest]:
            self.wait()
            number = None if step is None else checked_step(step)
            adaptation = Adaptation.checked(rename, exclude, resize, cast, device, strict)
            return number, LoadRequest.checked(names, like, into, nested, adaptation)

        def load_from(prefix: str) -> Any:
            nonlocal wanted

            def open_path(lazily: bool) -> FormatReader:
                fs, path = connect(self._run.fs.address(prefix), self._storage_options)
                return open_reader(fs, path, True, self._options.threads, lazily=lazily)

            try:
                return load_on_all_ranks(self._ranks, open_path, wanted, progress or self._progress)
            except DataLossError as error:
                if self._history:
                    self._history.forget()
                if has_overwritten(error):  # an older step must then replace all that it has left
                    exact = wanted.adaptation._replace(resize=(), strict=True)
                    wanted = wanted._replace(adaptation=exact)
                raise

        with self._ranks.call():
            number, wanted = self._ranks.each("restore", begin)
            damaged = self._pruner.damaged
            if number is None:
                number, result, times = restore_newest(self._run, self._ranks, load_from, damaged)
                pinned: list[int] = []
            else:
                times, pinned = self._ranks.on_root("restore: look", lambda: self._look(names))
                result = load_from(self._run.prefix(number))
        self._restored_step = number
        if number is not None and names is None:
            # A damaged step is not abandoned: it stays, but takes no intact one's place.
            times = {n: time for n, time in times.items() if n == number or n not in damaged}
            self._rewinds.record_restore(number, times, pinned, result if into is None else into)
        return result

    @property
    def restored_step(self) -> int | None:
        """The step that `restore` last loaded."""
        return self._restored_step

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it failed."""
        self._background.wait()

    def close(self) -> None:
        """Call `wait`, free the memory of background saves, and put the old signal handler back.

        The manager stays usable, and another `with` block sets the handler again.
        """
        self._close(is_urgent=False)

    def pin(self, step: int) -> None:
        """Keep a step from being pruned or removed, by this manager and any other.

        It first waits for any background save.

        Args:
            step: A step that is in the directory.

        Raises:
            NotFoundError: There is no such step.
        """
        self._edit("pin", step, lambda number: editing.set_pin(self._run, number, True))

    def unpin(self, step: int) -> None:
        """Undo `pin`. If retention does not keep the step, the next save prunes it.

        Args:
            step: A step that is in the directory.

        Raises:
            NotFoundError: There is no such step.
        """
        self._edit("unpin", step, lambda number: editing.set_pin(self._run, number, False))

    def remove(self, step: int) -> None:
        """Remove a step, so that even after a crash it is either whole or gone.

        Args:
            step: A step that is in the directory. It may be the latest, or the only one.

        Raises:
            NotFoundError: There is no such step.
            InvalidArgumentError: The step is pinned, or another manager is saving it.
        """
        self._edit("remove", step, lambda n: editing.remove_steps(self._run, lambda _: [n]))

    def steps(self) -> list[int]:
        """Return the steps that are in the directory, in ascending order."""
        return sorted(self._read_state().in_order_of_saving())

    def latest_step(self) -> int | None:
        """Return the step that was saved last, or None if there is none.

        After going back in a run, that is not the highest.
        """
        return next(reversed(self._read_state().in_order_of_saving()), None)

    def best_step(self, metric: str | None = None, mode: str | None = None) -> int | None:
        """Return the step with the best value of a metric, or None if there are no steps.

        It raises where it has no metric to go by, since `restore(None)` would load the latest step.

        Args:
            metric: The metric's name. The default is `keep_best`.
            mode: "min" or "max". The default is `best_mode`, or "min" if `keep_best` is another
                metric.

        Raises:
            InvalidArgumentError: There is neither `metric` nor `keep_best`, or `mode` is wrong.
            NotFoundError: There are steps, but none has a number for that metric.
        """
        retention = self._retention
        if (metric := retention.keep_best if metric is None else metric) is None:
            reason = (
                "best_step() has no metric to go by; name one, or use a manager with keep_best="
            )
            raise InvalidArgumentError(reason, path=self._run.folder)
        if mode is None:
            mode = retention.best_mode if retention.keep_best in (None, metric) else "min"
        if mode not in ("min", "max"):
            raise InvalidArgumentError(f"mode must be 'min' or 'max', not {mode!r}")
        state = self._read_state()
        for _ in range(_MAX_READS):  # the best may be pruned while the metrics are being read
            metrics_of = functools.partial(step_metrics.read, self._run, state.listing)
            best = best_step(steps := state.in_order_of_saving(), metrics_of, metric, mode)
            earlier, state = state, self._run.read()
            if state.listed == earlier.listed:
                break
        if steps and best is None:
            reason = f"no step has a number for the metric {metric!r}"
            latest = f"step {steps[-1]} has {dict(metrics_of(steps[-1]))}"
            raise NotFoundError(f"{reason}; {latest}", path=self._run.folder)
        return best

    def metrics(self, step: int) -> dict[str, float]:
        """Return the metrics that were saved with a step.

        Args:
            step: A step that is in the directory.

        Raises:
            NotFoundError: There is no such step.
            DataLossError: Its metrics are damaged.
        """
        metrics = step_metrics.read(self._run, self._run.fs, step := checked_step(step))
        if not metrics and not (state := self._run.read()).is_committed(step):
            raise self._run.no_such_step(state, step)
        return metrics

    def path(self, step: int) -> str:
        """Return a step's prefix, for `tsckpt.open` and the like.

        Args:
            step: Any step, whether or not it has been saved.
        """
        return self._run.fs.address(self._run.prefix(checked_step(step)))

    def __enter__(self) -> Self:
        self._policy.signals.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None = None, *_: object) -> None:
        self._close(is_urgent=error_type is not None)

    def __repr__(self) -> str:
        """Show the options, but read nothing, as the directory may be remote."""
        retention = self._retention
        options = {**vars(retention), "best_mode": retention.keep_best and retention.best_mode}
        options |= {"save_every": self._policy.every, "save_every_seconds": self._policy.seconds}
        options["incremental"] = True if self._history else None
        words = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        details = ", ".join(filter(None, [self._format.name, *words, self._rank_shown]))
        return f"<CheckpointManager {self._run.fs.address(self._run.folder)!r}: {details}>"

    def _close(self, is_urgent: bool) -> None:
        try:
            self.wait()  # before the handler goes, so that a second signal cannot cut it short
        finally:
            self._snapshots.free()
            self._run.close()
            self._policy.close(is_urgent)

    def _edit(self, action: str, step: int, change: Callable[[int], object]) -> None:
        """Have rank 0 make a change to a step, once all ranks have asked for the same."""

        def begin() -> int:
            self.wait()
            return checked_step(step)

        with self._ranks.call():
            number = self._ranks.each(action, begin)
            self._ranks.on_root(f"{action} of step {number}", lambda: change(number))

    def _look(self, names: Any) -> tuple[dict[int, float], list[int]]:
        """Return `RunState.times` and the pinned steps, if a restore of `names` could go back."""
        with contextlib.suppress(PermissionError):  # it may read only the steps' own files
            if names is None:
                times = (state := self._run.read()).times()
                return times, list(filter(state.is_pinned, times))
        return {}, []

    def _start_saving(
        self, request: SaveRequest, plan: SavePlan, snapshot: Snapshot, progress: Progress | None
    ) -> None:
        """Start to save a snapshot in the background."""
        ranks, prefix = (
            self._ranks.for_background(self._background.finish),
            request.destination.prefix,
        )

        def save_snapshot() -> None:
            try:
                snapshot.require_same_process(prefix)
                with ranks.call():
                    self._saver.save(request, ranks, plan, progress)
            finally:
                self._snapshots.recycle(snapshot)

        self._background.start(save_snapshot, prefix)

    def _read_state(self) -> RunState:
        """Read the run's state, and warn of anything that could make a job start afresh wrongly."""
        state = self._run.read()
        for message in self._run.warnings_about(state):
            warn(message)
        return state

    def _destination(self, prefix: str, metadata: Any = None) -> Destination:
        options = self._options
        if metadata is not None:
            options = options._replace(metadata=checked_metadata(metadata))
        return Destination(self._run.fs, prefix, self._format, options)

    def _new_request(
        self, step: int, metrics: Any, metadata: Any, state: Any = None
    ) -> SaveRequest:
        """Check the arguments of a save, and wait for the one before it."""
        step, scores = checked_step(step), self._checked_metrics(metrics)
        number = self._saver.next_number()
        self._run.settle_name_for_saving()
        destination = self._destination(self._run.prefix(step), metadata)
        self.wait()
        rewind = self._rewinds.for_save(step, state)
        if rewind and (ahead := sorted(other for other in rewind.pinned if other > step)):
            warn(
                f"{self._run.folder}: the run has gone back to before the pinned steps {ahead}, "
                "and cannot save those again while they are pinned"
            )
        return SaveRequest(step, destination, scores, number, rewind)

    def _checked_metrics(self, metrics: Mapping[str, Any] | None) -> step_metrics.Metrics | None:
        if metrics is None:
            return None
        scores = step_metrics.to_floats(metrics, self._run.folder)
        if scores and (wanted := self._retention.keep_best) not in (None, *scores):
            warn(f"keep_best is {wanted!r}, but the metrics are {list(scores)}")
        return scores
