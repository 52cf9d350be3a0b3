"""Appends bytes to new files.

A `Stream` is bytes of which any thread can produce any range. An `Output` queues streams, and the
engine then writes the whole queue at once.
"""

import bisect
import itertools
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import DType
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _crc32c
from tsckpt._kernels.engine._engine import NativeFile, Writes
from tsckpt._storage.staging.base import WRITE_BACK_BYTES, StagedFile
from tsckpt._transfer import workers
from tsckpt._transfer.byte_range import ByteRange, ChunkCrcs
from tsckpt._transfer.copying import (
    CHUNK_BYTES,
    DIRECT_SEGMENT_BYTES,
    FILES_AT_ONCE,
    MIN_DIRECT_BYTES,
    swap_bytes,
)
from tsckpt._transfer.workers import (
    ONE_THREAD,
    SMALL_BYTES,
    DirectScratch,
    ProgressTracker,
    Scratch,
    Threads,
)
from tsckpt._values.pieces import Elements, LazyTensor

WRITE_SEGMENT_BYTES = 2 << 20  # the size of a huge page, so the page cache can use one
_CACHE_LINE_BYTES = 64
_BUFFER_BYTES = 2 << 20

Fill: TypeAlias = Callable[[int, memoryview, Scratch], None]  # fills a buffer, from an offset
MakePart: TypeAlias = Callable[[int, Scratch], bytes | memoryview]  # returns a part, by number


class Stream(NamedTuple):
    """A source of `size` bytes: an array or buffer, or a function that produces any range.

    The engine reads an array in C order without the GIL. To call a function it takes the GIL.
    """

    size: int
    content: Array | bytes | memoryview | Fill
    array_bytes: int = 0  # the in-memory size of its arrays, in which progress is counted
    segment_bytes: int = WRITE_SEGMENT_BYTES  # the best size to produce at once
    is_thread_safe: bool = True  # or else only the calling thread may produce it

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Stream":
        return cls(len(data), data)

    @classmethod
    def from_file(cls, stored: ByteRange) -> "Stream":
        """Return a stream of the bytes of `stored`, which are not verified."""

        def read(start: int, out: memoryview, _: Scratch) -> None:
            stored.source.read_into(stored.offset + start, out, stored.subject)

        return cls(stored.size, read)

    @classmethod
    def in_parts(cls, sizes: Iterable[int], make: MakePart, array_bytes: int) -> "Stream":
        """Return a stream of parts that can only be produced whole, such as blocks of varints."""
        parts = _Parts(sizes, make)
        return cls(parts.starts[-1], parts.fill, array_bytes)

    def fill(self, start: int, out: memoryview, scratch: Scratch) -> None:
        """Fill `out` with the stream's bytes from `start` on."""
        if callable(self.content):
            self.content(start, out, scratch)
        else:
            _copy.gather(self.content, start, out)

    def join(self) -> bytes:
        """Return all of the stream's bytes."""
        if isinstance(self.content, np.ndarray):
            return self.content.tobytes()
        data = bytearray(self.size)
        self.fill(0, memoryview(data), Scratch())
        return bytes(data)


def raw_stream(array: Elements, dtype: DType) -> Stream:
    """Return a stream of the elements as little-endian bytes in C order."""
    size = array.nbytes
    if not isinstance(array, LazyTensor) and array.dtype.isnative:
        return Stream(size, array, size, _segment_bytes_for(array))
    return _computed_stream(array, dtype, size)


