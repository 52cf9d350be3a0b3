"""Scans, compares and rounds C-contiguous float arrays in one pass, with no temporary arrays.

NumPy would need several passes, and is slow for every float type narrower than 32 bits.
"""

from libc.math cimport INFINITY, fabs
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from tsckpt._kernels.arrays._buffer cimport View, readable, writable


cdef extern from "bfloat16.h" nogil:
    bint bfloat16_round(const uint8_t* source, uint8_t* out, size_t count)


cdef enum:
    BLOCK = 1024  # elements
    LANES = 32
    WORTH_RELEASING_GIL = 65536


ctypedef fused Bits:
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef struct Floats:
    const uint8_t* data
    Py_ssize_t itemsize
    const float* table


cdef struct Distances:
    double rtol
    double atol
    Py_ssize_t count
    double largest


def has_pattern(array, int unit, uint64_t mask, uint64_t pattern):
    """Return whether any `unit`-byte word of the array satisfies `word & mask == pattern`."""
    cdef View view = readable(array)
    cdef bint found
    if view.size < WORTH_RELEASING_GIL:
        return find(view.data, view.size, unit, mask, pattern)
    with nogil:
        found = find(view.data, view.size, unit, mask, pattern)
    return found


def round_to_bfloat16(source, out):
    """Round float32 values into `out`, and return whether all are finite there.

    If not, the results for any NaNs are undefined.
    """
    cdef View wide = readable(source), narrow = writable(out)
    cdef bint are_finite
    if wide.size != 2 * narrow.size:
        raise ValueError("the arrays differ in length")
    with nogil:
        are_finite = round_floats(wide.data, narrow.data, narrow.size // 2)
    return are_finite


cdef bint round_floats(const uint8_t* source, uint8_t* out, Py_ssize_t count) noexcept nogil:
    """Do as `round_to_bfloat16` does, for `count` values."""
    return bfloat16_round(source, out, count)


def are_identical(a, b):
    """Return whether two arrays hold the same bytes."""
    cdef View first = readable(a), second = readable(b)
    cdef bint are_same
    if first.size != second.size or first.size < WORTH_RELEASING_GIL:
        return first.size == second.size and memcmp(first.data, second.data, first.size) == 0
    with nogil:
        are_same = memcmp(first.data, second.data, first.size) == 0
    return are_same


def compare(a, a_table, b, b_table, double rtol, double atol):
    """Return how many pairs differ by more than the tolerance, and the largest such difference.

    Two NaNs count as equal, and a NaN is infinitely far from any number. An array of 1-byte or
    2-byte floats needs a table that maps each bit pattern to its float32 value.
    """
    cdef View first = readable(a), second = readable(b)
    cdef Floats x = floats_of(first, a_table), y = floats_of(second, b_table)
    cdef Distances found = Distances(rtol, atol, 0, 0)
    cdef Py_ssize_t count = first.size // x.itemsize
    if count != second.size // y.itemsize:
        raise ValueError("the arrays differ in size")
    if first.size < WORTH_RELEASING_GIL:
        compare_blocks(x, y, count, &found)
    else:
        with nogil:
            compare_blocks(x, y, count, &found)
    return found.count, found.largest


cdef bint find(
    const uint8_t* data, Py_ssize_t size, int unit, uint64_t mask, uint64_t pattern
) noexcept nogil:
    if unit == 1:
        return find_in[uint8_t](data, size, <uint8_t>mask, <uint8_t>pattern)
    if unit == 2:
        return find_in[uint16_t](data, size, <uint16_t>mask, <uint16_t>pattern)
    if unit == 4:
        return find_in[uint32_t](data, size, <uint32_t>mask, <uint32_t>pattern)
    return find_in[uint64_t](data, size, mask, pattern)


cdef bint find_in(const uint8_t* data, Py_ssize_t size, Bits mask, Bits pattern) noexcept nogil:
    cdef Bits bits = 0, found = 0
    cdef size_t i
    for i in range(size // sizeof(Bits)):  # no early exit, so the loop is vectorised
        memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits))
        found |= <Bits>(bits & mask) == pattern
    return found != 0


