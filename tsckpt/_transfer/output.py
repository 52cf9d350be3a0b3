"""Appends to new files. Writes are queued, and the engine then writes the whole queue at once."""

from dataclasses import dataclass, field

import numpy as np

from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _crc32c
from tsckpt._kernels.engine._job import NativeFile
from tsckpt._kernels.engine._writes import Writes
from tsckpt._storage.staging.base import WRITE_BACK_BYTES, StagedFile
from tsckpt._transfer import workers
from tsckpt._transfer.byte_range import ChunkCrcs
from tsckpt._transfer.copying import (
    CHUNK_BYTES,
    DIRECT_SEGMENT_BYTES,
    FILES_AT_ONCE,
    MIN_DIRECT_BYTES,
)
from tsckpt._transfer.stream import Stream
from tsckpt._transfer.workers import (
    ONE_THREAD,
    SMALL_BYTES,
    DirectScratch,
    ProgressTracker,
    Scratch,
    Threads,
)

_BUFFER_BYTES = 2 << 20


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
        is_long = in_any_order and size >= MIN_DIRECT_BYTES
        direct_files = [queue.file.direct() if is_long else None for queue in queues]
        if any(direct_files):
            segment_bytes, scratches = DIRECT_SEGMENT_BYTES, self._direct_scratches
        else:
            segment_bytes = max(part.segment_bytes for queue in queues for part, _ in queue.parts)
            scratches = (
                self._scratches if self._has_streams and in_any_order else self._scratches[:1]
            )
        job = Writes(segment_bytes, CHUNK_BYTES)
        for queue, direct in zip(queues, direct_files, strict=True):
            file = queue.file
            if in_any_order and queue.size >= SMALL_BYTES:
                file.writable.reserve(queue.offset, queue.size)
            natives = NativeFile(file.writable), NativeFile(direct) if direct else None
            write_back = file.write_back if file.is_durable and not direct else None
            job.add(queue.parts, queue.offset, *natives, write_back, WRITE_BACK_BYTES)
        workers.run_job(job, scratches, self._tracker)
