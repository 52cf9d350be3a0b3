cimport cython
from libc.stdint cimport uint8_t


@cython.final
cdef class Records:
    cdef uint8_t* data
    cdef Py_ssize_t record_size, count, capacity

    cdef void* add(self, Py_ssize_t count) except NULL
