"""Runs a read plan: first all that needs decoding, and then all the copies, on the engine."""

import itertools
from collections.abc import Iterator

from tsckpt._core.errors import CheckpointError, without_traceback
from tsckpt._kernels.engine._engine import Copy, group_by_file
from tsckpt._transfer import copying, workers
from tsckpt._transfer.plan import Extract, Plan, Work
from tsckpt._transfer.workers import ProgressTracker, Task, Threads

Problems = Iterator[tuple[str, CheckpointError]]


def fill(
    plan: Plan, verify: bool, threads: Threads, tracker: ProgressTracker | None = None
) -> None:
    """Fill the plan's arrays, or raise the first error."""
    if plan.batches or plan.extracts:
        run(itertools.chain(_decoding_work(plan, verify), plan.copies), verify, threads, tracker)
    else:
        copying.run(plan.copies, verify, threads, tracker)


def run(work: Work, verify: bool, threads: Threads, tracker: ProgressTracker | None = None) -> None:
    """Run the tasks in `work` on threads, and then run its copies together."""
    copies: list[Copy] = []

    def tasks() -> Iterator[Task | int]:
        for step in work:
            if isinstance(step, Copy):
                copies.append(step)
            else:
                yield step

    workers.run(tasks(), threads.for_cpu, tracker)
    copying.run(copies, verify, threads, tracker)


def find_problems(plan: Plan, threads: Threads, tracker: ProgressTracker) -> Problems:
    """Verify a whole plan, continuing past errors. Yield (tensor name, error) for each."""
    for copies in group_by_file(plan.copies):
        yield from _verify_copies(copies, threads, tracker)
    for step in _iter_extracts(plan, verify=True):
        if isinstance(step, Extract):
            try:
                run(step.payload.verify(), True, threads)
            except CheckpointError as error:
                yield step.tensor, without_traceback(error)
        tracker.advance(step.array_bytes if isinstance(step, Extract) else step)


def _verify_copies(copies: list[Copy], threads: Threads, tracker: ProgressTracker) -> Problems:
    """Verify the copies of one file. If it is unreadable or was replaced, all of them fail."""
    found: dict[Copy, CheckpointError] = {}
    try:
        for copy, damage in copying.find_damage(copies, True, threads, tracker):
            found.setdefault(copy, damage)
    except CheckpointError as error:
        found = dict.fromkeys(copies, without_traceback(error))
    return ((str(copy.tensor), error) for copy, error in found.items())


def _iter_extracts(plan: Plan, verify: bool) -> Iterator[int | Extract]:
    """Run the batches, and yield their progress and extracts, and then the plan's own extracts."""
    return itertools.chain(*(batch.run(verify) for batch in plan.batches), plan.extracts)


def _decoding_work(plan: Plan, verify: bool) -> Work:
    for step in _iter_extracts(plan, verify):
        if isinstance(step, Extract):
            assert step.region is not None
            yield from step.payload.read(step.region, verify)
        else:
            yield step
