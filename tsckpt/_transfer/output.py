"""Appends to a new file, checksumming on the way. Small writes are batched, large ones threaded."""

import functools
from typing import NamedTuple

import numpy as np

from tsckpt._kernels import _crc32c
from tsckpt._storage.staging.file import StagedFile
from tsckpt._transfer import workers
from tsckpt._transfer.byte_range import CHUNK_BYTES, ChunkCrcs
from tsckpt._transfer.stream import Producer, Stream
from tsckpt._transfer.workers import SEGMENT_BYTES, SMALL_BYTES, Meter, Scratch, Work


class Checksums(NamedTuple):
    """Of a stream that has been written."""

    crc: int
    chunks: ChunkCrcs | None = None  # if the stream was large and came in whole chunks


class Output:
    """Appends to a staged file. Small writes gather in a buffer, and large ones go on threads."""

    def __init__(self, file: StagedFile, threads: int = 1, meter: Meter | None = None) -> None:
        self.file, self._meter = file, meter or Meter()
        self._threads = threads if file.fs.abilities.write_in_any_order else 1
        self._flushed = self._buffered = 0
        self._buffer = np.empty(SEGMENT_BYTES + SMALL_BYTES, np.uint8).data

    @property
    def size(self) -> int:
        return self._flushed + self._buffered

    def room(self) -> memoryview:
        """The free part of the buffer, at least SMALL_BYTES. Fill its start, then `advance`."""
        return self._buffer[self._buffered :]

    def advance(self, size: int) -> None:
        self._buffered += size
        if self._buffered >= SEGMENT_BYTES:
            self._flush()

    def write(self, data: bytes | memoryview) -> None:
        if len(data) >= SMALL_BYTES:
            self._flush()
            self.file.write_at(self._flushed, memoryview(data))
            self._flushed += len(data)
        else:
            self._buffer[self._buffered : self._buffered + len(data)] = data
            self.advance(len(data))

    def stream(self, stream: Stream) -> Checksums:
        if stream.size < SMALL_BYTES:
            self.write(data := stream.join())
            self._meter.advance(stream.array_bytes)
            return Checksums(_crc32c.crc32c(data))

        self._flush()
        self.file.reserve(self._flushed, stream.size)
        chunk_crcs: dict[tuple[int, int], bytes] = {}
        workers.run(self._tasks(stream, chunk_crcs), self._threads, self._meter)
        self._flushed += stream.size
        segments = sorted(chunk_crcs.items())
        if all(start % CHUNK_BYTES == 0 for start, _ in chunk_crcs):
            chunks = ChunkCrcs(CHUNK_BYTES, b"".join(crcs for _, crcs in segments))
            return Checksums(
                _crc32c.combine_chunks(chunks.packed, CHUNK_BYTES, stream.size), chunks
            )
        crc = 0
        for (_, size), crcs in segments:
            crc = _crc32c.combine(crc, _crc32c.combine_chunks(crcs, CHUNK_BYTES, size), size)
        return Checksums(crc)

    def _tasks(self, stream: Stream, chunk_crcs: dict[tuple[int, int], bytes]) -> Work:
        def write(start: int, size: int, produce: Producer, scratch: Scratch) -> int:
            data = memoryview(produce(scratch))
            if len(data) != size:
                raise RuntimeError("an array was changed while it was being saved")
            chunk_crcs[start, size] = _crc32c.chunk_crcs(data, CHUNK_BYTES)
            self.file.write_at(self._flushed + start, data)
            before, after = (stream.array_bytes * at // stream.size for at in (start, start + size))
            return after - before

        position = 0
        for size, produce in stream.segments:
            yield functools.partial(write, position, size, produce)
            position += size

    def finish(self) -> str:
        """Gives the path of the complete file."""
        self._flush()
        self.file.finish()
        self._buffer = memoryview(b"")  # a checkpoint can have thousands of finished shards
        return self.file.path

    def _flush(self) -> None:
        self.file.write_at(self._flushed, self._buffer[: self._buffered])
        self._flushed, self._buffered = self.size, 0
