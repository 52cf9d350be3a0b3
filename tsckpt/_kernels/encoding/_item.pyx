"""The item that format writers receive, and the loop that packs small items into a V2 shard.

Compiled because for a small tensor, Python's overhead would cost far more than moving the bytes.
"""

import numpy as np

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES,
    PyBuffer_IsContiguous,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from tsckpt._kernels.arrays._buffer cimport View, writable
from tsckpt._kernels.encoding._crc32c cimport extend, mask
from tsckpt._kernels.encoding._index cimport Entry, Rows
from tsckpt._kernels.encoding._scalars cimport put_number, put_string
from tsckpt._kernels.encoding._wire cimport bytes_data

cdef object ndarray = np.ndarray


cdef enum:
    MAX_STRING_HEAD = 14  # a varint, a CRC, and the margin that sharding allows for


@cython.final
@cython.no_gc
cdef class WriteItem:
    """A tensor, or one slice of it, that is to be written.

    If `is_borrowed` is true, the array stays in memory until the commit anyway, so a format writer
    may keep a reference to it instead of copying it.
    """

    def __init__(
        self,
        bytes name not None,
        dtype,
        tuple shape not None,
        tuple extents,
        array,
        bint is_borrowed,
    ):
        self.name, self.dtype, self.shape = name, dtype, shape
        self.extents, self.value, self.is_borrowed = extents, array, is_borrowed

    @property
    def array(self):
        """The elements. A Python number is converted to an array on first access."""
        if type(self.value) is float or type(self.value) is int:
            self.value = np.array(self.value)
        return self.value

    def with_array(self, tuple extents, array):
        """Return an item for the slice `extents` of the same tensor, holding `array`."""
        return WriteItem(self.name, self.dtype, self.shape, extents, array, self.is_borrowed)


cdef WriteItem new_item(bytes name, object dtype, tuple shape, object array, bint is_borrowed):
    """Return an item for a whole tensor. Faster than calling the class."""
    cdef WriteItem item = WriteItem.__new__(WriteItem)
    item.name, item.dtype, item.shape, item.value = name, dtype, shape, array
    item.is_borrowed = is_borrowed
    return item


def pack(items, Py_ssize_t max_size, room, int shard, int64_t offset, Rows rows not None):
    """Copy small items from an iterator into the buffer `room`, and add their entries to `rows`.

    The buffer will be written at `offset` in data shard number `shard`. Packing stops at an item
    that is a slice, is too large, is neither C-contiguous numbers nor a single string, or has a
    name that could be a slice's key. Returns the bytes used and that item, or None in its place if
    the items ran out.
    """
    cdef View target = writable(room)
    cdef Py_ssize_t used = 0, size, room_left
    cdef uint8_t* out
    cdef uint32_t crc = 0
    cdef Entry entry = Entry(0, (), shard)
    cdef WriteItem item
    plain_dtype = last_dtype = None
    for item in items:
        if item.extents is not None or bytes_data(item.name)[0] == 0:
            return used, item
        out, room_left = target.data + used, min(max_size, target.size - used)
        value, size = item.value, -1
        if type(value) is float or type(value) is int:
            size = put_number(out, value, &crc) if room_left >= 8 else -1
        elif type(value) is not ndarray:
            return used, item
        elif value.dtype is plain_dtype or (value.dtype.isnative and not value.dtype.hasobject):
            plain_dtype, size = value.dtype, copy_if_it_fits(value, out, room_left)
            crc = extend(0, out, max(size, 0))
        elif not len(item.shape) and type(value[()]) is bytes:
            value = value[()]
            if len(value) + MAX_STRING_HEAD <= room_left:
                size = put_string(out, bytes_data(value), len(value), &crc)
        if size < 0:
            return used, item
        if item.dtype is not last_dtype:
            last_dtype, entry.dtype = item.dtype, item.dtype.code
        entry.shape, entry.offset, entry.size = item.shape, offset + used, size
        entry.masked_crc = mask(crc)
        rows.add(item.name, entry)
        used += size
        item = value = None  # so that the iterator can free or reuse the memory
    return used, None


cdef Py_ssize_t copy_if_it_fits(array, uint8_t* to, Py_ssize_t room) except -2:
    """Copy the array and return its size, or return -1 if it is too large or not C-contiguous."""
    cdef Py_buffer source
    cdef Py_ssize_t size = -1
    PyObject_GetBuffer(array, &source, PyBUF_STRIDES)
    if source.len <= room and PyBuffer_IsContiguous(&source, b"C"):
        size = source.len
        memcpy(to, source.buf, size)
    PyBuffer_Release(&source)
    return size
