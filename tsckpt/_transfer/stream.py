"""Bytes that are to be written, as steps that any thread can make."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import STEP_BYTES, Scratch

Producer: TypeAlias = Callable[[Scratch], bytes | memoryview]


class Stream(NamedTuple):
    """Bytes that are made a step at a time, in any order and on any thread."""

    size: int
    steps: Iterable[tuple[int, Producer]]  # each with its size, in the order of the file
    array_bytes: int = 0  # of the arrays that it stands for, in which progress is counted

    @classmethod
    def of(cls, data: bytes, array_bytes: int = 0) -> "Stream":
        return cls.in_steps(
            len(data), lambda at, size, _: memoryview(data)[at:][:size], array_bytes
        )

    @classmethod
    def in_steps(
        cls,
        size: int,
        produce: Callable[[int, int, Scratch], memoryview],
        array_bytes: int = 0,
        step: int = STEP_BYTES,
    ) -> "Stream":
        """From a function of a step's start and size."""
        spans = ((start, min(step, size - start)) for start in range(0, size, step))
        return cls(size, ((n, functools.partial(produce, at, n)) for at, n in spans), array_bytes)

    @classmethod
    def from_file(cls, stored: ByteRange) -> "Stream":
        """Its bytes, unchecked."""

        def read(start: int, size: int, scratch: Scratch) -> memoryview:
            buffer = scratch.take(size)
            stored.source.read_into(stored.offset + start, buffer, stored.subject)
            return buffer

        return cls.in_steps(stored.size, read)

    def after(self, head: bytes) -> "Stream":
        steps = itertools.chain(Stream.of(head).steps, self.steps)
        return Stream(len(head) + self.size, steps, self.array_bytes)

    def join(self) -> bytes:
        scratch = Scratch()
        return b"".join(bytes(produce(scratch)) for _, produce in self.steps)
