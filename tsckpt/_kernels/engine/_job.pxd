cimport cython
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t, uint8_t, uint32_t


cdef struct Tally:  # where the CRCs of a run of bytes add up
    uint32_t* crcs  # one for each chunk, all 0 at first; NULL if none are wanted
    int64_t chunk_size
    int64_t size


cdef class Job:
    cdef readonly Py_ssize_t segment_count, buffer_bytes
    cdef Py_ssize_t next_segment
    cdef int64_t unreported
    cdef PyThread_type_lock lock
    cdef list kept

    cdef int64_t move(self, Py_ssize_t segment, uint8_t* buffer, scratch) except -1 nogil
    cdef void report(self, int64_t progress) noexcept nogil
    cdef Py_ssize_t claim(self) noexcept nogil
    cdef void add_up(
        self, Tally tally, int64_t position, const uint8_t* data, int64_t size
    ) noexcept nogil


@cython.final
cdef class NativeFile:
    cdef object file
    cdef int descriptor

    cdef int64_t read_some(self, int64_t offset, uint8_t* to, int64_t size, owner) except -1 nogil
    cdef int write(self, int64_t offset, const uint8_t* data, int64_t size, owner) except -1 nogil


cdef object memory_at(const uint8_t* data, Py_ssize_t size, object owner)
