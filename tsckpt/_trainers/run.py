"""Saves the checkpoints of a Trainer's run, and finds the one to resume from, on all ranks."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from accelerate.utils import gather_object

from tsckpt._core.errors import CheckpointError, DataLossError, warn
from tsckpt._formats import folder_checksums
from tsckpt._trainers.deferring import DeferredFiles
from tsckpt._trainers.folders import StagedCheckpoint, StagingFolder, staging_folders_in, steps_in
from tsckpt._trainers.verifying import problem_in
from tsckpt._training.background import BackgroundSaves

_T = TypeVar("_T")
_ACCEPT_CHANGES = f"if you changed it on purpose, delete its {folder_checksums.NAME}"


class Retention(NamedTuple):
    """Which checkpoints to keep beside a new one."""

    limit: int | None
    best: str | None  # the name of its folder


class _Staging(NamedTuple):
    """A staging folder. On each storage that the ranks have, the rank that created it owns it."""

    folder: StagingFolder
    is_owner: bool
    is_shared: bool  # all ranks see this very folder


class TrainerRun:
    """The checkpoints of one Trainer. Every rank makes the same calls, except for `finish`."""

    def __init__(self, is_first_rank: bool, is_first_on_node: bool) -> None:
        self._is_first_rank, self._is_first_on_node = is_first_rank, is_first_on_node
        self._saves, self._deferred = BackgroundSaves(), DeferredFiles()
        self._damaged: set[str] = set()  # the names of the checkpoints that a resume passed over

    def save(
        self,
        folder: Path,
        write: Callable[[Path], Retention],
        may_defer: bool,
        in_background: bool,
    ) -> Callable[[], None]:
        """Have `write` save a checkpoint within a staging folder, and publish it as `folder`.

        With `may_defer`, its large files are only copied into memory while it runs. Returns a
        function that updates the checksums, to call after code that may change the published files.
        """
        on_all_ranks(self._saves.wait)
        staging, is_owner, is_shared = self._new_staging(folder.parent)
        checkpoint = StagedCheckpoint(staging, folder.name)
        with contextlib.ExitStack() as cleanup:
            if is_owner:
                cleanup.callback(staging.close)
            with contextlib.ExitStack() as deferring:
                if is_owner and may_defer and in_background:
                    checkpoint.deferred = deferring.enter_context(
                        self._deferred.under(checkpoint.path)
                    )
                retention = write(staging.path)
            # Whoever has made the folder is about to use it. And with several storages, none may
            # drop an old checkpoint before all have the new one.
            may_go_on = in_background and is_shared and not folder.exists()
            steps = [checkpoint.publish, lambda: self._rotate(checkpoint, retention)]
            if not all(on_all_ranks(lambda: may_go_on)):  # after which all ranks have written
                for step in steps:
                    on_all_ranks(step if is_owner else _nothing)
                return checkpoint.update_checksums if is_owner else _nothing
            if is_owner:
                self._saves.start(
                    functools.partial(_in_order, steps, cleanup.pop_all()), str(folder)
                )
        return _nothing

    def finish(self) -> None:
        """Wait for this rank's background save, and raise its error. No other rank takes part."""
        self._saves.wait()

    def free(self) -> None:
        """Free the memory of the last snapshot."""
        self._deferred.free()

    def sweep(self, run: Path) -> None:
        """Clear away what killed saves have left in a run's folder."""
        if any(on_all_ranks(lambda: bool(staging_folders_in(run)))):
            with self._owning(run) as staging:
                on_all_ranks(staging.folder.sweep if staging.is_owner else _nothing)

    def newest_intact(self, run: Path) -> Path | None:
        """Return the newest checkpoint that is whole for all ranks, or None if there is none.

        Warns of each newer one. Raises `DataLossError` if there are only damaged ones.
        """
        with self._owning(run) as staging:
            listed = on_all_ranks(lambda: steps_in(run) if staging.is_owner else {})
            steps = {name: step for some in listed for name, step in some.items()}
            problems = []
            for name in sorted(steps, key=steps.__getitem__, reverse=True):
                if not (problem := _problem_on_any_rank(run / name, staging)):
                    return run / name
                warn(f"{name} is not intact, so it is passed over: {problem}")
                problems.append(problem)
                self._damaged.add(name)
        if problems:
            reason = f"no checkpoint here is intact; in the newest, {problems[0]}"
            raise DataLossError(reason, path=str(run), hint=_ACCEPT_CHANGES)
        return None

    def require_intact(self, folder: Path, run: Path, hint: str) -> None:
        """Raise `DataLossError` on all ranks unless a checkpoint, of any run, is whole."""
        on_all_ranks(self._saves.wait)
        with self._owning(run) as staging:
            if problem := _problem_on_any_rank(folder, staging):
                reason = f"this checkpoint is not intact: {problem}"
                raise DataLossError(reason, path=str(folder), hint=f"{hint}; {_ACCEPT_CHANGES}")

    def _rotate(self, new: StagedCheckpoint, retention: Retention) -> None:
        self._damaged.discard(new.name)
        if (limit := retention.limit or 0) > 0:
            new.staging.rotate(limit, new.name, retention.best, self._damaged)

    def _new_staging(self, run: Path) -> _Staging:
        """Create a staging folder on each storage. Rank 0 tries before the other nodes."""

        def create_first() -> str:
            token = os.urandom(8).hex()
            if self._is_first_rank:
                StagingFolder(run, token).try_create()
            return token

        folder = StagingFolder(run, on_all_ranks(create_first)[0])
        is_owner = self._is_first_rank

        def create_on_node() -> bool:
            nonlocal is_owner
            is_owner = is_owner or (self._is_first_on_node and folder.try_create())
            return is_owner

        owners = sum(on_all_ranks(create_on_node))
        return _Staging(folder, is_owner, owners == 1)

    @contextlib.contextmanager
    def _owning(self, run: Path) -> Iterator[_Staging]:
        """Find one rank on each storage, by way of a staging folder that stays empty."""
        staging = self._new_staging(run)
        try:
            yield staging
        finally:
            if staging.is_owner:
                staging.folder.close()


def on_all_ranks(work: Callable[[], _T]) -> list[_T]:
    """Do the work on every rank, and all-gather the results. If it fails on any, all raise."""
    try:
        result = work()
    except Exception as error:
        gather_object([(None, f"{type(error).__name__}: {error}")])
        raise
    outcomes = gather_object([(result, None)])
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise CheckpointError(f"rank {rank} failed with {failure}")
    return [result for result, _ in outcomes]


def _problem_on_any_rank(folder: Path, staging: _Staging) -> str | None:
    found = on_all_ranks(
        lambda: problem_in(folder, staging.is_shared) if staging.is_owner else None
    )
    return next(filter(None, found), None)


def _in_order(steps: list[Callable[[], None]], cleanup: contextlib.ExitStack) -> None:
    with cleanup:
        for step in steps:
            step()


def _nothing() -> None:
    pass
