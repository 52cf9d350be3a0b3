"""Appends to a new file, checksumming on the way. Small writes are batched, large ones threaded."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from tsckpt._core.errors import Subject
from tsckpt._kernels import _crc32c
from tsckpt._storage.local import File
from tsckpt._storage.source import Source
from tsckpt._transfer import workers
from tsckpt._transfer.extent import CHUNK_BYTES, ChunkCrcs
from tsckpt._transfer.workers import SMALL_BYTES, STEP_BYTES, Meter, Scratch, Work

_WRITEBACK_BYTES = 16 << 20
_MAX_UNWRITTEN_BYTES = 128 << 20  # keeps the final sync short, since Ctrl-C cannot interrupt it

Producer: TypeAlias = Callable[[Scratch], bytes | memoryview]


class Stream(NamedTuple):
    """Bytes that are made a piece at a time, in any order and on any thread."""

    size: int
    pieces: Iterable[tuple[int, Producer]]  # each with its size, in the order of the file
    weight: int = 0  # the progress that writing it all stands for

    @classmethod
    def of(cls, data: bytes, weight: int = 0) -> "Stream":
        return cls.in_steps(len(data), lambda at, size, _: memoryview(data)[at:][:size], weight)

    @classmethod
    def in_steps(
        cls,
        size: int,
        produce: Callable[[int, int, Scratch], memoryview],
        weight: int = 0,
        step: int = STEP_BYTES,
    ) -> "Stream":
        """From a function of a piece's start and size."""
        spans = ((start, min(step, size - start)) for start in range(0, size, step))
        return cls(size, ((n, functools.partial(produce, at, n)) for at, n in spans), weight)

    @classmethod
    def from_file(cls, source: Source, offset: int, size: int, subject: Subject) -> "Stream":
        def read(start: int, size: int, scratch: Scratch) -> memoryview:
            buffer = scratch.take(size)
            source.read_into(offset + start, buffer, subject)
            return buffer

        return cls.in_steps(size, read)

    def after(self, head: bytes) -> "Stream":
        pieces = itertools.chain(Stream.of(head).pieces, self.pieces)
        return Stream(len(head) + self.size, pieces, self.weight)

    def join(self) -> bytes:
        scratch = Scratch()
        return b"".join(bytes(produce(scratch)) for _, produce in self.pieces)


class Checksums(NamedTuple):
    crc: int
    chunks: ChunkCrcs | None = None  # if the stream was large and came in whole chunks


class Output:
    def __init__(self, file: File, path: str, durable: bool, threads: int, meter: Meter) -> None:
        self.path = path
        self._file, self._durable, self._threads, self._meter = file, durable, threads, meter
        self._flushed = 0
        self._pending = bytearray()

    @property
    def size(self) -> int:
        return self._flushed + len(self._pending)

    def write(self, data: bytes | memoryview) -> None:
        if len(data) >= SMALL_BYTES:
            self._flush()
            self._write_at(self._flushed, memoryview(data))
            self._flushed += len(data)
        else:
            self._pending += data
            if len(self._pending) >= STEP_BYTES:
                self._flush()

    def stream(self, stream: Stream) -> Checksums:
        if stream.size < SMALL_BYTES:
            self.write(data := stream.join())
            self._meter.advance(stream.weight)
            return Checksums(_crc32c.crc32c(data))

        self._flush()
        self._file.reserve(self._flushed, stream.size)
        chunk_crcs: dict[tuple[int, int], bytes] = {}
        workers.run(self._tasks(stream, chunk_crcs), self._threads, self._meter)
        self._flushed += stream.size
        pieces = sorted(chunk_crcs.items())
        if all(start % CHUNK_BYTES == 0 for start, _ in chunk_crcs):
            chunks = ChunkCrcs(CHUNK_BYTES, b"".join(crcs for _, crcs in pieces))
            return Checksums(
                _crc32c.combine_chunks(chunks.packed, CHUNK_BYTES, stream.size), chunks
            )
        crc = 0
        for (_, size), crcs in pieces:
            crc = _crc32c.combine(crc, _crc32c.combine_chunks(crcs, CHUNK_BYTES, size), size)
        return Checksums(crc)

    def _tasks(self, stream: Stream, chunk_crcs: dict[tuple[int, int], bytes]) -> Work:
        def write(start: int, size: int, produce: Producer, scratch: Scratch) -> int:
            data = memoryview(produce(scratch))
            if len(data) != size:
                raise RuntimeError("an array was changed while it was being saved")
            chunk_crcs[start, size] = _crc32c.chunk_crcs(data, CHUNK_BYTES)
            self._write_at(self._flushed + start, data)
            before, after = (stream.weight * at // stream.size for at in (start, start + size))
            return after - before

        position = 0
        for size, produce in stream.pieces:
            yield functools.partial(write, position, size, produce)
            position += size

    def finish(self) -> None:
        self._flush()
        if self._durable:
            self._file.sync()
        self._file.close()

    def abandon(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        data, self._pending = self._pending, bytearray()
        self._write_at(self._flushed, memoryview(data))
        self._flushed += len(data)

    def _write_at(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += self._file.write_some(offset + done, data[done:])
        if self._durable:
            for stretch in range(offset // _WRITEBACK_BYTES, (offset + done) // _WRITEBACK_BYTES):
                self._file.start_writeback(stretch * _WRITEBACK_BYTES, _WRITEBACK_BYTES)
                if (behind := stretch * _WRITEBACK_BYTES - _MAX_UNWRITTEN_BYTES) >= 0:
                    self._file.await_writeback(behind, _WRITEBACK_BYTES)
