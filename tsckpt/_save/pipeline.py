"""Runs the stages of a save on all ranks: each plans and writes its share, and rank 0 commits.

A lone process is a group of one, and this is the only module of a save that asks how many ranks
there are. The answer decides where the data files wait for the commit: a lone process writes them
into the staging that it commits, and each of several ranks writes a part (see parts.py).

`tsckpt.save` and the manager both flatten a state, and then call `plan_save` and
`write_and_commit`.
"""

import contextlib
import functools
import itertools
from typing import NamedTuple

from tsckpt._core.collective import Alone, Collective, Group
from tsckpt._formats.base import Format
from tsckpt._formats.writer import WriteResult
from tsckpt._save.commit import Apply, commit
from tsckpt._save.flatten import FlatState
from tsckpt._save.parts import new_tag, remove_parts, require_mergeable, write_part
from tsckpt._save.plan import share_of
from tsckpt._save.write import Destination, tracker_for, write
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._transfer.workers import Progress


class SavePlan(NamedTuple):
    """What one rank is to write, and where."""

    state: FlatState
    part_tag: str | None = None  # how the id of this rank's part begins, if it is to write one

    @property
    def can_restart(self) -> bool:
        """Whether the whole save can be tried again: it needs no other rank, and no generator."""
        return self.part_tag is None and self.state.is_in_memory


def ranks_of(group: Group | None) -> Collective:
    """Return the ranks of a caller's `group`. A group of one is never sent a message."""
    return ranks if group is not None and (ranks := Collective(group)).size > 1 else Alone()


def require_format_for(ranks: Collective, format: Format, path: str) -> None:
    """Raise if there are several ranks, and the format cannot merge their parts."""
    if ranks.size > 1:
        require_mergeable(format, path)


def plan_save(ranks: Collective, stage: str, prefix: str, state: FlatState) -> SavePlan:
    """Return this rank's plan. `stage` describes the save, and must be the same on all ranks."""
    if ranks.size == 1:
        return SavePlan(state)  # which leaves a generator to be consumed while it is written
    return SavePlan(share_of(ranks, stage, prefix, state), new_tag())


def write_and_commit(
    ranks: Collective,
    staging: Staging,
    destination: Destination,
    plan: SavePlan,
    progress: Progress | None,
    apply: Apply = Transaction.apply,
) -> None:
    """Write and commit on all ranks. If any fails, all raise, and none leaves a file behind.

    Only rank 0 uses its `staging`. See `commit` for `apply`.
    """
    state, tag = plan

    def write_own() -> list[WriteResult]:
        if tag is None:
            tracker = tracker_for(state, destination.options, progress)
            return [write(staging, destination, state, tracker)]
        attempt = functools.partial(write_part, destination, state, progress, tag)
        return retry_save(attempt, destination.prefix)

    def commit_all() -> None:
        # Closed here, so that no other rank returns while hidden files are still being removed.
        with contextlib.closing(staging):
            commit(staging, destination, list(itertools.chain(*results_by_rank)), apply)

    try:
        results_by_rank = ranks.gather("save: write", write_own)
        ranks.on_root("save: commit", commit_all)
    except BaseException:
        if tag is not None:
            remove_parts(
                destination.fs, destination.prefix, lambda part_id: part_id.startswith(tag)
            )
        raise
