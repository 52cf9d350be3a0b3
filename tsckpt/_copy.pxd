cimport cython
from libc.stdint cimport uint8_t, uintptr_t

from tsckpt._kernels.arrays._buffer cimport View


cdef struct Axis:
    Py_ssize_t count
    Py_ssize_t src   # strides, in bytes
    Py_ssize_t dst
    Py_ssize_t unit  # the bytes copied for each index


cdef struct Loops:  # the nested loops that copy a box from one layout to another
    int rank
    Axis* axes  # innermost first
    Py_ssize_t block  # the bytes that are contiguous in both layouts
    Py_ssize_t size  # the bytes in the whole box


cdef bint is_slow_for_memcpy(const uint8_t* dst, uintptr_t src) noexcept nogil
cdef void copy_bytes(uint8_t* dst, const uint8_t* src, Py_ssize_t size) noexcept nogil


@cython.final
cdef class Gather:
    cdef View source
    cdef Loops loops

    cdef void take(self, uint8_t* to, Py_ssize_t start, Py_ssize_t size) noexcept nogil


@cython.final
cdef class Scatter:
    cdef View target
    cdef Loops loops
    cdef Py_ssize_t first  # the position in the payload of the first selected byte

    cdef Py_ssize_t put(
        self, const uint8_t* data, Py_ssize_t position, Py_ssize_t size
    ) noexcept nogil
    cpdef tuple next_span(self, Py_ssize_t position, Py_ssize_t granule, Py_ssize_t limit)
    cdef Py_ssize_t count_before(self, Py_ssize_t position) noexcept nogil
    cdef Py_ssize_t position_of(self, Py_ssize_t count) noexcept nogil
