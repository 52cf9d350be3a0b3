"""Finds the newest step that loads, and passes over one only if its damage is proven."""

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
from tsckpt._training.history import History, step_in
from tsckpt._training.run_folder import RunFolder

_READS_THAT_PROVE_DAMAGE = 2  # a network can garble or hide a file once
_MAX_VAIN_READS = 50  # of steps that are pruned or replaced while they are being read


class _Candidate(NamedTuple):
    """One generation of a step, or whatever else the state file names as the latest."""

    name: str | None  # None for the folder, which stands for what its state file names
    step: int | None
    saved_at: float
    description: str


def restore_newest(
    run: RunFolder, ranks: Collective, load: Callable[[str], Any], damaged: set[int]
) -> tuple[int | None, Any]:
    """Gives the step too, and adds those that it passes over to `damaged`.

    It looks at the folder again after each failure. So a step that was pruned meanwhile is not
    taken for a damaged one: it has a newer one by then. In a group only rank 0 looks, and every
    failure is one of all ranks, so all take the same step.
    """
    failures: Counter[_Candidate] = Counter()
    reasons: dict[_Candidate, str] = {}
    passed_over: list[_Candidate] = []
    vain_reads, overwritten = 0, False
    while vain_reads < _MAX_VAIN_READS:
        for candidate in ranks.first("restore: look", lambda: _newest_first(run, run.look())):
            if failures[candidate] < _READS_THAT_PROVE_DAMAGE:
                break
            if candidate not in passed_over:
                passed_over.append(candidate)
                message = f"{candidate.description} is not intact: {reasons[candidate]}"
                warn(message)
                vain_reads = 0
                if candidate.step is not None and candidate.name:
                    damaged.add(candidate.step)
        else:
            if not passed_over:
                raise CheckpointNotFoundError("there is no step to restore", path=run.folder)
            reason = f"no step is intact; in the oldest, {reasons[passed_over[-1]]}"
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
            vain_reads += 1
            continue
        if not candidate.name:
            message = f"{run.state_path}: it names {candidate.description}, so that was restored"
            warn(f"{message}, though it is not this manager's")
        return candidate.step, loaded
    reason = f"steps are replaced faster than they can be read; in the last, {last_reason}"
    raise CheckpointNotFoundError(reason, path=run.folder)


def _newest_first(run: RunFolder, history: History) -> list[_Candidate]:
    steps = reversed(history.in_order_of_saving(with_lost=True))
    found = [
        _Candidate(name_of(run.prefix(step)), step, history.listed.get(step, 0), f"step {step}")
        for step in steps
    ]
    if other := _chosen_by_hand(run, history):
        found.insert(0, _Candidate(None, step_in(other), 0, repr(other)))
    return found


def _chosen_by_hand(run: RunFolder, history: History) -> str | None:
    """What an edited state file names as the latest, if that is none of this manager's steps."""
    roll = history.roll
    if roll.other_current or run.is_name_given or not roll.is_edited or not roll.saved_at:
        return roll.other_current
    name, step = next(reversed(roll.saved_at))
    return None if name == history.name else f"{name}-{step}"
