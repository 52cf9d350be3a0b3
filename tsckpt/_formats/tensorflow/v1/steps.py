"""Reads a large V1 value whose elements vary in size: varints or strings.

A first pass checks it and cuts it into steps of whole elements. Then any step can be decoded and
checked by itself, on any thread.
"""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.selection import Window
from tsckpt._core.types import Array
from tsckpt._formats.cache import DecodedCache
from tsckpt._kernels import _crc32c, _strings, _varints
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload
from tsckpt._transfer.workers import Scratch, Work

_STEP_BYTES = 256 << 10


class _Step(NamedTuple):
    """A run of whole elements, and the bytes that hold them."""

    first: int  # element
    length: int
    start: int  # byte
    size: int
    crc: int


class SteppedPayload(Payload):
    """Remembers its steps, so that only the first read passes over all of it."""

    def __init__(
        self, byte_range: ByteRange, dtype: DType, count: int, cache: DecodedCache
    ) -> None:
        self._range, self._dtype, self._count = byte_range, dtype, count
        self._steps: list[_Step] = []
        self._cache, self._cache_key = cache, object()

    def read(self, window: Window, verify: bool) -> Work:
        yield from self._survey(verify)
        read = self._read_strings if self._dtype is STRING else self._read_numbers
        yield from read(window, verify)

    def verify(self) -> Work:
        def check(step: _Step, scratch: Scratch) -> int:
            return self._decode(step, True, scratch).nbytes

        yield from self._survey(verify=True)
        yield from (functools.partial(check, step) for step in self._steps)

    def _read_numbers(self, window: Window, verify: bool) -> Work:
        scatter = _copy.Scatter(window.out, window.shape, window.ranges)
        itemsize = self._dtype.itemsize

        def fill(step: _Step, scratch: Scratch) -> int:
            return scatter.fill(self._items(step, window, verify, scratch), step.first * itemsize)

        position = 0
        while span := scatter.next_span(position, itemsize, itemsize):
            step = self._step_of(span[0] // itemsize)
            yield functools.partial(fill, step)
            position = (step.first + step.length) * itemsize

    def _read_strings(self, window: Window, verify: bool) -> Work:
        wanted, done, scratch = window.flat_indices(), 0, Scratch()
        strings = np.empty(len(wanted), object)
        while done < len(wanted):
            step = self._step_of(int(wanted[done]))
            stop = int(wanted.searchsorted(step.first + step.length))
            items = self._items(step, window, verify, scratch)
            strings[done:stop] = items[wanted[done:stop] - step.first]
            yield strings[done:stop].nbytes
            done = stop
        window.out[...] = strings.reshape(window.out.shape)

    def _step_of(self, element: int) -> _Step:
        return self._steps[bisect.bisect(self._steps, element, key=lambda step: step.first) - 1]

    def _survey(self, verify: bool) -> Iterator[int]:
        if self._steps:
            return
        steps, scratch = [], Scratch()
        first = start = crc = 0
        while start < self._range.size:
            step = self._step_at(first, start, scratch)
            steps.append(step)
            first, start = first + step.length, start + step.size
            crc = _crc32c.combine(crc, step.crc, step.size)
            yield 0
        if verify and crc != self._range.crc:
            raise self._range.damage("fails its checksum")
        if first != self._count:
            raise self._range.damage(f"has {first} values, but its shape needs {self._count}")
        self._steps = steps

    def _step_at(self, first: int, start: int, scratch: Scratch) -> _Step:
        rest = self._range.size - start
        data = self._read(start, min(_STEP_BYTES, rest), scratch)
        try:
            if self._dtype is STRING:
                length, size = _strings.count_fields(data, STRING.field)
            else:
                length, size = _varints.count_complete(data)
        except ValueError:
            length = size = 0
        if not length or size > rest:
            raise self._range.damage("has a malformed value", start, len(data))
        data = data[:size] if size <= len(data) else self._read(start, size, scratch)
        return _Step(first, length, start, size, _crc32c.crc32c(data))

    def _items(self, step: _Step, window: Window, verify: bool, scratch: Scratch) -> Array:
        key = self._cache_key, step.first
        if (items := self._cache.get(key)) is None:
            items = self._decode(step, verify, scratch)
            if window.out.size < step.length:  # reads this short ask for a step again and again
                self._cache.put(key, items, step.size)
        return items

    def _decode(self, step: _Step, verify: bool, scratch: Scratch) -> Array:
        data = self._read(step.start, step.size, scratch)
        if verify and _crc32c.crc32c(data) != step.crc:
            raise self._range.damage("fails its checksum", step.start, step.size)
        items = np.empty(step.length, self._dtype.numpy)
        try:
            if self._dtype is STRING:
                _strings.split_fields(data, STRING.field, items)
            else:
                _varints.decode(data, self._dtype.kind, self._dtype.itemsize, items)
        except ValueError as error:
            raise self._range.damage(f"is malformed: {error}", step.start, step.size) from None
        return items

    def _read(self, start: int, size: int, scratch: Scratch) -> memoryview:
        buffer = scratch.take(size)
        self._range.source.read_into(self._range.offset + start, buffer, self._range.subject)
        return buffer
