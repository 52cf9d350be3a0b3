"""The order in which a step is saved, so that a crash at any point loses none.

1. Claim the step, and remove what earlier saves left.
2. Stage its files. Other managers may be doing the same.
3. In the folder's turn: publish the checkpoint with its metrics, list it, and prune.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from tsckpt._api.draft import naming
from tsckpt._api.parts import remove_abandoned_parts
from tsckpt._storage.paths import join
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Changes, Staging, Transaction
from tsckpt._storage.staging.turn import OvertakenError, TurnLostError
from tsckpt._training import metrics
from tsckpt._training.history import History
from tsckpt._training.metrics import Metrics
from tsckpt._training.pruning import Pruner
from tsckpt._training.run_folder import RunFolder


class Save(NamedTuple):
    """One call to save a step."""

    step: int
    metrics: Metrics | None
    number: int  # of the call; a signal's handler can begin a save later, and yet end it sooner


class Saver:
    """Saves one manager's steps. Its calls may overlap."""

    def __init__(self, run: RunFolder, pruner: Pruner, durable: bool) -> None:
        self._run, self._pruner, self._durable = run, pruner, durable
        self._calls = 0
        self._saved_by: dict[int, int] = {}  # for each step, the number of the call
        self._has_swept_parts = False

    def begin(self, step: int, metrics: Metrics | None) -> Save:
        self._calls = number = self._calls + 1
        self._run.settle_name_for_saving()
        return Save(step, metrics, number)

    def make_room(self, step: int) -> None:
        """For a part of that step."""
        with naming(self._run.prefix(step)), contextlib.closing(self._new_staging()) as staging:
            self._tidy_parts(self._pruner.make_room(staging, step), step)

    def save(self, save: Save, stage: Callable[[Staging], Changes], can_repeat: bool) -> None:
        """`stage` writes the checkpoint's files, and gives the changes that publish them."""
        attempt = functools.partial(self._attempt, save, stage)
        if can_repeat:
            attempt = functools.partial(retry_save, attempt, self._run.prefix(save.step))
        try:
            attempt()
        except OvertakenError:
            if save.step in self._saved_after(save):
                return
            if not can_repeat:
                raise
            attempt()

    def _attempt(self, save: Save, stage: Callable[[Staging], Changes]) -> None:
        step, is_marked = save.step, False
        seen: set[str] = set()

        def commit(transaction: Transaction) -> None:
            nonlocal seen
            seen = transaction.listing.names
            self._commit(staging, transaction, save, publish)

        try:
            with naming(self._run.prefix(step)), contextlib.closing(self._new_staging()) as staging:
                staging.presence.show(claim := self._pruner.claim(step))
                history = self._pruner.make_room(staging, step)
                self._tidy_parts(history, step)
                is_new = step not in history.listed and not history.has(step)
                if is_marked := staging.write_in_place_unless_shared(claim, is_new):
                    # A kill may now leave files at their real names.
                    staging.fs.touch(self._run.mark(step, "new"))
                publish = stage(staging)
                staging.commit(commit)
        except BaseException as error:
            if isinstance(error, TurnLostError):
                self._relist(seen)
            if is_marked:
                self._unmark_if_empty(step)
            raise

    def _commit(
        self, staging: Staging, transaction: Transaction, save: Save, publish: Changes
    ) -> None:
        run, step, later = self._run, save.step, self._saved_after(save)
        if step in later:  # what it staged is older
            return
        history = run.history(transaction.listing)
        if history.has(step):
            with metrics.replacing(run, staging, transaction, step, save.metrics):
                transaction.sync()
                publish(transaction)
        else:
            if step not in history.listed and step not in history.marked("new"):
                transaction.put(staging.create_with(b""), run.mark(step, "new"))
                transaction.sync()
            transaction.remove(run.mark(step, "again"))
            metrics.write(run, staging, transaction, step, save.metrics or {})
            transaction.sync()
            publish(transaction)
        content = run.state_with(history, step, later)
        transaction.put(staging.create_with(content), run.state_path)
        transaction.sync()
        transaction.settle()

        self._saved_by[step] = save.number
        self._pruner.note_saved(step)
        history = run.history_of(content, transaction.listing)
        pruned = self._pruner.prune(staging, transaction, history)
        self._tidy_parts(history, step, pruned)

    def _relist(self, seen: set[str]) -> None:
        """A state file that arrived late lacks the steps that came after those files were seen."""

        def add_them(transaction: Transaction) -> None:
            history = self._run.history(transaction.listing)
            if content := self._run.state_with_steps_among(history, history.listing.names - seen):
                transaction.put(staging.create_with(content), self._run.state_path)
                transaction.sync()

        if seen:
            with contextlib.closing(self._new_staging()) as staging:
                staging.commit(add_them)

    def _saved_after(self, save: Save) -> set[int]:
        saved_by = self._saved_by.copy() if self._calls > save.number else {}
        return {step for step, number in saved_by.items() if number > save.number}

    def _tidy_parts(self, history: History, step: int, pruned: Collection[int] = ()) -> None:
        """Ranks may be ahead of the commits, but not far behind.

        The parts of the step at hand are looked at only after a restart, as all ranks would.
        """
        run, is_first, self._has_swept_parts = self._run, not self._has_swept_parts, True
        for other in history.marked("parts") - (set() if is_first else {step}):
            is_behind = other != step and other < min(list(history.listed)[-2:], default=0)
            with contextlib.suppress(OSError):
                last_save = run.fs.stat(run.state_path) if is_behind or other in pruned else None
                before = last_save.modified + 1 if last_save else 0
                remove_abandoned_parts(run.fs, run.prefix(other), before)

    def _unmark_if_empty(self, step: int) -> None:
        """Otherwise the mark lets the next save remove what is there."""
        run, base = self._run, f"{self._run.name}-{step}"
        with contextlib.suppress(OSError):
            names = run.fs.names_in(run.folder, (base,))
            if not any(name == base or name[len(base)] in ".-" for name in names):
                run.fs.remove(run.mark(step, "new"))

    def _new_staging(self) -> Staging:
        return new_staging(self._run.fs, join(self._run.folder, ""), self._durable)
