"""A growing array of C records."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport uint8_t
from libc.string cimport memset


@cython.final
cdef class Records:
    def __cinit__(self, Py_ssize_t record_size):
        self.record_size = record_size

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef void* add(self, Py_ssize_t count) except NULL:
        """Gives the first of that many new records, all zero. The earlier ones may have moved."""
        cdef Py_ssize_t capacity = 2 * self.count + count + 1
        cdef void* grown
        if self.count + count >= self.capacity:
            grown = PyMem_Realloc(self.data, capacity * self.record_size)
            if grown == NULL:
                raise MemoryError
            self.data, self.capacity = <uint8_t*>grown, capacity
        self.count += count
        return memset(
            self.data + (self.count - count) * self.record_size, 0, count * self.record_size
        )
