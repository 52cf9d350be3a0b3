cimport cython
from libc.stdint cimport int64_t


cdef enum:
    NO_CRC = -1


@cython.final
cdef class Copy:
    cdef readonly object tensor, source, out
    cdef readonly int64_t offset, size
    cdef int64_t stated_crc
    cdef readonly object stored  # the ByteRange, if one was made, which may have chunk CRCs
    cdef readonly object region  # unless all of the bytes go into all of `out`, in C order
    cdef readonly int swap_unit
