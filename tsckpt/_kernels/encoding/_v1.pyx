"""What V1 writes around each tensor's elements. `_formats/tensorflow/v1` has the layout.

Compiled because for a small tensor, Python's work would cost far more than moving the bytes.
"""

import functools

import numpy as np

from cpython.buffer cimport PyBuffer_IsContiguous
from cpython.bytes cimport PyBytes_Size
from libc.stdint cimport uint8_t, uint64_t

from tsckpt._kernels.arrays._buffer cimport Records, View, readable, strided
from tsckpt._kernels.encoding._item cimport WriteItem
from tsckpt._kernels.encoding._wire cimport (
    DELIMITED,
    bytes_between,
    bytes_data,
    new_bytes,
    put_bytes,
    put_varint,
    tag,
    varint_size,
)

from tsckpt._kernels.encoding._index import shape_field, slice_field
from tsckpt._kernels.encoding._wire import delimited, encode_varint

cdef object ndarray = np.ndarray, float32 = np.dtype(np.float32), float64 = np.dtype(np.float64)


cdef enum:
    SMALL_BYTES = 128 << 10
    STRING_FIELD = 8  # the only one that is not packed


def label(WriteItem item not None):
    """The fields that say which slice a value holds."""
    return (delimited(1, item.name) if item.name else b"") + slice_of(item, 2)


def frame(WriteItem item not None, uint64_t size):
    """All of a value that comes before its `size` bytes of elements."""
    return framed(item, size, 0)


def is_small_and_plain(WriteItem item not None):
    """Whether its array holds just the bytes that its value does, and only a few."""
    if type(item.array) is not ndarray:
        return False
    dtype = item.array.dtype
    if dtype is not float32 and dtype is not float64:
        return False
    cdef View elements = strided(item.array, False)
    return elements.size < SMALL_BYTES and PyBuffer_IsContiguous(&elements.buffer, b"C")


def small_value(WriteItem item not None):
    """The whole value of an item that `is_small_and_plain`."""
    cdef View elements = readable(item.array)
    cdef bytes value = framed(item, elements.size, elements.size)
    put_bytes(bytes_data(value) + PyBytes_Size(value) - elements.size, elements.data, elements.size)
    return value


cdef bytes framed(WriteItem item, uint64_t size, uint64_t room):
    """The frame, and then that many bytes to be filled."""
    cdef bytes slice = slice_of(item, 2)
    cdef uint64_t field = item.dtype.field
    cdef bint is_packed = size and field != STRING_FIELD
    cdef uint64_t proto_size = field_size(field, size) if is_packed else size
    cdef uint64_t data_size = name_size(item) + PyBytes_Size(slice) + field_size(3, proto_size)
    cdef bytes head = new_bytes(field_size(2, data_size) - size + room)
    cdef uint8_t* out = put_name(put_head(bytes_data(head), 2, data_size), item)
    out = put_head(put_all(out, slice), 3, proto_size)
    if is_packed:
        put_head(out, field, size)
    return head


def tensor_list(list items not None, bytes version not None):
    """The value that lists the tensors by name, each with its slices in the order given."""
    cdef Records text = Records(1)
    cdef dict first = {}, later_slices = {}
    cdef WriteItem item
    cdef bytes fields
    cdef uint64_t size
    for one in items:
        item = <WriteItem?>one
        if first.setdefault(item.name, item) is not item:
            later_slices.setdefault(item.name, []).append(slice_of(item, 4))
    for name in sorted(first):
        item = first[name]
        fields = describe(item.dtype.code, item.shape, item.extents)
        if later_slices and name in later_slices:
            fields += b"".join(later_slices[name])
        size = name_size(item) + PyBytes_Size(fields)
        put_all(put_name(put_head(<uint8_t*>text.add(field_size(1, size)), 1, size), item), fields)
    return delimited(1, bytes_between(text.data, text.data + text.count) + delimited(2, version))


@functools.lru_cache(256)
def describe(code, tuple shape, tuple extents):
    """A tensor's fields after its name, up to its first slice."""
    slice = slice_field(4, extents or ((0, -1),) * len(shape))
    return shape_field(2, shape) + b"\x18" + encode_varint(code) + slice


@functools.lru_cache(256)
def whole_slice(number, rank):
    return slice_field(number, ((0, -1),) * rank)


cdef bytes slice_of(WriteItem item, int number):
    if item.extents:
        return slice_field(number, item.extents)
    return whole_slice(number, len(item.shape))


cdef inline uint64_t field_size(uint64_t number, uint64_t size) noexcept:
    return varint_size(tag(number, DELIMITED)) + varint_size(size) + size


cdef inline uint64_t name_size(WriteItem item):
    cdef uint64_t size = PyBytes_Size(item.name)
    return field_size(1, size) if size else 0


cdef inline uint8_t* put_head(uint8_t* out, uint64_t number, uint64_t size) noexcept:
    return put_varint(put_varint(out, tag(number, DELIMITED)), size)


cdef inline uint8_t* put_name(uint8_t* out, WriteItem item) except NULL:
    cdef uint64_t size = PyBytes_Size(item.name)
    return put_all(put_head(out, 1, size), item.name) if size else out


cdef inline uint8_t* put_all(uint8_t* out, bytes data) except NULL:
    return put_bytes(out, bytes_data(data), PyBytes_Size(data))
