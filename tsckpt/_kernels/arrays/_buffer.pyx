"""Borrowed memory for the other kernels.

Typed memoryviews would ask for a format string, which bfloat16 and float8 arrays cannot give.

A growing array of C records.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_C_CONTIGUOUS,
    PyBUF_FORMAT,
    PyBUF_SIMPLE,
    PyBUF_STRIDES,
    PyBUF_WRITABLE,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport uint8_t
from libc.string cimport memset, strcmp


@cython.final
cdef class View:
    """Keeps an object's memory in place for as long as it lives."""

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)


cdef View acquire(object owner, int flags):
    cdef View view = View.__new__(View)
    PyObject_GetBuffer(owner, &view.buffer, flags)
    view.data = <uint8_t*>view.buffer.buf
    view.size = view.buffer.len
    return view


cdef View readable(object source):
    return acquire(source, PyBUF_SIMPLE)


cdef View writable(object target):
    return acquire(target, PyBUF_WRITABLE)


cdef View strided(object array, bint write):
    return acquire(array, PyBUF_STRIDES | (PyBUF_WRITABLE if write else 0))


cdef View objects(object array, bint write):
    cdef int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (PyBUF_WRITABLE if write else 0)
    cdef View view = acquire(array, flags)
    if strcmp(view.buffer.format, "O") != 0:
        raise TypeError("expected an array of objects")
    return view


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
