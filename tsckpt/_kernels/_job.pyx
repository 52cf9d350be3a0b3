"""The engine's core: a job of numbered segments, which any number of threads do without the GIL.

A subclass lays out all of its work in C records beforehand, and says how to move one segment.
"""

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from libc.stdint cimport int64_t, uint8_t, uint32_t

from tsckpt._kernels._buffer cimport View, writable
from tsckpt._kernels._crc32c cimport combine, extend


cdef extern from "system.h" nogil:
    double system_seconds()


cdef class Job:
    """Nothing may be added to a job once a thread is at work on it."""

    def __cinit__(self):
        self.kept = []  # all that the records point into
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    def work(self, scratch, double seconds):
        """Moves segments until none is left or that time is up, and gives True for the latter."""
        cdef View buffer = writable(scratch.take(self.buffer_bytes))
        cdef double deadline = system_seconds() + seconds
        cdef Py_ssize_t segment
        cdef bint is_late = False
        with nogil:
            while not is_late:
                segment = self.claim()
                if segment < 0:
                    break
                self.report(self.move(segment, buffer.data, scratch))
                is_late = system_seconds() >= deadline
        return is_late

    def stop(self):
        """Lets each thread finish the segment that it is at."""
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        self.next_segment = self.segment_count
        PyThread_release_lock(self.lock)

    def take_progress(self):
        """The array bytes that all threads have moved since the last call."""
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        progress, self.unreported = self.unreported, 0
        PyThread_release_lock(self.lock)
        return progress

    cdef int64_t move(self, Py_ssize_t segment, uint8_t* buffer, scratch) except -1 nogil:
        """Gives its progress. `buffer` has `buffer_bytes`, and belongs to the thread's scratch."""
        return 0

    cdef void report(self, int64_t progress) noexcept nogil:
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        self.unreported += progress
        PyThread_release_lock(self.lock)

    cdef Py_ssize_t claim(self) noexcept nogil:
        """The next segment that no thread has taken, or -1."""
        cdef Py_ssize_t segment = -1
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.next_segment < self.segment_count:
            segment = self.next_segment
            self.next_segment += 1
        PyThread_release_lock(self.lock)
        return segment

    cdef void add_up(
        self, Tally tally, int64_t position, const uint8_t* data, int64_t size
    ) noexcept nogil:
        """Checksums the bytes at `position` in a run, whose other bytes may come in any order.

        A chunk's CRC is the XOR of its parts' CRCs, each shifted past the rest of the chunk.
        """
        cdef int64_t chunk, chunk_start, chunk_stop, count
        cdef uint32_t crc
        while size and tally.crcs != NULL:
            chunk = position // tally.chunk_size
            chunk_start = chunk * tally.chunk_size
            chunk_stop = min(chunk_start + tally.chunk_size, tally.size)
            count = min(size, chunk_stop - position)
            crc = extend(0, data, count)
            position, data, size = position + count, data + count, size - count
            if count == chunk_stop - chunk_start:
                tally.crcs[chunk] = crc
            else:
                crc = combine(crc, 0, chunk_stop - position)
                PyThread_acquire_lock(self.lock, WAIT_LOCK)
                tally.crcs[chunk] ^= crc
                PyThread_release_lock(self.lock)
