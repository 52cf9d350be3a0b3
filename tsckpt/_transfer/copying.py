"""Runs a plan's copies on the engine, with read sizes that suit cached, uncached or direct I/O."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.types import Array
from tsckpt._kernels.engine._engine import (
    Copy,
    NativeFile,
    Reads,
    Spans,
    copies_to_swap,
    group_by_file,
)
from tsckpt._storage.source import SourceFile
from tsckpt._transfer import workers
from tsckpt._transfer.workers import (
    SEGMENT_BYTES,
    SMALL_BYTES,
    DirectScratch,
    ProgressTracker,
    Scratch,
    Threads,
)

CHUNK_BYTES = 64 << 10
FILES_AT_ONCE = 8  # per job; each may take two descriptors
MIN_DIRECT_BYTES = 16 << 20  # a smaller job cannot keep enough direct requests in flight
DIRECT_SEGMENT_BYTES = 4 << 20

_MIN_PROBED_BYTES = 2 << 20  # for less, probing the page cache costs more than it saves
_MAX_PROBES = 16
_MIN_STREAMED_BYTES = 32 << 20  # less may stay in the CPU's cache, where its user will want it


class _ReadPolicy(NamedTuple):
    """How the engine is to cut a file's spans into reads."""

    segment_bytes: int  # the most that is read into a buffer at once
    min_in_place_bytes: int = 0  # a span this large is read straight into its array; 0 for never
    in_place_bytes: int = 0  # how much of such a span a thread takes at a time
    step_bytes: int = 0  # how much of that one call reads
    alignment: int = 1
    max_gap_bytes: int = 16 << 10  # a gap up to this size is read, to save a call
    streamed_step_bytes: int = 0  # if not 0, such a span may be streamed in steps of this size


_CACHED = _ReadPolicy(SEGMENT_BYTES, SMALL_BYTES, 2 << 20, 256 << 10)
_CACHED_LARGE = _CACHED._replace(streamed_step_bytes=256 << 10)
_UNCACHED = _ReadPolicy(4 << 20, 4 << 20, 16 << 20, 16 << 20)  # a disk needs long reads
_REMOTE = _ReadPolicy(4 << 20, 4 << 20, 4 << 20, 4 << 20)  # a store needs many at once
_DIRECT = _ReadPolicy(DIRECT_SEGMENT_BYTES, alignment=4096)


def run(
    copies: list[Copy], verify: bool, threads: Threads, tracker: ProgressTracker | None = None
) -> None:
    """Run the copies, and raise `DataLossError` for the first that is damaged."""
    for _, error in find_damage(copies, verify, threads, tracker):
        raise error
    for copy in copies_to_swap(copies):
        assert copy.out is not None
        swap_bytes(copy.out, copy.swap_unit)


def find_damage(
    copies: list[Copy], verify: bool, threads: Threads, tracker: ProgressTracker | None = None
) -> Iterator[tuple[Copy, DataLossError]]:
    """Run the copies, and yield each damaged one with its error. Raise if a file is unreadable."""
    files = iter(group_by_file(copies))
    at_once = max(FILES_AT_ONCE, copies[0].source.abilities.reads_at_once or 0) if copies else 0
    while batch := list(itertools.islice(files, at_once)):
        wanted = [(group[0].source, Spans(group, verify, CHUNK_BYTES)) for group in batch]
        _read(wanted, threads, tracker)
        for _, spans in wanted:
            for copy, is_cut_off, start, size in spans.find_damage():
                yield copy, _damage_error(copy, is_cut_off, start, size)


def swap_bytes(array: Array, unit: int) -> None:
    """Reverse the byte order of each `unit`-byte number, in place."""
    numbers = array if array.dtype.kind == "c" else array.view(f"u{unit}")
    np.ndarray.byteswap(numbers, inplace=True)


def _read(
    wanted: list[tuple[SourceFile, Spans]], threads: Threads, tracker: ProgressTracker | None
) -> None:
    """Read the spans of several files in one job."""
    job, count, new_scratch = Reads(), threads.for_cpu, Scratch
    total = sum(spans.size for _, spans in wanted)
    for source, spans in wanted:
        file, policy = _choose_policy(source, spans, total)
        job.add(spans, file, policy)
        if policy is _DIRECT:
            count, new_scratch = threads.for_io, DirectScratch
        elif policy is _REMOTE:
            count = threads.for_io
    if total < 2 * source.abilities.min_threaded_bytes:
        count = 1
    workers.run_job(job, [new_scratch() for _ in range(count)], tracker)


def _choose_policy(source: SourceFile, spans: Spans, total: int) -> tuple[NativeFile, _ReadPolicy]:
    """Choose how to read a file, by sampling whether its spans are in the page cache.

    `total` is the size of the whole job. Direct I/O is the fastest way to read from a disk, but it
    caches nothing. So it is used only for a first read, which leaves one page in the cache. Any
    process that finds that page there knows that the file is read repeatedly, and fills the cache.
    """
    file = source.file()
    if source.abilities.reads_at_once:
        return NativeFile(file), _REMOTE
    if not (probes := spans.sample_offsets(min(spans.size // _MIN_PROBED_BYTES, _MAX_PROBES))):
        return NativeFile(file), _CACHED
    (middle,) = spans.sample_offsets(1)
    was_read_before = file.is_cached(middle)  # asked first, since a probe may fetch its page
    if 2 * sum(map(file.is_cached, probes)) >= len(probes):
        return NativeFile(file), _CACHED_LARGE if total >= _MIN_STREAMED_BYTES else _CACHED
    # Bytes that are read but not wanted, such as other columns, are often wanted next: cache them.
    suits_direct_io = total >= MIN_DIRECT_BYTES and spans.wanted_size >= 0.9 * spans.size
    may_be_direct = source.abilities.direct_io and source.may_bypass_cache and not was_read_before
    if suits_direct_io and may_be_direct and (direct := file.direct()):
        file.read_some(middle, memoryview(bytearray(1)))
        return NativeFile(direct), _DIRECT
    return NativeFile(file), _UNCACHED


def _damage_error(copy: Copy, is_cut_off: bool, start: int, size: int) -> DataLossError:
    source: SourceFile = copy.source
    subject = copy.stored.subject if copy.stored else Subject(tensor=copy.tensor)
    if is_cut_off:
        return source.cut_off(copy.offset + start, size, source.file().stat().size, subject)
    return source.damage(subject, "fails its checksum", copy.offset + start, size)
