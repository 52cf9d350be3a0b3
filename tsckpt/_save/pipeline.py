"""Runs the stages of a save on all ranks: each plans and writes its share, and rank 0 commits.

A lone process is a group of one, and this is the only module of a save that asks how many ranks
there are. A lone process has nothing to plan, and writes straight into the staging that it commits.

`tsckpt.save` and the manager both flatten a state, and then call `plan_save` and
`write_and_commit`, within a `Collective.call`.
"""

import contextlib
from typing import NamedTuple

from tsckpt._core.collective import Alone, Collective, Group
from tsckpt._formats.base import Format
from tsckpt._formats.writer import WriteResult
from tsckpt._save.commit import Apply, commit
from tsckpt._save.flatten import FlatState
from tsckpt._save.parts import require_mergeable
from tsckpt._save.plan import Planner, Share
from tsckpt._save.shares import write_shares
from tsckpt._save.write import Destination, tracker_for, write
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._transfer.workers import Progress


class SavePlan(NamedTuple):
    """What one rank is to write."""

    state: FlatState
    share: Share | None = None  # in a group of several

    @property
    def can_restart(self) -> bool:
        """Whether the whole save can be tried again: it needs no other rank, and no generator."""
        return self.share is None and self.state.is_in_memory


def ranks_of(group: Group | None) -> Collective:
    """Return the ranks of a caller's `group`. A group of one is never sent a message."""
    return ranks if group is not None and (ranks := Collective(group)).size > 1 else Alone()


def require_format_for(ranks: Collective, format: Format, path: str) -> None:
    """Raise if there are several ranks, and the format cannot join their files."""
    if ranks.size > 1:
        require_mergeable(format, path)


def plan_save(
    ranks: Collective, stage: str, series: str, destination: Destination, state: FlatState
) -> SavePlan:
    """Return this rank's plan. `stage` describes the save, and must be the same on all ranks.

    The last plan with the same `series`, which names a run, is reused if it fits.
    """
    if ranks.size == 1:
        return SavePlan(state)  # which leaves a generator to be consumed while it is written
    planner: Planner = ranks.cache.setdefault(series, Planner())
    share = planner.share_of(ranks, stage, destination, state)
    return SavePlan(share.state, share)


def write_and_commit(
    ranks: Collective,
    staging: Staging,
    destination: Destination,
    plan: SavePlan,
    progress: Progress | None,
    apply: Apply = Transaction.apply,
) -> None:
    """Write and commit on all ranks. If any fails, all raise.

    Only rank 0 uses its `staging`, which then holds the files of all. See `commit` for `apply`.
    """
    state, share = plan

    def commit_result(result: WriteResult) -> None:
        with contextlib.closing(staging):
            commit(staging, destination, [result], apply)

    if share is None:
        tracker = tracker_for(state, destination.options, progress)
        commit_result(write(staging, destination, state, tracker))
    else:
        share = share._replace(state=state)  # which may be a snapshot by now
        write_shares(ranks, staging, destination, share, progress, commit_result)