cdef Floats floats_of(View array, table) except *:
    cdef Py_ssize_t itemsize = array.buffer.itemsize
    cdef View entries
    if itemsize in (4, 8):
        return Floats(array.data, itemsize, NULL)
    entries = readable(table)
    if itemsize not in (1, 2) or entries.size != 4 << 8 * itemsize:
        raise ValueError("the table does not suit the array")
    return Floats(array.data, itemsize, <const float*>entries.data)


cdef void widen(Floats floats, Py_ssize_t start, Py_ssize_t count, double* out) noexcept nogil:
    """Convert `count` elements, from index `start`, to doubles in `out`."""
    cdef const uint8_t* data = floats.data + start * floats.itemsize
    cdef Py_ssize_t i
    cdef uint16_t bits
    cdef float single
    if floats.itemsize == 8:
        memcpy(out, data, 8 * count)
    elif floats.itemsize == 4:
        for i in range(count):
            memcpy(&single, data + 4 * i, 4)
            out[i] = single
    elif floats.itemsize == 2:
        for i in range(count):
            memcpy(&bits, data + 2 * i, 2)
            out[i] = floats.table[bits]
    else:
        for i in range(count):
            out[i] = floats.table[data[i]]


cdef void compare_blocks(Floats a, Floats b, Py_ssize_t size, Distances* found) noexcept nogil:
    """Compare `size` pairs of elements, a block at a time, and update `found`."""
    cdef double x[BLOCK]
    cdef double y[BLOCK]
    cdef Py_ssize_t length, done, start = 0
    while start < size:
        length = min(<Py_ssize_t>BLOCK, size - start)
        widen(a, start, length, x)
        widen(b, start, length, y)
        done = compare_finite(x, y, length, found)
        compare_any(x + done, y + done, length - done, found)
        start += length


cdef Py_ssize_t compare_finite(
    const double* x, const double* y, Py_ssize_t size, Distances* found
) noexcept nogil:
    """Compare pairs in vectorisable groups of `LANES`, and return how many were compared.

    Returns 0, and leaves `found` unchanged, if any difference is not finite.
    """
    cdef double counts[LANES]
    cdef double largest[LANES]
    cdef double sums[LANES]
    cdef double misses[LANES]
    cdef double distance, count = 0, total = 0, rtol = found.rtol, atol = found.atol
    cdef Py_ssize_t i
    for i in range(LANES):
        counts[i] = largest[i] = sums[i] = 0
    for _ in range(size // LANES):
        for i in range(LANES):
            distance = fabs(x[i] - y[i])
            sums[i] += distance
            distance = 0 if distance <= atol + rtol * fabs(y[i]) else distance
            misses[i] = distance
        for i in range(LANES):  # a separate loop, or the compiler would merge the branches
            largest[i] = largest[i] if largest[i] > misses[i] else misses[i]
            counts[i] += 1.0 if misses[i] != 0 else 0.0
        x, y = x + LANES, y + LANES
    for i in range(LANES):
        count, total = count + counts[i], total + sums[i]
    if not total < INFINITY:
        return 0
    for i in range(LANES):
        found.largest = max(found.largest, largest[i])
    found.count += <Py_ssize_t>count
    return size - size % LANES


cdef void compare_any(
    const double* x, const double* y, Py_ssize_t size, Distances* found
) noexcept nogil:
    """Compare pairs one at a time, allowing for NaN and infinity."""
    cdef double distance
    cdef Py_ssize_t i
    for i in range(size):
        if x[i] == y[i] or (x[i] != x[i] and y[i] != y[i]):
            continue
        distance = fabs(x[i] - y[i])
        if not distance < INFINITY:
            distance = INFINITY
        elif distance <= found.atol + found.rtol * fabs(y[i]):
            continue
        found.count, found.largest = found.count + 1, max(found.largest, distance)
