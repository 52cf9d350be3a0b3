"""Carries out a save plan: every rank writes its tensors, and rank 0 commits them all."""

import functools
import itertools

from tsckpt._core.collective import Collective
from tsckpt._formats.writer import WriteResult
from tsckpt._save.commit import Apply, commit
from tsckpt._save.parts import remove_parts, write_part
from tsckpt._save.plan import SavePlan
from tsckpt._save.write import Destination, tracker_for, write
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._transfer.workers import Progress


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

    try:
        results = list(itertools.chain.from_iterable(ranks.gather("save: write", write_own)))
        ranks.on_root("save: commit", lambda: commit(staging, destination, results, apply))
    except BaseException:
        if tag is not None:
            remove_parts(destination.fs, destination.prefix, lambda token: token.startswith(tag))
        raise
