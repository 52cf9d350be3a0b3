"""Encodes the protobuf framing that V1 puts around tensors. See `_formats/tensorflow/v1`.

A "value" is the value of one key in the V1 table. Compiled because for a small tensor, Python's
overhead would cost far more than moving the bytes.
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
    put_field_head,
    tag,
    varint_size,
)

from tsckpt._kernels.encoding._index import shape_field, slice_field
from tsckpt._kernels.encoding._wire import delimited, encode_varint

cdef object ndarray = np.ndarray, float32 = np.dtype(np.float32), float64 = np.dtype(np.float64)


cdef enum:
    SMALL_BYTES = 128 << 10
    STRING_FIELD = 8  # TensorProto's only element field that is not packed


def label(WriteItem item not None):
    """Return the encoded name and slice fields that identify an item's value."""
    return (delimited(1, item.name) if item.name else b"") + item_slice_field(item, 2)


def frame(WriteItem item not None, uint64_t size):
    """Return the part of an item's value that precedes its `size` bytes of encoded elements."""
    return new_frame(item, size, 0)


def is_small_and_plain(WriteItem item not None):
    """Return whether an item is a small, C-contiguous float32 or float64 array.

    V1 stores the bytes of such an array unchanged.
    """
    if type(item.array) is not ndarray:
        return False
    dtype = item.array.dtype
    if dtype is not float32 and dtype is not float64:
        return False
    cdef View elements = strided(item.array, False)
    return elements.size < SMALL_BYTES and PyBuffer_IsContiguous(&elements.buffer, b"C")


def small_value(WriteItem item not None):
    """Return the complete value of an item for which `is_small_and_plain` is true."""
    cdef View elements = readable(item.array)
    cdef bytes value = new_frame(item, elements.size, elements.size)
    put_bytes(bytes_data(value) + PyBytes_Size(value) - elements.size, elements.data, elements.size)
    return value


cdef bytes new_frame(WriteItem item, uint64_t size, uint64_t room):
    """Return `frame(item, size)`, followed by `room` uninitialised bytes."""
    cdef bytes slice = item_slice_field(item, 2)
    cdef uint64_t field = item.dtype.field
    cdef bint is_packed = size and field != STRING_FIELD
    cdef uint64_t proto_size = field_size(field, size) if is_packed else size
    cdef uint64_t data_size = name_size(item) + PyBytes_Size(slice) + field_size(3, proto_size)
    cdef bytes head = new_bytes(field_size(2, data_size) - size + room)
    cdef uint8_t* out = put_name(put_field_head(bytes_data(head), 2, data_size), item)
    out = put_field_head(put_all(out, slice), 3, proto_size)
    if is_packed:
        put_field_head(out, field, size)
    return head


def tensor_list(list items not None, bytes version not None):
    """Return the header value, which lists the tensors by name, with slices in the order given."""
    cdef Records body = Records(1)
    cdef dict first = {}, later_slices = {}
    cdef WriteItem item
    cdef bytes fields
    cdef uint8_t* out
    cdef uint64_t size
    for one in items:
        item = <WriteItem?>one
        if first.setdefault(item.name, item) is not item:
            later_slices.setdefault(item.name, []).append(item_slice_field(item, 4))
    for name in sorted(first):
        item = first[name]
        fields = tensor_fields(item.dtype.code, item.shape, item.extents)
        if later_slices and name in later_slices:
            fields += b"".join(later_slices[name])
        size = name_size(item) + PyBytes_Size(fields)
        out = put_field_head(<uint8_t*>body.add(field_size(1, size)), 1, size)
        put_all(put_name(out, item), fields)
    return delimited(1, bytes_between(body.data, body.data + body.count) + delimited(2, version))


@functools.lru_cache(256)
def tensor_fields(code, tuple shape, tuple extents):
    """Return the encoded shape, dtype and first slice of a tensor in the header."""
    slice = slice_field(4, extents or ((0, -1),) * len(shape))
    return shape_field(2, shape) + b"\x18" + encode_varint(code) + slice


@functools.lru_cache(256)
def whole_slice_field(number, rank):
    return slice_field(number, ((0, -1),) * rank)


cdef bytes item_slice_field(WriteItem item, int number):
    """Return the item's slice, encoded as field `number`."""
    if item.extents:
        return slice_field(number, item.extents)
    return whole_slice_field(number, len(item.shape))


cdef inline uint64_t field_size(uint64_t number, uint64_t size) noexcept:
    return varint_size(tag(number, DELIMITED)) + varint_size(size) + size


cdef inline uint64_t name_size(WriteItem item):
    cdef uint64_t size = PyBytes_Size(item.name)
    return field_size(1, size) if size else 0


cdef inline uint8_t* put_name(uint8_t* out, WriteItem item) except NULL:
    cdef uint64_t size = PyBytes_Size(item.name)
    return put_all(put_field_head(out, 1, size), item.name) if size else out


cdef inline uint8_t* put_all(uint8_t* out, bytes data) except NULL:
    return put_bytes(out, bytes_data(data), PyBytes_Size(data))
