"""Encodes and decodes the value of one slice in a V1 table.

    value = 2 data {1 name, 2 Slice, 3 TensorProto}

The TensorProto has only the repeated field for the dtype. That field comes last, so the elements
are a contiguous range at the end of the value, and a large range is moved like a V2 payload.
"""

import functools

import numpy as np

from tsckpt._core import messages
from tsckpt._core.dtypes import STRING, DType
from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.limits import MAX_NAME_BYTES
from tsckpt._core.selection import Region
from tsckpt._core.types import Array, Buffer
from tsckpt._formats.cache import DecodedCache
from tsckpt._formats.planning import RawPayload
from tsckpt._formats.tensorflow.strings import string_stream
from tsckpt._formats.tensorflow.table import Table, read_value
from tsckpt._formats.tensorflow.v1.segments import SegmentedPayload
from tsckpt._kernels.encoding import _crc32c, _strings, _wire
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._kernels.encoding._wire import field_head
from tsckpt._transfer import workers
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Stream, raw_stream
from tsckpt._transfer.plan import Payload, Work
from tsckpt._transfer.workers import Scratch
from tsckpt._values.arrays import lengths_of
from tsckpt._values.pieces import Elements

_FRAME_BYTES = 2 * MAX_NAME_BYTES
_STRING_TAG = field_head(STRING.field, 0)[:1]
_MAX_VARINT_BYTES = 10
_ELEMENTS_PER_PART = 48 << 10
_PARTS_PER_TASK = 8


def element_stream(item: WriteItem, threads: int) -> Stream:
    """Return a stream of the item's elements, encoded for its TensorProto field."""
    array, dtype = item.array, item.dtype
    if dtype is STRING:
        return string_stream(item.array, lengths_of(item.array), dtype.field)
    if dtype.is_raw_in_proto:
        return raw_stream(array, dtype)
    return varint_stream(array, dtype, threads)


class V1Payload(Payload):
    """One slice. Its value is looked up on first use, so that planning a read takes no memory."""

    def __init__(
        self,
        table: Table,
        key: bytes,
        dtype: DType,
        count: int,
        subject: Subject,
        cache: DecodedCache,
    ) -> None:
        self._table, self._key, self._dtype, self._count = table, key, dtype, count
        self._subject, self._cache, self._cache_key = subject, cache, object()
        self._large: Payload | None = None

    def read(self, region: Region, verify: bool) -> Work:
        content = self._content(verify, keep=region.out.size < self._count)
        if isinstance(content, np.ndarray):
            region.out[...] = region.pick(content)
            yield region.out.nbytes
        else:
            yield from content.read(region, verify)

    def verify(self) -> Work:
        content = self._content(verify=True, keep=False)
        return iter(()) if isinstance(content, np.ndarray) else content.verify()

    def _content(self, verify: bool, keep: bool) -> Payload | Array:
        """Return the decoded elements, or for a large value, a payload that reads the file.

        `keep` caches the result for the next partial read.
        """
        if (known := self._large or self._cache.get(self._cache_key)) is not None:
            return known
        value = self._table.get(self._key, self._subject, verify)
        if value is None:
            raise self._damage("lists a slice that has no entry")
        if isinstance(value, ByteRange) and (payload := self._in_file(value)):
            self._large = payload if keep else None
            return payload
        data = read_value(value, verify)
        try:
            elements = decode(data, self._dtype, self._count)
        except ValueError as error:
            raise self._damage(f"is malformed: {error}") from None
        if keep:
            self._cache.put(self._cache_key, elements, len(data))
        return elements

    def _in_file(self, value: ByteRange) -> Payload | None:
        """Return a payload for the elements of a large value, or None if it is oddly encoded."""
        head = value.peek(0, _FRAME_BYTES)
        start = _wire.find_final_field(head, value.size, _path_to_elements(self._dtype))
        if start is None or (self._dtype is STRING and not head.startswith(_STRING_TAG, start)):
            return None
        byte_range = value.after(start, _crc32c.crc32c(head[:start]))
        if not self._dtype.is_raw_in_proto:
            return SegmentedPayload(byte_range, self._dtype, self._count, self._cache)
        if byte_range.size != self._count * self._dtype.itemsize:
            raise byte_range.damage(f"has {byte_range.size} bytes for {self._count} values")
        return RawPayload(byte_range)

    def _damage(self, fault: str) -> DataLossError:
        return self._subject.error(DataLossError, self._table.source.path, fault)


