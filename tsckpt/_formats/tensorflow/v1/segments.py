"""Reads a large V1 value whose elements vary in size: varints or strings.

A first pass verifies the value and splits it into segments of whole elements. After that, any
segment can be decoded and verified by itself, on any thread.
"""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._formats.cache import DecodedCache
from tsckpt._kernels.encoding import _crc32c, _strings, _wire
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload, Work
from tsckpt._transfer.workers import Scratch

_SEGMENT_BYTES = 256 << 10


class _Segment(NamedTuple):
    """A contiguous range of whole elements, and the bytes that hold them."""

    first: int  # the index of its first element
    length: int  # in elements
    start: int  # its byte offset within the value
    size: int
    crc: int


class SegmentedPayload(Payload):
    """A large value that remembers its segments, so that only the first read scans all of it."""

    def __init__(
        self, byte_range: ByteRange, dtype: DType, count: int, cache: DecodedCache
    ) -> None:
        self._range, self._dtype, self._count = byte_range, dtype, count
        self._segments: list[_Segment] = []
        self._cache, self._cache_key = cache, object()

    def read(self, region: Region, verify: bool) -> Work:
        yield from self._scan(verify)
        read = self._read_strings if self._dtype is STRING else self._read_numbers
        yield from read(region, verify)

    def verify(self) -> Work:
        def check(segment: _Segment, scratch: Scratch) -> int:
            return self._decode(segment, True, scratch).nbytes

        yield from self._scan(verify=True)
        yield from (functools.partial(check, segment) for segment in self._segments)

    def _read_numbers(self, region: Region, verify: bool) -> Work:
        scatter = _copy.Scatter(region.out, region.shape, region.ranges)
        itemsize = self._dtype.itemsize

        def fill(segment: _Segment, scratch: Scratch) -> int:
            items = self._items(segment, region, verify, scratch)
            return scatter.fill(items, segment.first * itemsize)

        position = 0
        while span := scatter.next_span(position, itemsize, itemsize):
            segment = self._segment_of(span[0] // itemsize)
            yield functools.partial(fill, segment)
            position = (segment.first + segment.length) * itemsize

    def _read_strings(self, region: Region, verify: bool) -> Work:
        wanted, done, scratch = region.flat_indices(), 0, Scratch()
        strings = np.empty(len(wanted), object)
        while done < len(wanted):
            segment = self._segment_of(int(wanted[done]))
            stop = int(wanted.searchsorted(segment.first + segment.length))
            items = self._items(segment, region, verify, scratch)
            strings[done:stop] = items[wanted[done:stop] - segment.first]
            yield strings[done:stop].nbytes
            done = stop
        region.out[...] = strings.reshape(region.out.shape)

    def _segment_of(self, element: int) -> _Segment:
        after = bisect.bisect(self._segments, element, key=lambda segment: segment.first)
        return self._segments[after - 1]

    def _scan(self, verify: bool) -> Iterator[int]:
        """Find the segments and verify the value, unless that is done. Yield zero progress."""
        if self._segments:
            return
        segments, scratch = [], Scratch()
        first = start = crc = 0
        while start < self._range.size:
            segment = self._segment_at(first, start, scratch)
            segments.append(segment)
            first, start = first + segment.length, start + segment.size
            crc = _crc32c.combine(crc, segment.crc, segment.size)
            yield 0
        if verify and crc != self._range.crc:
            raise self._range.damage("fails its checksum")
        if first != self._count:
            raise self._range.damage(f"has {first} values, but its shape needs {self._count}")
        self._segments = segments

    def _segment_at(self, first: int, start: int, scratch: Scratch) -> _Segment:
        """Return the segment that begins at element `first` and byte `start`."""
        rest = self._range.size - start
        data = self._read(start, min(_SEGMENT_BYTES, rest), scratch)
        try:
            if self._dtype is STRING:
                length, size = _strings.count_fields(data, STRING.field)
            else:
                length, size = _wire.count_complete(data)
        except ValueError:
            length = size = 0
        if not length or size > rest:
            raise self._range.damage("has a malformed value", start, len(data))
        data = data[:size] if size <= len(data) else self._read(start, size, scratch)
        return _Segment(first, length, start, size, _crc32c.crc32c(data))

    def _items(self, segment: _Segment, region: Region, verify: bool, scratch: Scratch) -> Array:
        """Return a segment's decoded elements, from the cache if they are there."""
        key = self._cache_key, segment.first
        if (items := self._cache.get(key)) is None:
            items = self._decode(segment, verify, scratch)
            if region.out.size < segment.length:  # such short reads hit one segment repeatedly
                self._cache.put(key, items, segment.size)
        return items

    def _decode(self, segment: _Segment, verify: bool, scratch: Scratch) -> Array:
        data = self._read(segment.start, segment.size, scratch)
        if verify and _crc32c.crc32c(data) != segment.crc:
            raise self._range.damage("fails its checksum", segment.start, segment.size)
        items = np.empty(segment.length, self._dtype.numpy)
        try:
            if self._dtype is STRING:
                _strings.split_fields(data, STRING.field, items)
            else:
                _wire.decode(data, self._dtype.kind, self._dtype.itemsize, items)
        except ValueError as error:
            fault = f"is malformed: {error}"
            raise self._range.damage(fault, segment.start, segment.size) from None
        return items

    def _read(self, start: int, size: int, scratch: Scratch) -> memoryview:
        buffer = scratch.take(size)
        self._range.source.read_into(self._range.offset + start, buffer, self._range.subject)
        return buffer
