"""Decides which steps of a run to keep, and removes the others and what failed saves left."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._formats.opening import open_reader
from tsckpt._storage.listing import Listing
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._storage.staging.locks import LockLostError
from tsckpt._storage.staging.operations import Operation, Remove, Sync, Write
from tsckpt._training import metrics
from tsckpt._training.rewind import Rewind
from tsckpt._training.run import AGAIN, NEW, RunDirectory, RunState, StateFile

_MetricsOf: TypeAlias = Callable[[int], Mapping[str, float]]


@dataclass(frozen=True)
class Retention:
    """The manager's options on which steps to keep. It only decides, and touches no file."""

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

    def choose(self, steps: Sequence[int], metrics_of: _MetricsOf) -> tuple[set[int], int | None]:
        """Return the steps to keep, and the best one if it had to be found.

        `steps` are in the order of saving.
        """
        if self.max_to_keep is None:
            return set(steps), None
        kept = set(steps[-self.max_to_keep :])
        if every := self.keep_every:
            kept.update([step for step in steps if step % every == 0])
        if self.keep_best is None or len(kept) == len(steps):
            return kept, None
        if (best := best_step(steps, metrics_of, self.keep_best, self.best_mode)) is not None:
            return kept | {best}, best
        if not any(self.keep_best in metrics_of(step) for step in steps):
            # The name may be misspelt, and then any step with other metrics could be the best.
            kept.update(filter(metrics_of, steps))
        return kept, None


def best_step(steps: Sequence[int], metrics_of: _MetricsOf, metric: str, mode: str) -> int | None:
    """Return the best step, or the earliest of equals. A NaN or absent metric never counts."""
    scores = {step: metrics_of(step).get(metric, math.nan) for step in steps}
    scored = [step for step in steps if not math.isnan(scores[step])]
    return (min if mode == "min" else max)(scored, key=scores.__getitem__, default=None)


def plan_step_removal(run: RunDirectory, listing: Listing, step: int) -> list[Operation]:
    """Plan the removal of all of a step's files."""
    return [
        *run.plan_removal(listing, step),
        metrics.plan_write(run, step, None),
        Remove(run.pin_path(step)),
        Remove(run.intent_path(step, AGAIN)),
        Sync(),
        Remove(run.intent_path(step, NEW)),  # last, as it says that the rest may go
    ]


