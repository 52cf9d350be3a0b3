"""Removes from a run what retention lets go, and what saves that were cut short have left."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._core.errors import CheckpointError, DataLossError
from tsckpt._formats.opening import open_reader
from tsckpt._formats.tensorflow import commit
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._storage.staging.signs import STEP, digest
from tsckpt._storage.staging.turn import TurnLostError
from tsckpt._training import metrics
from tsckpt._training.history import History, Roll
from tsckpt._training.retention import Retention
from tsckpt._training.run_folder import RunFolder


class Pruner:
    """Never removes a checkpoint unless it knows of an intact step that stays."""

    def __init__(self, run: RunFolder, retention: Retention, threads: int | None) -> None:
        self._run, self._retention, self._threads = run, retention, threads
        self.damaged: set[int] = set()
        # By step: when it had been saved, and its metrics, as they were last read.
        self._metrics: dict[int, tuple[float, Mapping[str, float]]] = {}
        # The state file as this last left it. While it stays so, there is nothing to prune.
        self._pruned_state: Roll | None = None

    def claim(self, step: int) -> str:
        """The label of the sign that keeps others from removing a step that is being saved."""
        return f"{STEP}-{digest(self._run.name)}-{step}"

    def claimed_by_others(self, staging: Staging) -> set[int]:
        start = self.claim(0).removesuffix("0")
        numbers = (sign.label.removeprefix(start) for sign in staging.others_showing(start))
        return {int(number) for number in numbers if number.isdigit()}

    def note_saved(self, step: int) -> None:
        self.damaged.discard(step)
        self._metrics.pop(step, None)

    def make_room(self, staging: Staging, step: int) -> History:
        """Comes before a step is written, and needs no room itself.

        What it gives is sure to be right only about that step, and about hidden files.
        """
        run, doomed = self._run, []
        listing = staging.sweep(f"{run.name}-{step}" if self._pruned_state else "")
        if listing.refusal:
            raise listing.refusal
        history = run.history(listing)
        if history.roll is not self._pruned_state or history.marked("new"):
            if self._pruned_state:
                history = run.history(staging.sweep(""))
            doomed = self._doomed(staging, history)
        has_checkpoints = any(map(history.has_files, doomed))
        marks = (history.marked("new") - self.claimed_by_others(staging)) | history.marked("again")
        if not (has_checkpoints or marks or any(map(history.has_remains, doomed))):
            return history
        intact = self._newest_intact(history) if has_checkpoints else None

        def clear_up(transaction: Transaction) -> None:
            nonlocal history
            transaction.settle()
            history = self._run.history(transaction.listing)
            with _warning_of_failure():
                self._clear_up(staging, transaction, history, intact)

        staging.commit(clear_up)
        return history

    def prune(self, staging: Staging, transaction: Transaction, history: History) -> list[int]:
        """Comes after a step has been listed, and gives those that it took off the list."""
        with _warning_of_failure():
            latest = next(reversed(history.listed))
            removed = self._clear_up(staging, transaction, history, intact=latest)
            # They stay listed until they are gone, so that a crash cannot hide their remains.
            if unlisted := [step for step in removed if step in history.listed]:
                content = self._run.state_without(history, unlisted)
                transaction.put(staging.create_with(content), self._run.state_path)
                transaction.sync()
                history = self._run.history_of(content, transaction.listing)
            self._pruned_state = None if self.claimed_by_others(staging) else history.roll
            return unlisted
        return []

    def _clear_up(
        self, staging: Staging, transaction: Transaction, history: History, intact: int | None
    ) -> list[int]:
        """Gives the steps that it removed."""
        run, doomed = self._run, self._doomed(staging, history)
        if intact is None or intact in doomed or not history.has(intact):
            doomed = [step for step in doomed if not history.has_files(step)]
        for step in history.marked("new") & history.listed.keys():
            transaction.remove(run.mark(step, "new"))
        for step in doomed:
            commit.remove(transaction, run.prefix(step))
            transaction.remove(metrics.file_of(run, step))
            transaction.remove(run.mark(step, "again"))
            transaction.sync()
            transaction.remove(run.mark(step, "new"))
            self._metrics.pop(step, None)
        for step in history.marked("again"):
            metrics.settle(run, staging, transaction, step)
        return doomed

    def _doomed(self, staging: Staging, history: History) -> list[int]:
        """Steps that were never listed, that are lost, or that retention lets go."""
        kept = self._kept(history, [step for step in history.listed if history.has_files(step)])
        unwanted = (history.marked("new") | history.listed.keys()) - kept
        return sorted(unwanted - self.claimed_by_others(staging)) if unwanted else []

    def _kept(self, history: History, steps: list[int]) -> set[int]:
        """A damaged step takes no intact one's place, and one that cannot be judged stays."""
        just_read: dict[int, Mapping[str, float] | None] = {}

        def read(step: int) -> Mapping[str, float]:
            if step not in just_read:
                just_read[step] = self._read_metrics(history, step)
            return just_read[step] or {}

        def metrics_of(step: int) -> Mapping[str, float]:
            known = self._metrics.get(step)
            return known[1] if known and known[0] == history.listed[step] else read(step)

        intact = [step for step in steps if step not in self.damaged] if self.damaged else None
        while True:
            kept, best = self._retention.choose(steps, metrics_of)
            kept_intact, best_intact = self._retention.choose(intact or [], metrics_of)
            kept |= kept_intact
            # A save that was killed can change metrics but not the time, so those that decide
            # a removal are read again.
            let_go = set(steps) - kept if self._retention.keep_best else set()
            decisive = [
                *let_go,
                *(one for one in (best, best_intact) if one is not None and let_go),
            ]
            unread = [step for step in decisive if step not in just_read]
            if [metrics_of(step) for step in unread] == [read(step) for step in unread]:
                return kept | {step for step, scores in just_read.items() if scores is None}

    def _read_metrics(self, history: History, step: int) -> Mapping[str, float] | None:
        """None if they are damaged."""
        try:
            scores = metrics.read(self._run, history.listing.fs, step)
        except DataLossError as error:
            warnings.warn(f"{error}; step {step} is kept", RuntimeWarning, stacklevel=1)
            self._metrics.pop(step, None)
            return None
        self._metrics[step] = history.listed[step], scores
        return scores

    def _newest_intact(self, history: History) -> int | None:
        """Reads all of it. None if there is none, or if the storage cannot say."""
        for step in filter(history.has_files, reversed(history.listed)):
            try:
                reader = open_reader(self._run.fs, self._run.prefix(step), True, self._threads)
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
def _warning_of_failure() -> Iterator[None]:
    """What cannot be removed is no reason to fail a save, and the next one tries again."""
    try:
        yield
    except TurnLostError:
        raise
    except OSError as error:
        warnings.warn(f"old files could not be removed: {error}", RuntimeWarning, stacklevel=1)
