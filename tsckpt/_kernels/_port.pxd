cimport cython
from libc.stdint cimport int64_t, uint8_t


@cython.final
cdef class Port:
    cdef object file
    cdef int descriptor

    cdef int64_t read_some(self, int64_t offset, uint8_t* to, int64_t size, owner) except -1 nogil
    cdef int write(self, int64_t offset, const uint8_t* data, int64_t size, owner) except -1 nogil


cdef object memory_at(const uint8_t* data, Py_ssize_t size, object owner)
