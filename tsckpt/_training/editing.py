"""Pins and removes a run's steps. Like a save, each change is made under the commit lock."""

import contextlib
from collections.abc import Callable, Collection

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._save.write import errors_naming
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._storage.staging.operations import Remove, Sync, Write
from tsckpt._training.retention import plan_step_removal
from tsckpt._training.run import NEW, RunDirectory, RunState, require_unpinned


def set_pin(run: RunDirectory, step: int, is_pinned: bool) -> None:
    """Pin or unpin a step. It is no error if it is so already."""

    def change(_: Staging, transaction: Transaction, state: RunState) -> None:
        if not state.is_committed(step) and (is_pinned or not state.is_pinned(step)):
            raise run.no_such_step(state, step)
        if is_pinned != state.is_pinned(step):
            path = run.pin_path(step)
            transaction.apply([Write(b"", path) if is_pinned else Remove(path), Sync()])

    _transact(run, change)


def remove_steps(
    run: RunDirectory, choose: Callable[[RunState], Collection[int]], resume_from: int | None = None
) -> list[int]:
    """Remove the steps that `choose` returns, or none if any is pinned, and return them.

    Each first gets the intent file of a new step, and then they all leave the state file at once.
    So after a kill, they are either whole and listed, or leftovers that the next save removes.
    The step `resume_from` becomes the latest in the same change.
    """
    steps: list[int] = []

    def remove(staging: Staging, transaction: Transaction, state: RunState) -> None:
        steps.extend(sorted(set(choose(state))))
        being_saved = run.leased_steps(staging)
        for step in steps:
            if not (step in state.listed or state.has_any_file(step)):
                raise run.no_such_step(state, step)
            require_unpinned(transaction.listing, run.prefix(step))
            if step in being_saved:
                raise InvalidArgumentError(f"step {step} is being saved", path=run.folder)
        transaction.apply([*(Write(b"", run.intent_path(step, NEW)) for step in steps), Sync()])
        if resume_from is not None:
            state = state.ending_with(resume_from)
        if state.file.saved_at:
            transaction.apply([run.plan_unlisting(state, steps), Sync()])
        transaction.make_permanent()
        for step in steps:
            transaction.apply(plan_step_removal(run, transaction.listing, step))

    _transact(run, remove)
    return steps


def _transact(run: RunDirectory, change: Callable[[Staging, Transaction, RunState], None]) -> None:
    with errors_naming(run.folder), contextlib.closing(run.new_staging()) as staging:
        staging.transact(lambda locked: change(staging, locked, run.read_with(locked.listing)))
