cimport cython
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t, uint8_t, uint32_t


cdef struct CrcState:  # the chunk CRCs of a byte range, while they are being computed
    uint32_t* crcs  # one per chunk, initially 0; NULL to skip checksumming
    int64_t chunk_size
    int64_t size  # of the whole range


cdef class Job:
    cdef readonly Py_ssize_t segment_count, buffer_bytes
    cdef Py_ssize_t next_segment
    cdef int64_t unreported
    cdef PyThread_type_lock lock
    cdef list keep_alive

    cdef int64_t run_segment(self, Py_ssize_t segment, uint8_t* buffer, scratch) except -1 nogil
    cdef void add_progress(self, int64_t progress) noexcept nogil
    cdef Py_ssize_t take_segment(self) noexcept nogil
    cdef void update_crcs(
        self, CrcState crc_state, int64_t position, const uint8_t* data, int64_t size, uint8_t* to
    ) noexcept nogil


@cython.final
cdef class NativeFile:
    cdef object file
    cdef int descriptor

    cdef int64_t read_some(self, int64_t offset, uint8_t* to, int64_t size, owner) except -1 nogil
    cdef int write(self, int64_t offset, const uint8_t* data, int64_t size, owner) except -1 nogil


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
