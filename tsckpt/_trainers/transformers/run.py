"""Saves the checkpoints of a Trainer's run, and finds the one to resume from, on all ranks."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from accelerate.utils import gather_object

from tsckpt._core.errors import CheckpointError, DataLossError, warn
from tsckpt._formats import folder_checksums
from tsckpt._trainers.transformers.deferring import DeferredFiles
from tsckpt._trainers.transformers.folders import (
    StagedCheckpoint,
    StagingFolder,
    staging_folders_in,
    steps_in,
)
from tsckpt._trainers.transformers.verifying import problem_in
from tsckpt._training.background import BackgroundSaves

_T = TypeVar("_T")


class Retention(NamedTuple):
    """Which checkpoints to keep beside a new one."""

    limit: int | None
    best: str | None  # the name of its folder


class TrainerRun:
    """The checkpoints of one Trainer. Every rank makes the same calls, unless a method says not.

    The ranks may share one storage, or each node may have its own. On each, one rank owns the
    staging folder, and does all that is done to the run's folder.
    """

    def __init__(self, is_first_rank: bool, is_first_on_node: bool) -> None:
        self._is_first_rank, self._is_first_on_node = is_first_rank, is_first_on_node
        self._saves, self.deferred = BackgroundSaves(), DeferredFiles()
        self._damaged: set[str] = set()  # the names of the checkpoints that a resume passed over

    @contextlib.contextmanager
    def stage(self, folder: Path, deferred_names: tuple[str, ...]) -> Iterator[StagedCheckpoint]:
        """Wait for the last save, and yield a hidden place to write the checkpoint `folder` in.

        Files whose names end in one of `deferred_names` are only copied into memory for now.
        """
        self.wait()
        checkpoint = StagedCheckpoint(staging := self._new_staging(folder.parent), folder.name)
        try:
            with self.deferred.under(checkpoint.path, deferred_names if staging.is_owner else ()):
                yield checkpoint
        except BaseException:
            staging.close()
            raise

    def publish(self, new: StagedCheckpoint, retention: Retention, in_background: bool) -> bool:
        """Complete and publish a staged checkpoint, and rotate. Return whether that is done."""
        staging = new.staging

        def complete() -> None:
            self.deferred.write()
            new.publish()

        def rotate() -> None:
            self._damaged.discard(new.name)
            if (limit := retention.limit or 0) > 0:
                staging.rotate(limit, new.name, retention.best, self._damaged)

        def in_thread() -> None:
            with contextlib.closing(staging):
                complete()
                rotate()

        # With several storages, none may drop an old checkpoint before all have the new one. And
        # if the folder exists, the code that made it expects the files there next.
        may_go_on = in_background and staging.is_shared and not new.final_path.exists()
        # The all-gather is also the barrier after which every rank has written its files.
        if all(_on_all_ranks(lambda: may_go_on)):
            if staging.is_owner:
                self._saves.start(in_thread, str(new.final_path))
            return False
        with contextlib.closing(staging):
            _on_owners(staging, complete)
            _on_owners(staging, rotate)
        return True

    def update_checksums(self, published: StagedCheckpoint) -> None:
        """Record what the program has done to a checkpoint's files since it was published."""
        _on_all_ranks(lambda: None)  # a barrier, as any rank may be adding a file
        _on_owners(published.staging, published.update_checksums)

    def wait(self) -> None:
        """Wait for the background save, and raise its error on all ranks."""
        _on_all_ranks(self._saves.wait)

    def wait_locally(self) -> None:
        """Wait for this rank's background save, and raise its error. No other rank takes part."""
        self._saves.wait()

    def sweep(self, run: Path) -> list[str]:
        """Clear away what killed saves have left, and return the checkpoints that were put back."""
        if not any(_on_all_ranks(lambda: bool(staging_folders_in(run)))):
            return []
        with contextlib.closing(self._new_staging(run)) as staging:
            return [name for names in _on_owners(staging, staging.sweep) for name in names]

    def newest_intact(self, run: Path) -> Path | None:
        """Return the newest checkpoint that is whole for all ranks, or None if there is none.

        Warns of each newer one. Raises `DataLossError` if there are only damaged ones.
        """
        with contextlib.closing(self._new_staging(run)) as staging:
            listed = _on_owners(staging, lambda: steps_in(run))
            steps = {name: step for some in listed for name, step in some.items()}
            problems = []
            for name in sorted(steps, key=steps.__getitem__, reverse=True):
                if not (problem := _problem_on_any_storage(run / name, staging)):
                    return run / name
                warn(f"{name} is not intact, so it is passed over: {problem}")
                problems.append((run / name, problem))
                self._damaged.add(name)
        if problems:
            newest, problem = problems[0]
            raise DataLossError(
                f"no checkpoint is intact: {problem}", path=str(run), hint=_way_out(newest)
            )
        return None

    def require_intact(self, folder: Path, run: Path, hint: str) -> None:
        """Raise `DataLossError` on all ranks unless a checkpoint, of any run, is whole."""
        self.wait()
        with contextlib.closing(self._new_staging(run)) as staging:
            if problem := _problem_on_any_storage(folder, staging):
                reason = f"it is not intact: {problem}"
                raise DataLossError(reason, path=str(folder), hint=f"{hint}; {_way_out(folder)}")

    def _new_staging(self, run: Path) -> StagingFolder:
        """Create a staging folder on each storage. Rank 0 tries before the other nodes."""
        staging = StagingFolder(run, _on_all_ranks(lambda: os.urandom(8).hex())[0])
        _on_all_ranks(lambda: self._is_first_rank and staging.try_create())
        owners = _on_all_ranks(lambda: self._is_first_on_node and staging.try_create())
        staging.is_shared = sum(owners) == 1
        return staging


def _on_all_ranks(work: Callable[[], _T]) -> list[_T]:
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


def _on_owners(staging: StagingFolder, work: Callable[[], _T]) -> list[_T]:
    """Do the work once on each storage, and give every rank the results or an error."""
    results = _on_all_ranks(lambda: [work()] if staging.is_owner else [])
    return [result for own in results for result in own]


def _problem_on_any_storage(folder: Path, staging: StagingFolder) -> str | None:
    found = _on_owners(staging, lambda: problem_in(folder, staging.is_shared))
    return next(filter(None, found), None)


def _way_out(folder: Path) -> str:
    if (folder / folder_checksums.NAME).exists():
        return f"if you changed it on purpose, delete its {folder_checksums.NAME}"
    return "to start from its weights alone, load them with from_pretrained"
