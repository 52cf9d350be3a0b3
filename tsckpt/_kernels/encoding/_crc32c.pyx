"""Computes CRC-32C, and combines or splits the CRCs of adjacent byte ranges."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from tsckpt._kernels.arrays._buffer cimport View, readable


cdef extern from "crc32c.h" nogil:
    ctypedef uint32_t (*crc_routine)(uint32_t, const uint8_t*, size_t) noexcept nogil
    ctypedef uint32_t (*crc_copy_routine)(uint32_t, uint8_t*, const uint8_t*, size_t) noexcept nogil
    ctypedef struct crc_choice:
        const char* name
        crc_routine routine
        crc_copy_routine copy
    ctypedef struct crc_shift:
        pass
    enum: CRC_MAX_CHOICES
    int crc_init(crc_choice* choices)
    uint32_t crc_multiply(uint32_t a, uint32_t b)
    uint32_t crc_forward(uint64_t size)
    uint32_t crc_backward(uint64_t size)
    void crc_shift_init(crc_shift* shift, uint32_t factor)
    uint32_t crc_shifted(const crc_shift* shift, uint32_t state)


cdef enum:
    WORTH_RELEASING_GIL = 16384

cdef crc_choice choices[CRC_MAX_CHOICES]
cdef int choice_count = crc_init(choices)
cdef crc_choice chosen = choices[choice_count - 1]


cdef uint32_t extend(uint32_t crc, const uint8_t* data, size_t size) noexcept nogil:
    """Return the CRC of the bytes that `crc` covers, followed by `data`."""
    return ~chosen.routine(~crc, data, size)


cdef bint can_copy_with_crc() noexcept nogil:
    """Return whether this CPU has a routine for `copy_with_crc`."""
    return chosen.copy != NULL


cdef uint32_t copy_with_crc(uint8_t* to, const uint8_t* data, size_t size) noexcept nogil:
    """Copy bytes past the CPU's cache and return the copy's CRC, in one pass."""
    return ~chosen.copy(0xFFFFFFFFU, to, data, size)


cpdef uint32_t mask(uint32_t crc) noexcept nogil:
    """Return the masked form of a CRC, which is what TensorFlow's files store."""
    return (crc >> 15 | crc << 17) + 0xA282EAD8U


cpdef uint32_t unmask(uint32_t masked) noexcept nogil:
    masked -= 0xA282EAD8U
    return masked >> 17 | masked << 15


def crc32c(data, uint32_t crc=0):
    """Return the CRC of `data`, continuing from earlier bytes whose CRC is `crc`."""
    cdef View view = readable(data)
    if view.size < WORTH_RELEASING_GIL:
        return extend(crc, view.data, view.size)
    with nogil:
        crc = extend(crc, view.data, view.size)
    return crc


def crc32c_by_routine(data, uint32_t crc=0):
    """Return `crc32c(data, crc)` as computed by each routine that this CPU can run, by name.

    tsckpt uses only the fastest, which is listed last. This lets tests reach the others.
    """
    cdef View view = readable(data)
    cdef int i
    results = {}
    for i in range(choice_count):
        results[choices[i].name.decode()] = ~choices[i].routine(~crc, view.data, view.size)
    return results


def use_routine(str name):
    """Switch to a routine that `crc32c_by_routine` names, to test as if on an older CPU."""
    global chosen
    names = [choices[i].name.decode() for i in range(choice_count)]
    chosen = choices[<int>names.index(name)]


def combine_chunks(packed, Py_ssize_t chunk_size, Py_ssize_t size):
    """Return the CRC of `size` bytes, given the CRCs of their chunks as little-endian uint32s."""
    cdef View view = readable(packed)
    cdef Py_ssize_t i, count = count_chunks(size, chunk_size)
    cdef uint32_t total = 0, crc
    cdef crc_shift past_chunk
    if view.size % 4 or view.size // 4 != count:
        raise ValueError(f"expected the CRCs of {count} chunks")
    if count > 1:
        crc_shift_init(&past_chunk, crc_forward(chunk_size))
    for i in range(count):
        memcpy(&crc, view.data + 4 * i, 4)
        if i < count - 1:
            total = crc_shifted(&past_chunk, total) ^ crc
        else:
            total = combine(total, crc, size - i * chunk_size)
    return total


cpdef uint32_t combine(uint32_t head, uint32_t tail, uint64_t tail_size) noexcept nogil:
    """Return the CRC of two adjacent ranges, given the CRC of each."""
    return crc_multiply(head, crc_forward(tail_size)) ^ tail


def without_head(uint32_t whole, uint32_t head, uint64_t tail_size):
    """Return the CRC of a range's tail, given the CRCs of the whole range and of its head."""
    return crc_multiply(head, crc_forward(tail_size)) ^ whole


def without_tail(uint32_t whole, uint32_t tail, uint64_t tail_size):
    """Return the CRC of a range's head, given the CRCs of the whole range and of its tail."""
    return crc_multiply(whole ^ tail, crc_backward(tail_size))


cdef Py_ssize_t count_chunks(Py_ssize_t size, Py_ssize_t chunk_size) except -1:
    if size < 0 or chunk_size <= 0:
        raise ValueError("sizes must be positive")
    return size // chunk_size + (size % chunk_size != 0)
