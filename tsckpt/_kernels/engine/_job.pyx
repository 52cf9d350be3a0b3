"""The engine's core: a job of numbered segments, which any number of threads do without the GIL.

A subclass lays out all of its work in C records beforehand, and says how to move one segment.

The one place where the engine reads and writes files.

It makes the system call itself if a file offers a descriptor, and otherwise takes the GIL and calls
the file's own method. That is how it reaches a remote store, and how tests make any call fail.
"""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from libc.errno cimport EINTR, EINVAL, errno
from libc.stdint cimport int64_t, uint8_t, uint32_t

from tsckpt._kernels.arrays._buffer cimport View, writable
from tsckpt._kernels.encoding._crc32c cimport combine, extend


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


cdef extern from "system.h" nogil:
    int64_t system_read(int descriptor, void* to, size_t size, int64_t offset)
    int64_t system_write(int descriptor, const void* data, size_t size, int64_t offset)


@cython.final
cdef class NativeFile:
    """A `ReadableFile` or `WritableFile`. `owner` is whatever keeps the memory of a call alive."""

    def __cinit__(self, file):
        descriptor = file.descriptor()
        self.file, self.descriptor = file, -1 if descriptor is None else descriptor

    cdef int64_t read_some(self, int64_t offset, uint8_t* to, int64_t size, owner) except -1 nogil:
        cdef int64_t count = -1
        if self.descriptor >= 0:
            count = system_read(self.descriptor, to, size, offset)  # the method can try again
        return count if count >= 0 else call(self, "read_some", offset, to, size, owner)

    cdef int write(self, int64_t offset, const uint8_t* data, int64_t size, owner) except -1 nogil:
        cdef int64_t count
        while size:
            count = -1
            if self.descriptor >= 0:
                count = checked(system_write(self.descriptor, data, size, offset), self)
            if count < 0:
                count = call(self, "write_some", offset, data, size, owner)
            offset, data, size = offset + count, data + count, size - count
        return 0


cdef inline int64_t checked(int64_t count, NativeFile port) except -2 nogil:
    """Gives -1 for an interrupted write or refused direct I/O, which the file's method deals with.

    No other failure may be tried again: NFS reports the loss of an earlier write only once.
    """
    if count < 0 and errno != EINTR and errno != EINVAL:
        fail(port, errno)
    return count


cdef int fail(NativeFile port, int code) except -1 with gil:
    raise OSError(code, os.strerror(code), port.file.path)


cdef int64_t call(
    NativeFile port, const char* method, int64_t offset, const uint8_t* data, int64_t size, owner
) except -1 with gil:
    cdef int64_t count = getattr(port.file, method.decode())(offset, memory_at(data, size, owner))
    if not 0 <= count <= size:
        raise ValueError(f"a file claims to have moved {count} of {size} bytes")
    return count


@cython.final
cdef class Memory:
    """Bytes that stay valid however long Python holds on to them, as a traceback may."""

    cdef const uint8_t* data
    cdef Py_ssize_t size
    cdef object owner

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, <void*>self.data, self.size, False, flags)


cdef object memory_at(const uint8_t* data, Py_ssize_t size, object owner):
    cdef Memory memory = Memory.__new__(Memory)
    memory.data, memory.size, memory.owner = data, size, owner
    return memoryview(memory)


@cython.final
@cython.no_gc
cdef class Descriptor:
    """Closes with its last reference. While it is open, its number is in the set that it is given.

    A `__del__` would be Python code, which swallows what a signal's handler raises within it.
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
