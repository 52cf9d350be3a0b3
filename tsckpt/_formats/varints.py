"""Large arrays of packed varints, which is how V1 holds integers, bools and 16-bit floats."""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

from tsckpt import _copy, _crc32c, _varints
from tsckpt._dtypes import DType
from tsckpt._formats.raw import ArrayBytes
from tsckpt._selection import Window
from tsckpt._storage import workers
from tsckpt._storage.extent import Extent
from tsckpt._storage.output import Stream
from tsckpt._storage.workers import Scratch, Work
from tsckpt._typing import Array

_MAX_VARINT_BYTES = 10
_ELEMENTS_PER_STEP = 128 << 10
_BYTES_PER_STEP = 256 << 10


def varint_stream(array: Array, dtype: DType, threads: int) -> Stream:
    """Passes over the array twice, since a field's size comes before its bytes."""
    source, step = ArrayBytes(array, dtype), _ELEMENTS_PER_STEP * dtype.itemsize
    starts = range(0, array.nbytes, step)
    sizes = dict.fromkeys(starts, 0)

    def take(start: int, scratch: Scratch) -> memoryview:
        return source.take(start, min(step, array.nbytes - start), scratch)

    def measure(start: int, scratch: Scratch) -> int:
        sizes[start] = _varints.encoded_size(take(start, scratch), dtype.kind, dtype.itemsize)
        return 0

    def encode(start: int, scratch: Scratch) -> memoryview:
        items = take(start, scratch)
        room = scratch.second.take(len(items) // dtype.itemsize * _MAX_VARINT_BYTES)
        return room[: _varints.encode(items, dtype.kind, dtype.itemsize, room)]

    workers.run((functools.partial(measure, start) for start in starts), threads)
    pieces = ((sizes[start], functools.partial(encode, start)) for start in starts)
    return Stream(sum(sizes.values()), pieces, array.nbytes)


class _Step(NamedTuple):
    """A stretch of whole varints."""

    first: int  # element
    length: int
    start: int  # byte
    size: int
    crc: int


class VarintPayload:
    """A first pass finds where the elements lie. After it, any step can be decoded by itself."""

    def __init__(self, extent: Extent, dtype: DType, count: int) -> None:
        self._extent, self._dtype, self._count = extent, dtype, count
        self._steps: list[_Step] | None = None

    def read(self, window: Window, verify: bool) -> Work:
        yield from self._survey(verify)
        assert self._steps is not None
        scatter, itemsize = (
            _copy.Scatter(window.out, window.shape, window.ranges),
            self._dtype.itemsize,
        )

        def fill(step: _Step, scratch: Scratch) -> int:
            return scatter.fill(self._decode(step, verify, scratch), step.first * itemsize)

        position = 0
        while span := scatter.next_span(position, itemsize, itemsize):
            after = bisect.bisect(self._steps, span[0] // itemsize, key=lambda step: step.first)
            step = self._steps[after - 1]
            yield functools.partial(fill, step)
            position = (step.first + step.length) * itemsize

    def verify(self) -> Work:
        def check(step: _Step, scratch: Scratch) -> int:
            return len(self._decode(step, True, scratch))

        yield from self._survey(verify=True)
        yield from (functools.partial(check, step) for step in self._steps or ())

    def _survey(self, verify: bool) -> Iterator[int]:
        if self._steps is not None:
            return
        steps, scratch = [], Scratch()
        first = start = crc = 0
        while start < self._extent.size:
            data = self._read(start, min(_BYTES_PER_STEP, self._extent.size - start), scratch)
            length, size = _varints.count_complete(data)
            if not length:
                raise self._extent.damage("has a number that never ends", start, len(data))
            steps.append(_Step(first, length, start, size, _crc32c.crc32c(data[:size])))
            first, start, crc = (
                first + length,
                start + size,
                _crc32c.combine(crc, steps[-1].crc, size),
            )
            yield 0
        if verify and crc != self._extent.crc:
            raise self._extent.damage("fails its checksum")
        if first != self._count:
            raise self._extent.damage(f"has {first} values, but its shape needs {self._count}")
        self._steps = steps

    def _decode(self, step: _Step, verify: bool, scratch: Scratch) -> memoryview:
        data = self._read(step.start, step.size, scratch)
        if verify and _crc32c.crc32c(data) != step.crc:
            raise self._extent.damage("fails its checksum", step.start, step.size)
        items = scratch.second.take(step.length * self._dtype.itemsize)
        try:
            _varints.decode(data, self._dtype.kind, self._dtype.itemsize, items)
        except ValueError as error:
            raise self._extent.damage(f"is malformed: {error}", step.start, step.size) from None
        return items

    def _read(self, start: int, size: int, scratch: Scratch) -> memoryview:
        buffer = scratch.take(size)
        self._extent.source.read_into(self._extent.offset + start, buffer, self._extent.subject)
        return buffer
