cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from tsckpt._kernels.arrays._buffer cimport Records


cdef class Entry:
    cdef public int32_t dtype
    cdef public tuple shape
    cdef public int32_t shard
    cdef public int64_t offset
    cdef public int64_t size
    cdef public uint32_t masked_crc
    cdef public tuple slices
    cdef public bytes other_fields

    cdef Py_ssize_t max_size(self) except -1
    cdef uint8_t* put(self, uint8_t* out) except NULL


@cython.final
cdef class Rows:
    cdef Records arena, rows

    cpdef int add(self, bytes key, Entry entry) except -1
