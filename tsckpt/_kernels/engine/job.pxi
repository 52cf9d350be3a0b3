"""The base of the engine: the `Job` class, and the file I/O that jobs do without the GIL."""

import os

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from libc.errno cimport EINTR, EINVAL, errno
from libc.stdint cimport int64_t, uint8_t, uint32_t

from tsckpt._kernels.arrays._buffer cimport View, memoryview_at, writable
from tsckpt._kernels.encoding._crc32c cimport combine, copy_with_crc, extend


cdef extern from "system.h" nogil:
    double system_seconds()
    int64_t system_read(int descriptor, void* to, size_t size, int64_t offset)
    int64_t system_write(int descriptor, const void* data, size_t size, int64_t offset)


cdef class Job:
    """Work split into numbered segments, which any number of threads run without the GIL.

    A subclass describes all of its work in C records up front, and implements `run_segment`.
    Nothing may be added to a job once a thread has started on it.
    """

    def __cinit__(self):
        self.keep_alive = []  # the objects that the C records point into
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    def work(self, scratch, double seconds):
        """Run segments until none is left or `seconds` have passed. Return True on a timeout.

        Each thread calls this with its own `Scratch`. The clock is checked only after a segment.
        """
        cdef View buffer = writable(scratch.take(self.buffer_bytes))
        cdef double deadline = system_seconds() + seconds
        cdef Py_ssize_t segment
        cdef bint timed_out = False
        with nogil:
            while not timed_out:
                segment = self.take_segment()
                if segment < 0:
                    break
                self.add_progress(self.run_segment(segment, buffer.data, scratch))
                timed_out = system_seconds() >= deadline
        return timed_out

    def stop(self):
        """Cancel the segments that have not started. Running ones finish."""
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        self.next_segment = self.segment_count
        PyThread_release_lock(self.lock)

    def take_progress(self):
        """Return the array bytes that all threads have moved since the last call."""
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        progress, self.unreported = self.unreported, 0
        PyThread_release_lock(self.lock)
        return progress

    cdef int64_t run_segment(self, Py_ssize_t segment, uint8_t* buffer, scratch) except -1 nogil:
        """Run one segment, and return the array bytes that it moved.

        `buffer` has `buffer_bytes` bytes, and belongs to the thread's `scratch`.
        """
        return 0

    cdef void add_progress(self, int64_t progress) noexcept nogil:
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        self.unreported += progress
        PyThread_release_lock(self.lock)

    cdef Py_ssize_t take_segment(self) noexcept nogil:
        """Take the next segment that no thread has started, and return its number, or -1."""
        cdef Py_ssize_t segment = -1
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if self.next_segment < self.segment_count:
            segment = self.next_segment
            self.next_segment += 1
        PyThread_release_lock(self.lock)
        return segment

    cdef void update_crcs(
        self, CrcState crc_state, int64_t position, const uint8_t* data, int64_t size, uint8_t* to
    ) noexcept nogil:
        """Add the bytes at `position` in a range to the CRCs of the range's chunks.

        The range's bytes may arrive in any order, on any thread: a chunk's CRC is the XOR of its
        parts' CRCs, each shifted past the rest of the chunk.

        Unless `to` is NULL, the bytes are also copied there. That needs CRCs, and `copy_with_crc`.
        """
        cdef int64_t chunk, chunk_start, chunk_stop, count
        cdef uint32_t crc
        while size and crc_state.crcs != NULL:
            chunk = position // crc_state.chunk_size
            chunk_start = chunk * crc_state.chunk_size
            chunk_stop = min(chunk_start + crc_state.chunk_size, crc_state.size)
            count = min(size, chunk_stop - position)
            crc = copy_with_crc(to, data, count) if to else extend(0, data, count)
            to = to + count if to else to
            position, data, size = position + count, data + count, size - count
            if count == chunk_stop - chunk_start:
                crc_state.crcs[chunk] = crc
            else:
                crc = combine(crc, 0, chunk_stop - position)
                PyThread_acquire_lock(self.lock, WAIT_LOCK)
                crc_state.crcs[chunk] ^= crc
                PyThread_release_lock(self.lock)


@cython.final
cdef class NativeFile:
    """Wraps a `ReadableFile` or `WritableFile` so that the engine can use it without the GIL.

    All of the engine's I/O goes through this class. If the file has a descriptor, it makes the
    system call itself. Otherwise it takes the GIL and calls the file's method, which is how it
    reaches remote stores and how tests inject faults. The `owner` argument of a method is the
    object that keeps the memory alive.
    """

    def __cinit__(self, file):
        descriptor = file.descriptor()
        self.file, self.descriptor = file, -1 if descriptor is None else descriptor

    cdef int64_t read_some(self, int64_t offset, uint8_t* to, int64_t size, owner) except -1 nogil:
        """Read up to `size` bytes at `offset`, and return the count, which is 0 at the end.

        If the system call fails, the file's own method retries or raises.
        """
        cdef int64_t count = -1
        if self.descriptor >= 0:
            count = system_read(self.descriptor, to, size, offset)
        return count if count >= 0 else call_method(self, "read_some", offset, to, size, owner)

    cdef int write(self, int64_t offset, const uint8_t* data, int64_t size, owner) except -1 nogil:
        """Write all `size` bytes at `offset`."""
        cdef int64_t count
        while size:
            count = -1
            if self.descriptor >= 0:
                count = check_write(system_write(self.descriptor, data, size, offset), self)
            if count < 0:
                count = call_method(self, "write_some", offset, data, size, owner)
            offset, data, size = offset + count, data + count, size - count
        return 0


cdef inline int64_t check_write(int64_t count, NativeFile native) except -2 nogil:
    """Return the result of a write, or raise if it failed for good.

    Returns -1 for an interrupted write or refused direct I/O, which the file's own method handles.
    No other failure may be retried, because NFS reports the loss of an earlier write only once.
    """
    if count < 0 and errno != EINTR and errno != EINVAL:
        raise_os_error(native, errno)
    return count


cdef int raise_os_error(NativeFile native, int code) except -1 with gil:
    raise OSError(code, os.strerror(code), native.file.path)


cdef int64_t call_method(
    NativeFile native, const char* method, int64_t offset, const uint8_t* data, int64_t size, owner
) except -1 with gil:
    """Call the file's `read_some` or `write_some` method, and return the byte count."""
    memory = memoryview_at(data, size, owner)
    cdef int64_t count = getattr(native.file, method.decode())(offset, memory)
    if not 0 <= count <= size:
        raise ValueError(f"a file claims to have moved {count} of {size} bytes")
    return count


@cython.final
@cython.no_gc
cdef class Descriptor:
    """A file descriptor that is closed when its last reference goes.

    While it is open, its number is in the set `numbers`. This class is compiled because a `__del__`
    in Python would swallow any exception that a signal handler raises inside it.
    """

    cdef readonly int number
    cdef set numbers
    cdef object close_number

    def __cinit__(self, int number, set numbers not None):
        self.number, self.numbers, self.close_number = number, numbers, os.close
        numbers.add(number)

    def close(self):
        number, self.number = self.number, -1
        if number >= 0:
            self.numbers.discard(number)
            self.close_number(number)

    def __dealloc__(self):
        if self.number >= 0 and self.close_number is not None:
            self.numbers.discard(self.number)
            try:
                self.close_number(self.number)
            except OSError:
                pass
