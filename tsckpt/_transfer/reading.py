"""Runs a plan: first what needs decoding, and then all copies together, on the engine."""

import itertools
from collections.abc import Iterator

from tsckpt._core.errors import CheckpointError, without_frames
from tsckpt._kernels.engine._plan import Copy, by_file
from tsckpt._transfer import copying, workers
from tsckpt._transfer.plan import Extract, Plan, Work
from tsckpt._transfer.workers import ProgressTracker, Task, Threads

Problems = Iterator[tuple[str, CheckpointError]]


def fill(
    plan: Plan, verify: bool, threads: Threads, tracker: ProgressTracker | None = None
) -> None:
    """Fills the plan's arrays, or raises the first error."""
    if plan.batches or plan.extracts:
        run(itertools.chain(_decoding(plan, verify), plan.copies), verify, threads, tracker)
    else:
        copying.run(plan.copies, verify, threads, tracker)


def run(work: Work, verify: bool, threads: Threads, tracker: ProgressTracker | None = None) -> None:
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
    """Checks all of a plan, whatever fails. Gives each error with its tensor's name."""
    for copies in by_file(plan.copies):
        yield from _problems_of_copies(copies, threads, tracker)
    for step in _extracts(plan, verify=True):
        if isinstance(step, Extract):
            try:
                run(step.payload.verify(), True, threads)
            except CheckpointError as error:
                yield step.tensor, without_frames(error)
        tracker.advance(step.array_bytes if isinstance(step, Extract) else step)


def _problems_of_copies(copies: list[Copy], threads: Threads, tracker: ProgressTracker) -> Problems:
    """If their file cannot be read, as when it has been replaced, that is a problem of each."""
    found: dict[Copy, CheckpointError] = {}
    try:
        for copy, damage in copying.faults(copies, True, threads, tracker):
            found.setdefault(copy, damage)
    except CheckpointError as error:
        found = dict.fromkeys(copies, without_frames(error))
    return ((str(copy.tensor), error) for copy, error in found.items())


def _extracts(plan: Plan, verify: bool) -> Iterator[int | Extract]:
    return itertools.chain(*(batch.run(verify) for batch in plan.batches), plan.extracts)


def _decoding(plan: Plan, verify: bool) -> Work:
    for step in _extracts(plan, verify):
        if isinstance(step, Extract):
            assert step.region is not None
            yield from step.payload.read(step.region, verify)
        else:
            yield step
