"""Has the engine do a plan's copies, at a pace that suits where each file's bytes are."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.types import Array
from tsckpt._kernels.engine._job import NativeFile
from tsckpt._kernels.engine._plan import Copy, by_file, needing_a_swap
from tsckpt._kernels.engine._reads import Reads, Spans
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
FILES_AT_ONCE = 8  # in one job, each of which may take two descriptors
MIN_DIRECT_BYTES = 16 << 20  # less cannot keep enough requests in flight
DIRECT_SEGMENT_BYTES = 4 << 20

_MIN_PROBED_BYTES = 2 << 20  # for less, asking whether it is cached costs more than it saves
_MAX_PROBES = 16


class _Pace(NamedTuple):
    """How the engine is to cut up a file's spans."""

    segment_bytes: int  # that are read into a buffer at once
    min_in_place_bytes: int = 0  # from which a span is read straight into its array; 0 for never
    in_place_bytes: int = 0  # of such a span, that one thread takes at a time
    step_bytes: int = 0  # of those, that one call reads
    alignment: int = 1
    max_gap_bytes: int = 16 << 10  # that is worth reading to save a call


_CACHED = _Pace(SEGMENT_BYTES, SMALL_BYTES, 2 << 20, 256 << 10)
_UNCACHED = _Pace(4 << 20, 4 << 20, 16 << 20, 16 << 20)  # a disk or a network likes long reads
_DIRECT = _Pace(DIRECT_SEGMENT_BYTES, alignment=4096)


def run(
    copies: list[Copy], verify: bool, threads: Threads, tracker: ProgressTracker | None = None
) -> None:
    """Does the copies, or raises for the first that is damaged."""
    for _, error in faults(copies, verify, threads, tracker):
        raise error
    for copy in needing_a_swap(copies):
        assert copy.out is not None
        swap_bytes(copy.out, copy.swap_unit)


def faults(
    copies: list[Copy], verify: bool, threads: Threads, tracker: ProgressTracker | None = None
) -> Iterator[tuple[Copy, DataLossError]]:
    """Does the copies, and gives each that is damaged. Raises if a file cannot be read at all."""
    files = iter(by_file(copies))
    while some_files := list(itertools.islice(files, FILES_AT_ONCE)):
        wanted = [(some[0].source, Spans(some, verify, CHUNK_BYTES)) for some in some_files]
        _read(wanted, threads, tracker)
        for _, spans in wanted:
            for copy, is_cut_off, start, size in spans.judge():
                yield copy, _error(copy, is_cut_off, start, size)


def swap_bytes(array: Array, unit: int) -> None:
    """Reverses each number of `unit` bytes, in place."""
    numbers = array if array.dtype.kind == "c" else array.view(f"u{unit}")
    np.ndarray.byteswap(numbers, inplace=True)


def _read(
    wanted: list[tuple[SourceFile, Spans]], threads: Threads, tracker: ProgressTracker | None
) -> None:
    job, count, new_scratch = Reads(), threads.for_cpu, Scratch
    total = sum(spans.size for _, spans in wanted)
    for source, spans in wanted:
        port, pace = _way_to_read(source, spans, total)
        job.add(spans, port, pace)
        if pace is _DIRECT:
            count, new_scratch = threads.for_io, DirectScratch
    if total < 2 * source.abilities.min_threaded_bytes:
        count = 1
    workers.run_job(job, [new_scratch() for _ in range(count)], tracker)


def _way_to_read(source: SourceFile, spans: Spans, total: int) -> tuple[NativeFile, _Pace]:
    file = source.file()
    is_free_to_ask = file.descriptor() is None  # as a store's file is, which is never cached
    probes = spans.samples(min(spans.size // _MIN_PROBED_BYTES, _MAX_PROBES) or is_free_to_ask)
    if 2 * sum(map(file.is_cached, probes)) >= len(probes):
        return NativeFile(file), _CACHED
    # What is read but not wanted, such as other columns, is likely to be asked for next.
    suits_direct_io = total >= MIN_DIRECT_BYTES and spans.wanted_size >= 0.9 * spans.size
    if suits_direct_io and source.abilities.direct_io and (direct := file.direct()):
        return NativeFile(direct), _DIRECT
    return NativeFile(file), _UNCACHED


def _error(copy: Copy, is_cut_off: bool, start: int, size: int) -> DataLossError:
    source: SourceFile = copy.source
    subject = copy.stored.subject if copy.stored else Subject(tensor=copy.tensor)
    if is_cut_off:
        return source.cut_off(copy.offset + start, size, source.file().stat().size, subject)
    return source.damage(subject, "fails its checksum", copy.offset + start, size)
