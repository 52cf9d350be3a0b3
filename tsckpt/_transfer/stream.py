"""Bytes that are to be written, as segments that any thread can make."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import SEGMENT_BYTES, Scratch

Producer: TypeAlias = Callable[[Scratch], bytes | memoryview]


class Stream(NamedTuple):
    """Bytes that are made a segment at a time, in any order and on any thread."""

    size: int
    segments: Iterable[tuple[int, Producer]]  # each with its size, in the order of the file
    array_bytes: int = 0  # of the arrays that it stands for, in which progress is counted

    @classmethod
    def of(cls, data: bytes, array_bytes: int = 0) -> "Stream":
        return cls.in_segments(
            len(data), lambda at, size, _: memoryview(data)[at:][:size], array_bytes
        )

    @classmethod
    def in_segments(
        cls,
        size: int,
        produce: Callable[[int, int, Scratch], memoryview],
        array_bytes: int = 0,
        segment: int = SEGMENT_BYTES,
    ) -> "Stream":
        """From a function of a segment's start and size."""
        spans = ((start, min(segment, size - start)) for start in range(0, size, segment))
        return cls(size, ((n, functools.partial(produce, at, n)) for at, n in spans), array_bytes)

    @classmethod
    def from_file(cls, stored: ByteRange) -> "Stream":
        """Its bytes, unchecked."""

        def read(start: int, size: int, scratch: Scratch) -> memoryview:
            buffer = scratch.take(size)
            stored.source.read_into(stored.offset + start, buffer, stored.subject)
            return buffer

        return cls.in_segments(stored.size, read)

    def after(self, head: bytes) -> "Stream":
        segments = itertools.chain(Stream.of(head).segments, self.segments)
        return Stream(len(head) + self.size, segments, self.array_bytes)

    def join(self) -> bytes:
        scratch = Scratch()
        return b"".join(bytes(produce(scratch)) for _, produce in self.segments)