def _computed_stream(array: Elements, dtype: DType, size: int) -> Stream:
    """Return `raw_stream` for a lazy tensor or a big-endian array, which need Python code."""
    if isinstance(array, LazyTensor):

        def make(start: int, out: memoryview, _: Scratch) -> None:
            array.fill(start // dtype.itemsize, np.frombuffer(out, dtype.numpy))

        fill = _in_whole_elements(dtype.itemsize, make)
        return Stream(size, fill, size, is_thread_safe=array.is_thread_safe)

    def swap(start: int, out: memoryview, _: Scratch) -> None:
        _copy.gather(array, start, out)
        swap_bytes(np.frombuffer(out, dtype.numpy), dtype.swap_unit)

    return Stream(size, _in_whole_elements(dtype.itemsize, swap), size, _segment_bytes_for(array))


def _segment_bytes_for(array: Array) -> int:
    """Return the segment size for an array.

    A transposed array may need larger segments, with enough rows to use up each cache line that is
    fetched.
    """
    if array.nbytes <= WRITE_SEGMENT_BYTES:
        return WRITE_SEGMENT_BYTES
    array = array.squeeze()
    densest = min(range(array.ndim), key=lambda axis: abs(array.strides[axis]) or math.inf)
    wanted = _CACHE_LINE_BYTES * math.prod(array.shape[densest + 1 :])
    return WRITE_SEGMENT_BYTES if wanted <= WRITE_SEGMENT_BYTES else 2 * WRITE_SEGMENT_BYTES


def _in_whole_elements(unit: int, fill: Fill) -> Fill:
    """Wrap `fill` so that it is only asked for whole elements. A segment can end inside one."""

    def widened(start: int, out: memoryview, scratch: Scratch) -> None:
        before, after = start % unit, -(start + len(out)) % unit
        if before or after:
            room = scratch.take(before + len(out) + after)
            fill(start - before, room, scratch.second)
            out[:] = room[before : before + len(out)]
        else:
            fill(start, out, scratch)

    return widened


class _CachedPart:
    """A part that spans several segments, which is cached until all of it has been consumed."""

    def __init__(self, size: int) -> None:
        self.lock, self.remaining = threading.Lock(), size
        self.data: bytes | None = None


class _Parts:
    """Serves byte ranges from parts that can only be produced whole.

    Each part is produced only once. Otherwise, if its array changed, one half could come from
    before the change and the other from after it.
    """

    def __init__(self, sizes: Iterable[int], make: MakePart) -> None:
        self.starts, self._make = [0, *itertools.accumulate(sizes)], make
        self._cached: dict[int, _CachedPart] = {}

    def fill(self, start: int, out: memoryview, scratch: Scratch) -> None:
        number, done = bisect.bisect(self.starts, start) - 1, 0
        while done < len(out):
            skipped = start + done - self.starts[number]
            count = min(self._size(number) - skipped, len(out) - done)
            data = self._take(number, count, scratch)
            out[done : done + count] = memoryview(data)[skipped : skipped + count]
            number, done = number + 1, done + count

    def _size(self, number: int) -> int:
        return self.starts[number + 1] - self.starts[number]

    def _take(self, number: int, count: int, scratch: Scratch) -> bytes | memoryview:
        """Return a whole part, of which the caller consumes `count` bytes."""
        if count == self._size(number):
            return self._make_checked(number, scratch)
        cached = self._cached.setdefault(number, _CachedPart(self._size(number)))
        with cached.lock:
            if cached.data is None:
                cached.data = bytes(self._make_checked(number, scratch))
            cached.remaining -= count
            if not cached.remaining:
                del self._cached[number]
            return cached.data

    def _make_checked(self, number: int, scratch: Scratch) -> bytes | memoryview:
        data = self._make(number, scratch)
        if len(data) != self._size(number):
            raise RuntimeError("an array was changed while it was being saved")
        return data


class Checksums:
    """The CRCs of a queued stream. They are valid only after the `flush` that writes it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.chunk_array = np.zeros(len(range(0, size, CHUNK_BYTES)), np.uint32)

    @property
    def crc(self) -> int:
        return _crc32c.combine_chunks(self.chunk_array, CHUNK_BYTES, self._size)

    @property
    def chunks(self) -> ChunkCrcs:
        return ChunkCrcs(CHUNK_BYTES, self.chunk_array.tobytes())


@dataclass
class _Queue:
    """The streams that wait to be written to one file, from `offset` on."""

    file: StagedFile
    offset: int = 0
    size: int = 0
    parts: list[tuple[Stream, Array | None]] = field(default_factory=list)

    def append(self, stream: Stream, crcs: Array | None) -> None:
        self.parts.append((stream, crcs))
        self.size += stream.size


class Output:
    """Appends to a staged file, or to several in sequence. Small writes are buffered."""

    def __init__(
        self,
        file: StagedFile,
        threads: Threads = ONE_THREAD,
        tracker: ProgressTracker | None = None,
    ) -> None:
        self._threads = threads
        self._tracker = tracker or ProgressTracker()
        self._scratches = [Scratch() for _ in range(self._threads.for_cpu)]
        self._direct_scratches: list[Scratch] = [
            DirectScratch() for _ in range(self._threads.for_io)
        ]
        self._queues = [_Queue(file)]  # the last is the current file's
        self._buffer = np.empty(_BUFFER_BYTES, np.uint8).data
        self._queued = self._filled = 0  # offsets into the buffer
        self._has_streams = False

    @property
    def file(self) -> StagedFile:
        return self._queues[-1].file

    @property
    def size(self) -> int:
        """The size of the current file, including all that is queued or buffered."""
        queue = self._queues[-1]
        return queue.offset + queue.size + self._filled - self._queued

    def room(self) -> memoryview:
        """Return the free part of the buffer, which has at least `SMALL_BYTES`.

        Fill the start of it, and then call `advance`.
        """
        return self._buffer[self._filled :]

    def advance(self, size: int) -> None:
        """Append the first `size` bytes of `room()`, and flush if the buffer is nearly full."""
        self._filled += size
        if self._filled > _BUFFER_BYTES - SMALL_BYTES:
            self.flush()

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while size := min(len(rest), _BUFFER_BYTES - self._filled):
            self._buffer[self._filled : self._filled + size] = rest[:size]
            self.advance(size)
            rest = rest[size:]

    def queue(self, stream: Stream, checksums: Checksums | None = None) -> None:
        """Queue a stream. It is read, and `checksums` is filled, only by the next `flush`."""
        self._queue_buffer()
        self._queues[-1].append(stream, checksums.chunk_array if checksums else None)
        self._has_streams = True

    def stream(self, stream: Stream) -> int:
        """Append a stream and return its CRC. Unlike `queue`, this consumes it before returning."""
        if stream.size >= SMALL_BYTES:
            self.queue(stream, checksums := Checksums(stream.size))
            self.flush()
            return checksums.crc
        room = self.room()[: stream.size]
        stream.fill(0, room, self._scratches[0])
        crc = _crc32c.crc32c(room)
        self.advance(stream.size)
        self._tracker.advance(stream.array_bytes)
        return crc

    def switch_file(self, file: StagedFile) -> None:
        """Append to `file` from now on. The next `flush` finishes the previous file."""
        self._queue_buffer()
        if len(self._queues) == FILES_AT_ONCE:
            self.flush()
        self._queues.append(_Queue(file))

    def flush(self) -> None:
        """Write all that is queued or buffered, and finish every file but the current one."""
        self._queue_buffer()
        if waiting := [queue for queue in self._queues if queue.size]:
            self._write(waiting)
        *earlier, last = self._queues
        for queue in earlier:
            queue.file.writable.end_writes()
        for queue in earlier:
            queue.file.finish()
        self._queues = [_Queue(last.file, last.offset + last.size)]
        self._queued, self._filled, self._has_streams = 0, 0, False

    def finish(self) -> str:
        """Flush and finish all files, and return the path of the last."""
        self.flush()
        self.file.finish()
        self._buffer, self._scratches, self._direct_scratches = memoryview(b""), [], []
        return self.file.path

    def _queue_buffer(self) -> None:
        """Queue the buffered bytes that are not queued yet, to keep the writes in order."""
        if self._filled > self._queued:
            self._queues[-1].append(Stream.of(self._buffer[self._queued : self._filled]), None)
            self._queued = self._filled

    def _write(self, queues: list[_Queue]) -> None:
        """Write the queues in one job.

        A job that is too small for direct I/O goes to the page cache, so the caller need not wait
        for the disk.
        """
        size = sum(queue.size for queue in queues)
        in_any_order = size >= SMALL_BYTES and self.file.takes_any_order()
        streams = [stream for queue in queues for stream, _ in queue.parts]
        is_parallel = in_any_order and all(stream.is_thread_safe for stream in streams)
        is_long = is_parallel and size >= MIN_DIRECT_BYTES
        direct_files = [queue.file.direct() if is_long else None for queue in queues]
        if any(direct_files):
            segment_bytes, scratches = DIRECT_SEGMENT_BYTES, self._direct_scratches
        else:
            segment_bytes = max(stream.segment_bytes for stream in streams)
            scratches = self._scratches[: None if self._has_streams and is_parallel else 1]
        job = Writes(segment_bytes, CHUNK_BYTES)
        for queue, direct in zip(queues, direct_files, strict=True):
            file = queue.file
            if in_any_order and queue.size >= SMALL_BYTES:
                file.writable.reserve(queue.offset, queue.size)
            natives = NativeFile(file.writable), NativeFile(direct) if direct else None
            write_back = file.write_back if file.is_durable and not direct else None
            job.add(queue.parts, queue.offset, *natives, write_back, WRITE_BACK_BYTES)
        workers.run_job(job, scratches, self._tracker)
