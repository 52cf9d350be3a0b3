cimport cython

from tsckpt._kernels._entry cimport Entry
from tsckpt._kernels._records cimport Records


@cython.final
cdef class Rows:
    cdef Records text, rows

    cpdef int add(self, bytes key, Entry entry) except -1
