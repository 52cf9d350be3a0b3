cimport cython
from libc.stdint cimport uint8_t


cdef class View:
    cdef Py_buffer buffer
    cdef uint8_t* data
    cdef Py_ssize_t size


cdef View readable(object source)
cdef View writable(object target)
cdef View strided(object array, bint write)
cdef View objects(object array, bint write)
cdef object memoryview_at(const uint8_t* data, Py_ssize_t size, object owner)


@cython.final
cdef class Records:
    cdef uint8_t* data
    cdef Py_ssize_t record_size, count, capacity

    cdef void* add(self, Py_ssize_t count) except NULL
