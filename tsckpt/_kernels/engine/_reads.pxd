cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t

from tsckpt._kernels.arrays._buffer cimport Records
from tsckpt._kernels.engine._plan cimport Copy


cdef struct Span:
    PyObject* copy
    int64_t offset       # in the file
    int64_t position     # in the payload
    int64_t size
    int64_t chunk_size   # 0 if it is not checked
    Py_ssize_t first_crc
    uint8_t* out         # for the payload's bytes from `out_start` to `out_stop`
    int64_t out_start
    int64_t out_stop
    PyObject* scatter    # in place of `out`
    PyObject* chunks     # the CRCs to expect, if they are known
    bint is_only_checked
    bint is_cut_off


@cython.final
cdef class Spans:
    cdef Records spans, crcs
    cdef list kept
    cdef readonly int64_t size
    cdef readonly int64_t wanted_size  # without what is read only because it lies near

    cdef int add_copy(self, Copy copy, bint verify, int64_t chunk_size) except -1
    cdef int add(self, Span span, int64_t start, int64_t stop) except -1
