cimport cython
from libc.stdint cimport int64_t


cdef enum:
    NO_CRC = -1


@cython.final
cdef class Copy:
    cdef readonly object tensor, source, out
    cdef readonly int64_t offset, size
    cdef int64_t expected_crc
    cdef readonly object stored  # the ByteRange, which may have chunk CRCs; None on the fast path
    cdef readonly object region  # None if all of the bytes go into all of `out`, in C order
    cdef readonly int swap_unit  # if over 1, the width of the numbers to byte-swap afterwards
    cdef bint rounds  # see `round_from`
    cdef int64_t rounded_start
    cdef readonly bint is_not_finite  # set if rounding has given an infinity, or met a NaN
