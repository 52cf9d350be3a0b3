"""The order in which a step is saved, so that a crash at any point loses none.

1. Claim the step, and remove what earlier saves left.
2. Stage its files. Other managers may be doing the same.
3. In the folder's turn: publish the checkpoint with its metrics, list it, and prune.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

from tsckpt._api.draft import naming
from tsckpt._storage.paths import join
from tsckpt._storage.retry import started_over
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import OvertakenError, Staging, Steps, Transaction
from tsckpt._training import metrics
from tsckpt._training.history import History
from tsckpt._training.metrics import Metrics
from tsckpt._training.parts import remove_abandoned_parts
from tsckpt._training.pruning import Pruner
from tsckpt._training.run_folder import RunFolder


class Save(NamedTuple):
    """One call to save a step."""

    step: int
    metrics: Metrics
    number: int  # of the call; a signal's handler can begin a save later, and yet end it sooner


class Saver:
    """Saves one manager's steps. Its calls may overlap."""

    def __init__(self, run: RunFolder, pruner: Pruner, durable: bool) -> None:
        self._run, self._pruner, self._durable = run, pruner, durable
        self._calls = 0
        self._saved_by: dict[int, int] = {}  # for each step, the number of the call
        self._has_swept_parts = False

    def begin(self, step: int, metrics: Metrics) -> Save:
        self._calls = number = self._calls + 1
        return Save(step, metrics, number)

    def make_room(self, step: int) -> None:
        """For a part of that step."""
        with naming(self._run.prefix(step)), contextlib.closing(self._new_staging()) as staging:
            self._tidy_parts(self._pruner.make_room(staging, step), step)

    def save(self, save: Save, stage: Callable[[Staging], Steps], can_repeat: bool) -> None:
        """`stage` writes the checkpoint's files, and gives the steps that publish them."""
        attempt = functools.partial(self._attempt, save, stage)
        if can_repeat:
            attempt = functools.partial(started_over, attempt, self._run.prefix(save.step))
        try:
            attempt()
        except OvertakenError:
            if save.step in self._saved_after(save):
                return
            if not can_repeat:
                raise
            attempt()

    def _attempt(self, save: Save, stage: Callable[[Staging], Steps]) -> None:
        step, is_marked = save.step, False
        try:
            with naming(self._run.prefix(step)), contextlib.closing(self._new_staging()) as staging:
                staging.presence.show(claim := self._pruner.claim(step))
                history = self._pruner.make_room(staging, step)
                self._tidy_parts(history, step)
                if staging.may_write_in_place:
                    rivals = staging.presence.others(staging.listing, claim.__eq__)
                    for rival in rivals:
                        staging.presence.stop(rival)
                    is_new = step not in history.listed and not history.has(step)
                    staging.may_write_in_place = is_marked = is_new and not rivals
                if is_marked:  # now, since a kill may leave files at their real names
                    staging.fs.touch(self._run.mark(step, "new"))
                publish = stage(staging)
                staging.commit(lambda steps: self._commit(staging, steps, save, publish))
        except BaseException:
            if is_marked:
                self._unmark_if_empty(step)
            raise

    def _commit(
        self, staging: Staging, transaction: Transaction, save: Save, publish: Steps
    ) -> None:
        run, step, later = self._run, save.step, self._saved_after(save)
        if step in later:  # what it staged is older
            return
        history = run.history(transaction.listing)
        if is_replaced := history.has(step):
            metrics.write_ahead(run, staging, transaction, step, save.metrics)
        else:
            if step not in history.listed and step not in history.marked("new"):
                transaction.put(staging.create_with(b""), run.mark(step, "new"))
                transaction.sync()
            transaction.remove(run.mark(step, "again"))
            metrics.write(run, staging, transaction, step, save.metrics)
        transaction.sync()
        publish(transaction)
        if is_replaced:
            metrics.write(run, staging, transaction, step, save.metrics)
        content = run.state_with(history, step, later)
        transaction.put(staging.create_with(content), run.state_path)
        transaction.sync()
        transaction.settle()

        self._saved_by[step] = save.number
        self._pruner.note_saved(step)
        history = run.history_of(content, transaction.listing)
        pruned = self._pruner.prune(staging, transaction, history)
        self._tidy_parts(history, step, pruned)

    def _saved_after(self, save: Save) -> set[int]:
        saved_by = self._saved_by.copy() if self._calls > save.number else {}
        return {step for step, number in saved_by.items() if number > save.number}

    def _tidy_parts(self, history: History, step: int, pruned: list[int] | None = None) -> None:
        """Ranks may be ahead of the commits, but not far behind.

        The parts of the step at hand are looked at only after a restart, as all ranks would.
        """
        run, is_first, self._has_swept_parts = self._run, not self._has_swept_parts, True
        for other in history.marked("parts") - (set() if is_first else {step}):
            with contextlib.suppress(OSError):
                is_behind = other != step and other < min(list(history.listed)[-2:], default=0)
                state = (
                    run.fs.stamp(run.state_path) if is_behind or other in (pruned or ()) else None
                )
                remove_abandoned_parts(
                    run.fs, run.prefix(other), state.modified + 1 if state else 0
                )

    def _unmark_if_empty(self, step: int) -> None:
        """Otherwise the mark lets the next save remove what is there."""
        run, base = self._run, f"{self._run.name}-{step}"
        with contextlib.suppress(OSError):
            names = run.fs.names_in(run.folder, (base,))
            if not any(name == base or name[len(base)] in ".-" for name in names):
                run.fs.remove(run.mark(step, "new"))

    def _new_staging(self) -> Staging:
        return new_staging(self._run.fs, join(self._run.folder, ""), self._durable)