class Pruner:
    """Removes steps, but never a checkpoint unless it knows of an intact step that stays."""

    def __init__(self, run: RunDirectory, retention: Retention, threads: int | None) -> None:
        self._run, self._retention, self._threads = run, retention, threads
        self.damaged: set[int] = set()
        # By step: when it was saved, and its metrics as they were last read.
        self._metrics: dict[int, tuple[float, Mapping[str, float]]] = {}
        # The state file as the last pruning left it. While it stays so, there is nothing to prune.
        self._pruned_file: StateFile | None = None

    def forget(self, step: int) -> None:
        """Drop what is known about a step, which has just been saved again."""
        self.damaged.discard(step)
        self._metrics.pop(step, None)

    def last_kept_before(
        self, earlier: list[int], step: int, scores: Mapping[str, float] | None
    ) -> int | None:
        """Return the last of the `earlier` steps that will be kept once `step` has been saved."""

        def metrics_of(other: int) -> Mapping[str, float]:
            if other == step:
                return scores or {}
            if known := self._metrics.get(other):
                return known[1]
            with contextlib.suppress(DataLossError):
                return metrics.read(self._run, self._run.fs, other)
            return {}

        if self._retention.max_to_keep == 1:
            kept, _ = self._retention.choose([*earlier, step], metrics_of)
            fs, pin_path = self._run.fs, self._run.pin_path
            staying = (one for one in reversed(earlier) if one in kept or fs.is_file(pin_path(one)))
            return next(staying, None)
        return earlier[-1] if earlier else None

    def make_room(self, staging: Staging, step: int, rewind: Rewind | None = None) -> RunState:
        """Remove what killed or failed saves left, before a step is written. This needs no space.

        If nothing has changed since the last pruning, only that step's files and the hidden ones
        are listed, so the state that is returned must not be asked about other steps' files. The
        step that a `rewind` goes back to stays.
        """
        run, unwanted, spared = self._run, [], rewind.step if rewind else None
        listing = staging.sweep(f"{run.name}-{step}" if self._pruned_file else "")
        if listing.refusal:
            raise listing.refusal
        state = run.read_with(listing)
        if state.file is not self._pruned_file or state.with_hidden(NEW):
            if self._pruned_file:
                state = run.read_with(staging.sweep(""))
            unwanted = self._unwanted(staging, state, spared)
        has_checkpoints = any(map(state.has_files, unwanted))
        intents = (state.with_hidden(NEW) - self._run.leased_steps(staging)) | state.with_hidden(
            AGAIN
        )
        if not (has_checkpoints or intents or any(map(state.has_any_file, unwanted))):
            return state
        intact = self._newest_intact(state) if has_checkpoints else None

        def remove_unwanted(transaction: Transaction) -> None:
            nonlocal state
            transaction.make_permanent()
            state = run.read_with(transaction.listing)
            with _failure_as_warning():
                self._remove_unwanted(staging, transaction, state, intact, spared)

        staging.transact(remove_unwanted)
        return state

    def prune(self, staging: Staging, transaction: Transaction, state: RunState) -> list[int]:
        """Apply retention once a new step is listed, and return the steps taken off the list."""
        with _failure_as_warning():
            latest = next(reversed(state.listed))
            removed = self._remove_unwanted(staging, transaction, state, intact=latest)
            # They stay listed until they are gone, so that a crash cannot orphan their files.
            if unlisted := [step for step in removed if step in state.listed]:
                write = self._run.plan_unlisting(state, unlisted)
                assert isinstance(write, Write)  # the latest step stays
                transaction.apply([write, Sync()])
                state = self._run.state_from(write.content, transaction.listing)
            # A lease or a pin can end without a change to the state file.
            may_expire = self._run.leased_steps(staging) or any(map(state.is_pinned, state.listed))
            self._pruned_file = None if may_expire else state.file
            return unlisted
        return []

    def _remove_unwanted(
        self,
        staging: Staging,
        transaction: Transaction,
        state: RunState,
        intact: int | None,
        spared: int | None = None,
    ) -> list[int]:
        """Remove unwanted steps and stale intent files, and return those steps.

        Whole checkpoints are removed only if the step `intact` stays.
        """
        run, listing = self._run, transaction.listing
        unwanted = self._unwanted(staging, state, spared)
        if intact is None or intact in unwanted or not state.is_committed(intact):
            unwanted = [step for step in unwanted if not state.has_files(step)]
        done = state.with_hidden(NEW) & state.listed.keys()
        transaction.apply([Remove(run.intent_path(step, NEW)) for step in done])
        for step in unwanted:
            transaction.apply(plan_step_removal(run, listing, step))
            self._metrics.pop(step, None)
        for step in state.with_hidden(AGAIN):
            transaction.apply(run.plan_stale_removal(listing, step))
            transaction.apply(metrics.plan_recovery(run, listing, step))
        return unwanted

    def _unwanted(self, staging: Staging, state: RunState, spared: int | None) -> list[int]:
        """Return the steps that were never committed, are missing, or are past retention."""
        kept = self._kept(state, [step for step in state.listed if state.has_files(step)])
        expired = (step for step in state.listed.keys() - kept if step != spared)
        unwanted = state.with_hidden(NEW) - state.listed.keys()
        unwanted.update(step for step in expired if not state.is_pinned(step))
        return sorted(unwanted - self._run.leased_steps(staging)) if unwanted else []

    def _kept(self, state: RunState, steps: list[int]) -> set[int]:
        """Return the steps to keep.

        A damaged step takes no intact one's place, and one whose metrics are damaged stays.
        """
        just_read: dict[int, Mapping[str, float] | None] = {}

        def read(step: int) -> Mapping[str, float]:
            if step not in just_read:
                just_read[step] = self._read_metrics(state, step)
            return just_read[step] or {}

        def cached(step: int) -> Mapping[str, float]:
            known = self._metrics.get(step)
            return known[1] if known and known[0] == state.listed[step] else read(step)

        intact = [step for step in steps if step not in self.damaged] if self.damaged else []
        while True:
            kept, best = self._retention.choose(steps, cached)
            kept_intact, best_intact = self._retention.choose(intact, cached)
            kept |= kept_intact
            # A killed save can change a step's metrics but not its time, which the cache goes by.
            # So the metrics that decide a removal are read again.
            dropped = set(steps) - kept if self._retention.keep_best else set()
            winners = [step for step in (best, best_intact) if step is not None and dropped]
            unread = [step for step in (*dropped, *winners) if step not in just_read]
            if [cached(step) for step in unread] == [read(step) for step in unread]:
                return kept | {step for step, scores in just_read.items() if scores is None}

    def _read_metrics(self, state: RunState, step: int) -> Mapping[str, float] | None:
        """Read and cache a step's metrics. If they are damaged, warn and return None."""
        try:
            scores = metrics.read(self._run, state.listing, step)
        except DataLossError as error:
            warnings.warn(f"{error}; step {step} is kept", RuntimeWarning, stacklevel=1)
            self._metrics.pop(step, None)
            return None
        self._metrics[step] = state.listed[step], scores
        return scores

    def _newest_intact(self, state: RunState) -> int | None:
        """Return the newest step that verifies in full. None if none does, or the storage fails."""
        for step in filter(state.has_files, reversed(state.listed)):
            try:
                reader = open_reader(self._run.fs, self._run.prefix(step), threads=self._threads)
                with Checkpoint(reader) as checkpoint:
                    if not checkpoint.verify():
                        return step
            except CheckpointError:
                pass
            except OSError:
                return None
            self.damaged.add(step)
        return None


@contextlib.contextmanager
def _failure_as_warning() -> Iterator[None]:
    """Warn of a file that cannot be removed. That need not fail a save, as the next tries again."""
    try:
        yield
    except LockLostError:
        raise
    except OSError as error:
        warnings.warn(f"old files could not be removed: {error}", RuntimeWarning, stacklevel=1)
