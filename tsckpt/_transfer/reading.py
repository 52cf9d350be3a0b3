"""Runs a plan. Small copies that lie together share one read, and the rest go on threads."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tsckpt._core.errors import CheckpointError, Subject, without_frames
from tsckpt._kernels import _plan
from tsckpt._kernels._plan import Copy
from tsckpt._transfer import workers
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Plan
from tsckpt._transfer.workers import SEGMENT_BYTES, SMALL_BYTES, Meter, Scratch, Work

_GAP_WORTH_READING_BYTES = 16 << 10
_BATCH = Subject("a batch of small tensors")


class _Batch(NamedTuple):
    """Copies from one stretch of a file: one that is large, or any number that are small."""

    start: int
    stop: int
    array_bytes: int
    copies: list[Copy]

    @property
    def is_large(self) -> bool:
        return self.copies[0].size > SMALL_BYTES


def fill(plan: Plan, verify: bool, threads: int, meter: Meter | None = None) -> None:
    """Fills the plan's arrays, or raises the first error."""
    workers.run(_work(plan, verify), threads, meter)


def find_problems(plan: Plan, threads: int, meter: Meter) -> Iterator[tuple[str, CheckpointError]]:
    """Checks all of a plan, whatever fails. Gives each error with its tensor's name."""

    def problems(tensor: str, check: Callable[[], Work]) -> Iterator[tuple[str, CheckpointError]]:
        try:
            workers.run(check(), threads)
        except CheckpointError as error:
            yield tensor, without_frames(error)

    scratch = Scratch()
    for batch in _batches(plan):
        for copy in batch.copies if batch.is_large else _try_together(batch, True, scratch):
            yield from problems(copy.tensor, functools.partial(_alone, copy, True))
        meter.advance(batch.array_bytes)
    for extract in plan.extracts:
        yield from problems(extract.tensor, extract.payload.verify)
        meter.advance(extract.array_bytes)


def _batches(plan: Plan) -> Iterator[_Batch]:
    found = _plan.batches(plan.copies, SMALL_BYTES, SEGMENT_BYTES, _GAP_WORTH_READING_BYTES)
    return map(_Batch._make, found)


def _work(plan: Plan, verify: bool) -> Work:
    scratch = Scratch()
    for batch in _batches(plan):
        if batch.is_large:
            yield from _alone(batch.copies[0], verify)
        elif batch.stop - batch.start < batch.copies[0].source.abilities.min_threaded_bytes:
            yield _fill_together(batch, verify, scratch)
        else:
            yield functools.partial(_fill_together, batch, verify)
    for extract in plan.extracts:
        assert extract.window is not None
        yield from extract.payload.read(extract.window, verify)


def _fill_together(batch: _Batch, verify: bool, scratch: Scratch) -> int:
    for copy in _try_together(batch, verify, scratch):
        workers.run(_alone(copy, verify))
    return batch.array_bytes


def _try_together(batch: _Batch, verify: bool, scratch: Scratch) -> list[Copy]:
    """Gives the copies that failed. Done again alone, each gives an error that names its tensor."""
    data = scratch.take(batch.stop - batch.start)
    try:
        batch.copies[0].source.read_into(batch.start, data, _BATCH)
    except CheckpointError:
        return batch.copies
    return _plan.unpack(data, batch.start, batch.copies, verify)


def _alone(copy: Copy, verify: bool) -> Work:
    subject = Subject(copy.detail, copy.tensor)
    stored = ByteRange(copy.source, copy.offset, copy.size, copy.crc, subject, copy.chunks)
    if copy.out is None:
        return stored.verify()
    return stored.read_bytes(0, copy.out.reshape(-1).view(np.uint8), verify)
