"""Saves one step of a run, in an order by which a crash at any point loses none.

1. Take a lease on the step, and remove what earlier saves left.
2. Write its data files. Other managers in the directory may be doing the same.
3. Under the directory's commit lock: publish the checkpoint with its metrics, list it in the state
   file, and only then prune.

All ranks take part in 2. Only rank 0 does 1 and 3. docs/safety.md lists the rules of the order.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tsckpt._core.collective import Collective
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.writer import Manifest, WriteResult
from tsckpt._save.commit import commit, commit_manifest
from tsckpt._save.parts import remove_abandoned_parts
from tsckpt._save.pipeline import SavePlan, write_and_commit
from tsckpt._save.write import Destination, errors_naming
from tsckpt._storage.base import FileStat
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._storage.staging.locks import LockLostError, WriteConflictError
from tsckpt._storage.staging.operations import Operation, Remove, Sync, Write
from tsckpt._training import metrics
from tsckpt._training.incremental import BaseStep, History
from tsckpt._training.metrics import Metrics
from tsckpt._training.retention import Pruner
from tsckpt._training.rewind import Rewind
from tsckpt._training.run import AGAIN, NEW, PARTS, RunDirectory, RunState
from tsckpt._transfer.workers import Progress


class SaveRequest(NamedTuple):
    """One call to save a step."""

    step: int
    destination: Destination
    metrics: Metrics | None
    number: int  # in the order of the calls; a signal handler's save begins later, yet ends sooner
    rewind: Rewind | None = None  # set if the run goes on from an earlier step than its latest


@dataclass
class _Attempt:
    """One try at a request, with what is needed to clean up after it."""

    request: SaveRequest
    staging: Staging
    has_early_intent: bool = False  # it wrote the step's `.new` file before the commit
    names_at_commit: set[str] = field(default_factory=set)
    # For an incremental save: the history, its base, and once it is committed, its files' stats.
    history: History | None = None
    base: BaseStep | None = None
    stats: dict[str, FileStat] = field(default_factory=dict)


class StepSaver:
    """Saves one manager's steps. A signal handler may call it in the middle of another save."""

    def __init__(
        self, run: RunDirectory, pruner: Pruner, durable: bool, history: History | None
    ) -> None:
        self._history = history  # if saves are incremental
        self._run, self._pruner, self._durable = run, pruner, durable
        self._request_count = 0
        self._saved_by: dict[int, int] = {}  # for each step, the number of the request
        self._has_swept_parts = False

    def next_number(self) -> int:
        self._request_count = number = self._request_count + 1
        return number

    def save(
        self, request: SaveRequest, ranks: Collective, plan: SavePlan, progress: Progress | None
    ) -> None:
        """Write and commit a step. Where the plan allows, start over after a transient error."""
        destination = request.destination

        def try_once() -> None:
            with self._attempt(request) as attempt:
                if self._history and self._history.can_reuse_files:
                    attempt.history = self._history
                base = ranks.on_root("save: make room", lambda: self._prepare(attempt))
                history = attempt.history
                increment = history.begin(request.step, base, ranks) if history else None
                options = destination.options._replace(
                    group_items=increment.group if increment else None
                )
                target = destination._replace(options=options)
                apply = functools.partial(self._commit_step, attempt)
                try:
                    write_and_commit(ranks, attempt.staging, target, plan, progress, apply)
                finally:  # the next save needs the intent file to remove uploads that land late
                    attempt.has_early_intent &= not ranks.is_broken
                if history and increment and request.step not in self._later(request):
                    history.record(request.step, increment, attempt.stats)

        if not plan.can_restart:
            return try_once()
        try:
            retry_save(try_once, destination.prefix)
        except WriteConflictError:
            retry_save(try_once, destination.prefix)

    def commit_parts(self, request: SaveRequest, results: list[WriteResult]) -> None:
        """Commit a step whose data files have been written as parts."""
        with self._attempt(request) as attempt:
            self._prepare(attempt)
            apply = functools.partial(self._commit_step, attempt)
            commit(attempt.staging, request.destination, results, apply)

    def add_copy(
        self,
        request: SaveRequest,
        stage_files: Callable[[Staging], Manifest],
        check: Callable[[RunState], None],
    ) -> None:
        """Commit copied files as a step, listed before higher ones, unless `check` raises."""

        def apply(transaction: Transaction, checkpoint: list[Operation]) -> None:
            check(state := self._run.read_with(transaction.listing))
            higher = [n for n in state.listed if n > request.step and not state.is_abandoned(n)]
            self._commit_step(attempt, transaction, checkpoint, higher)

        with self._attempt(request) as attempt:
            self._prepare(attempt)
            commit_manifest(
                attempt.staging, request.destination, stage_files(attempt.staging), apply
            )

    def make_room(self, step: int) -> None:
        """Remove what earlier saves left, before a part of that step is written."""
        with (
            errors_naming(self._run.prefix(step)),
            contextlib.closing(self._run.new_staging(self._durable)) as staging,
        ):
            self._sweep_parts(self._pruner.make_room(staging, step), step)

    @contextlib.contextmanager
    def _attempt(self, request: SaveRequest) -> Iterator[_Attempt]:
        """Provide a staging for the whole directory, and clean up if the block fails."""
        attempt = _Attempt(request, self._run.new_staging(self._durable))
        try:
            with errors_naming(request.destination.prefix), contextlib.closing(attempt.staging):
                yield attempt
        except BaseException as error:
            if isinstance(error, LockLostError) and attempt.names_at_commit:
                self._relist_steps_after(attempt.names_at_commit)
            if attempt.has_early_intent:
                self._remove_intent_if_unused(request.step)
            # Losing to a signal handler's newer save of the same step is no failure.
            if not (isinstance(error, WriteConflictError) and request.step in self._later(request)):
                raise

    def _prepare(self, attempt: _Attempt) -> BaseStep | None:
        """Lease the step, make room for it, and return the base if it is to have one."""
        staging, step = attempt.staging, attempt.request.step
        staging.lease.acquire(label := self._run.lease_label(step))
        state = self._pruner.make_room(staging, step, rewind := attempt.request.rewind).with_rewind(
            rewind
        )
        self._require_replaceable(state, step)
        self._sweep_parts(state, step)
        self._run.require_usable_prefix(staging.listing, step)
        is_new = step not in state.listed and not state.is_committed(step)
        if staging.take_over_final_names(label, are_names_unused=is_new):
            # An early upload puts a file under its final name, so the intent file must come first.
            attempt.has_early_intent = True
            staging.fs.touch(self._run.intent_path(step, NEW))
        # A step that is being saved meanwhile may become this one's neighbour, with the same base.
        if attempt.history and not self._run.leased_steps(staging):
            attempt.base = attempt.history.choose_base(state, step, attempt.request.metrics)
        return attempt.base

    def _commit_step(
        self,
        attempt: _Attempt,
        transaction: Transaction,
        checkpoint: list[Operation],
        successors: Collection[int] = (),
    ) -> None:
        """Apply a checkpoint's operations together with the run's own, under the commit lock.

        The step is listed last, but before its `successors`.
        """
        run, request, listing = self._run, attempt.request, transaction.listing
        attempt.names_at_commit = listing.names
        step, later = request.step, self._later(request)
        if step in later:  # what this attempt has written is out of date
            return
        state = run.read_with(listing).with_rewind(request.rewind)
        self._require_replaceable(state, step)
        if state.is_committed(step):
            metrics.replace_step(run, transaction, step, request.metrics, checkpoint)
        else:
            transaction.apply([*self._plan_new_step(request, state), *checkpoint])
        content = run.encode_with(state, step, {*later, *successors})
        transaction.apply([Write(content, run.state_path), Sync()])
        transaction.make_permanent()

        self._saved_by[step] = request.number
        self._pruner.forget(step)
        if request.rewind:
            request.rewind.is_recorded = True
        if attempt.history:
            attempt.stats = attempt.history.stat_committed(listing, step, attempt.base)
        state = run.state_from(content, listing)
        pruned = self._pruner.prune(attempt.staging, transaction, state)
        self._sweep_parts(state, step, pruned)

    def _require_replaceable(self, state: RunState, step: int) -> None:
        """Raise if a run that has gone back would now overwrite a step that is meant to stay."""
        if state.is_pinned(step) and state.is_abandoned(step) and state.has_files(step):
            raise InvalidArgumentError(
                f"step {step} is pinned, and is from before the run went back, so it is not "
                "replaced; unpin it, and to keep it, first copy it elsewhere with `tsckpt cp`",
                path=self._run.folder,
            )

    def _plan_new_step(self, request: SaveRequest, state: RunState) -> list[Operation]:
        """Plan what precedes a new step's checkpoint: its intent file, and then its metrics."""
        run, step = self._run, request.step
        operations: list[Operation] = []
        if step not in state.listed and step not in state.with_hidden(NEW):
            operations += [Write(b"", run.intent_path(step, NEW)), Sync()]
        stale = map(Remove, [run.intent_path(step, AGAIN), run.pin_path(step)])
        return [*operations, *stale, metrics.plan_write(run, step, request.metrics), Sync()]

    def _later(self, request: SaveRequest) -> set[int]:
        """Return the steps that requests made after this one have saved already."""
        saved_by = self._saved_by.copy() if self._request_count > request.number else {}
        return {step for step, number in saved_by.items() if number > request.number}

    def _relist_steps_after(self, known_names: set[str]) -> None:
        """List again the steps that other writers added while this one had stalled in its commit.

        Its state file may have landed after theirs, and lacks their steps.
        """

        def relist(transaction: Transaction) -> None:
            state = self._run.read_with(transaction.listing)
            new_names = state.listing.names - known_names
            if content := self._run.encode_with_steps_among(state, new_names):
                transaction.apply([Write(content, self._run.state_path), Sync()])

        with contextlib.closing(self._run.new_staging(self._durable)) as staging:
            staging.transact(relist)

    def _remove_intent_if_unused(self, step: int) -> None:
        """Remove the `.new` file of a failed save, unless the save has left other files too.

        In that case it stays, to tell the next save that those may be removed.
        """
        run, base = self._run, f"{self._run.name}-{step}"
        with contextlib.suppress(OSError):
            names = run.fs.names_in(run.folder, (base,))
            if not any(name == base or name[len(base)] in ".-" for name in names):
                run.fs.remove(run.intent_path(step, NEW))

    def _sweep_parts(self, state: RunState, step: int, pruned: Collection[int] = ()) -> None:
        """Remove parts that will never be committed, while `step` is being saved.

        - Unfinished parts go if their writer is dead.
        - Finished parts go if their step is pruned, or is older than the last two listed steps.
          Those of later steps stay, since ranks may be ahead of the commits.

        The parts of `step` itself are examined only in a manager's first save. Otherwise every rank
        would examine every other rank's, at every step.
        """
        run, is_first, self._has_swept_parts = self._run, not self._has_swept_parts, True
        for other in state.with_hidden(PARTS) - (set() if is_first else {step}):
            is_behind = other != step and other < min(list(state.listed)[-2:], default=0)
            with contextlib.suppress(OSError):
                last_save = run.fs.stat(run.state_path) if is_behind or other in pruned else None
                before = last_save.modified + 1 if last_save else 0
                remove_abandoned_parts(run.fs, run.prefix(other), before)
