"""Finds the newest step that loads, and skips one only if its damage is proven."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from tsckpt._core.collective import Collective
from tsckpt._core.errors import (
    CheckpointNotFoundError,
    DataLossError,
    ReplacedFileError,
    has_overwritten,
    note_overwritten,
    warn,
)
from tsckpt._storage.paths import join, name_of
from tsckpt._training.run import RunDirectory, RunState, name_and_step

_READS_THAT_PROVE_DAMAGE = 2  # a network can garble or hide a file once
_MAX_FAILED_READS = 50  # of steps that are pruned or replaced while they are being read


class _Candidate(NamedTuple):
    """One version of a step, or whatever else the state file names as the latest."""

    name: str | None  # None for the folder, which stands for what its state file names
    step: int | None
    saved_at: float
    description: str


def restore_newest(
    run: RunDirectory, ranks: Collective, load: Callable[[str], Any], damaged: set[int]
) -> tuple[int | None, Any, dict[int, float]]:
    """Load the newest intact step that is not abandoned.

    Returns its number, what `load` returned, and the steps that it chose from, as `RunState.times`.

    Steps that it skips are added to `damaged`. It reads the directory again after each failure, so
    a step that was pruned meanwhile is not taken for a damaged one. Only rank 0 reads it, and a
    failure on one rank raises on all, so all ranks choose the same step.
    """
    failures: Counter[_Candidate] = Counter()
    reasons: dict[_Candidate, str] = {}
    skipped: list[_Candidate] = []
    failed_reads, overwritten = 0, False
    while failed_reads < _MAX_FAILED_READS:
        candidates = ranks.on_root("restore: look", lambda: _newest_first(run, run.read()))
        for candidate in candidates:
            if failures[candidate] < _READS_THAT_PROVE_DAMAGE:
                break
            if candidate not in skipped:
                skipped.append(candidate)
                message = f"{candidate.description} is not intact: {reasons[candidate]}"
                warn(message)
                failed_reads = 0
                if candidate.step is not None and candidate.name:
                    damaged.add(candidate.step)
        else:
            if not skipped:
                raise CheckpointNotFoundError("there is no step to restore", path=run.folder)
            reason = f"no step is intact; in the oldest, {reasons[skipped[-1]]}"
            raise DataLossError(reason, path=run.folder)
        try:
            loaded = load(join(run.folder, candidate.name) if candidate.name else run.folder)
        except BaseException as error:
            if overwritten := overwritten or has_overwritten(error):
                note_overwritten(error)
            if not isinstance(error, DataLossError | CheckpointNotFoundError):
                raise
            failures[candidate] += 0 if isinstance(error, ReplacedFileError) else 1
            reasons[candidate] = last_reason = str(error)
            failed_reads += 1
            continue
        if not candidate.name:
            message = f"{run.state_path}: it names {candidate.description}, so that was restored"
            warn(f"{message}, though it is not this manager's")
        times = {c.step: c.saved_at for c in reversed(candidates) if c.name and c.step is not None}
        return candidate.step, loaded, times
    reason = f"steps are replaced faster than they can be read; in the last, {last_reason}"
    raise CheckpointNotFoundError(reason, path=run.folder)


def _newest_first(run: RunDirectory, state: RunState) -> list[_Candidate]:
    steps = reversed(state.in_order_of_saving(with_missing=True))
    found = [
        _Candidate(name_of(run.prefix(step)), step, state.listed.get(step, 0), f"step {step}")
        for step in steps
        if not state.is_abandoned(step)
    ]
    if other := _chosen_by_hand(run, state):
        key = name_and_step(other)
        found.insert(0, _Candidate(None, key[1] if key else None, 0, repr(other)))
    return found


def _chosen_by_hand(run: RunDirectory, state: RunState) -> str | None:
    """Return what an edited state file names as the latest, if that is not this manager's."""
    file = state.file
    if file.other_current or run.given_name or not file.is_edited or not file.saved_at:
        return file.other_current
    name, step = next(reversed(file.saved_at))
    return None if name == state.name else f"{name}-{step}"