def decode(value: bytes, dtype: DType, count: int) -> Array:
    """Decode a value into a flat array of `count` elements. Raise ValueError if it is malformed."""
    data = _element_bytes(value, dtype)
    if len(data) < count:
        raise ValueError(f"it has too few bytes for {count} values")
    if dtype is STRING:
        _strings.split_fields(data, dtype.field, strings := np.empty(count, object))
        return strings
    if dtype.is_raw_in_proto:
        if len(data) != count * dtype.itemsize:
            raise ValueError(f"it has {len(data)} bytes for {count} values")
        return np.frombuffer(data, dtype.numpy)
    elements = np.empty(count, dtype.numpy)
    if _wire.decode(data, dtype.kind, dtype.itemsize, elements) != len(data):
        raise ValueError(f"it has more than the {count} values that its shape needs")
    return elements


def _path_to_elements(dtype: DType) -> tuple[int, ...]:
    """Return the field numbers that lead from a value to its elements."""
    return (2, 3) if dtype is STRING else (2, 3, dtype.field)


def _element_bytes(value: bytes, dtype: DType) -> Buffer:
    """Return the part of a value that encodes its elements."""
    path = _path_to_elements(dtype)
    start = _wire.find_final_field(value, len(value), path)
    if start is None:  # a legal but unusual encoding, which protobuf can normalise
        proto = messages.parse("SavedTensorSlices", value).data.data
        proto.DiscardUnknownFields()
        for field, _ in proto.ListFields():
            if field.number != dtype.field:
                proto.ClearField(field.name)
        value = proto.SerializeToString()
        start = _wire.find_final_field(value, len(value), path[2:]) or 0
    return memoryview(value)[start:]


def varint_stream(array: Elements, dtype: DType, threads: int) -> Stream:
    """Return a stream of packed varints, which is how V1 holds ints, bools and 16-bit floats.

    A large array is scanned twice, because a field's size precedes its bytes.
    """
    raw, step = raw_stream(array, dtype), _ELEMENTS_PER_PART * dtype.itemsize
    sizes = [0] * len(range(0, raw.size, step))
    in_place = None
    if isinstance(raw.content, np.ndarray) and raw.content.flags.c_contiguous:
        in_place = raw.content.reshape(-1).view(np.uint8).data

    def take(number: int, scratch: Scratch) -> memoryview:
        if in_place is not None:
            return in_place[number * step :][:step]
        items = scratch.take(min(step, raw.size - number * step))
        raw.fill(number * step, items, scratch.second)
        return items

    def measure(numbers: range, scratch: Scratch) -> int:
        for number in numbers:
            sizes[number] = _wire.encoded_size(take(number, scratch), dtype.kind, dtype.itemsize)
        return 0

    def encode(number: int, scratch: Scratch) -> memoryview:
        items = take(number, scratch.second)
        buffer = scratch.take(len(items) // dtype.itemsize * _MAX_VARINT_BYTES)
        return buffer[: _wire.encode(items, dtype.kind, dtype.itemsize, buffer)]

    if len(sizes) == 1:
        data = bytes(encode(0, Scratch()))
        return Stream(len(data), data, raw.size)
    numbers = range(len(sizes))
    groups = (numbers[i : i + _PARTS_PER_TASK] for i in numbers[::_PARTS_PER_TASK])
    tasks = (functools.partial(measure, group) for group in groups)
    workers.run(tasks, threads if raw.is_thread_safe else 1)
    return Stream.in_parts(sizes, encode, raw.size)._replace(is_thread_safe=raw.is_thread_safe)
