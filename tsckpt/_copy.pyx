"""Copies an N-dimensional box between two strided layouts, without the GIL.

NumPy can copy a whole box, but a transfer needs "bytes 3 to 4 MiB of this array, in C order" and
"whatever part of my selection lies in this chunk of the file". Both are a byte range of a `Loops`.
Elements are copied as raw bytes, so arrays of Python objects must not be passed in.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint8_t, uintptr_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

from tsckpt._kernels.arrays._buffer cimport View, readable, strided, writable


cdef extern from "bytes.h" nogil:
    bint cpu_has_slow_movsb()
    bint hits_slow_movsb(const uint8_t* to, uintptr_t source)
    void copy_by_cache_lines(uint8_t* to, const uint8_t* source, size_t size)
    void copy_non_temporal(uint8_t* to, const uint8_t* source, size_t size)


cdef enum:
    MAX_RANK = 64
    CACHE_LINE = 64
    LARGE_BLOCK = 2048
    TOO_LARGE_TO_CACHE = 32 << 20
    TILE = 32
    UNROLL = 4


cdef bint has_slow_movsb = cpu_has_slow_movsb()


cdef bint is_slow_for_memcpy(const uint8_t* dst, uintptr_t src) noexcept nogil:
    """Return whether this CPU's memcpy is slow for these page offsets. `bytes.h` says why."""
    return has_slow_movsb and hits_slow_movsb(dst, src)


cdef void copy_bytes(uint8_t* dst, const uint8_t* src, Py_ssize_t size) noexcept nogil:
    """Copy like memcpy, with the routine that is fastest for the size and alignment."""
    if size >= TOO_LARGE_TO_CACHE:
        copy_non_temporal(dst, src, size)
    elif is_slow_for_memcpy(dst, <uintptr_t>src):
        copy_by_cache_lines(dst, src, size)
    else:
        memcpy(dst, src, size)


cdef int init_loops(Loops* loops, View array) except -1:
    """Initialise `loops` to copy one element of `array`. The caller must free `loops.axes`."""
    loops.rank, loops.block, loops.size = 0, array.buffer.itemsize, array.buffer.itemsize
    loops.axes = <Axis*>PyMem_Malloc((array.buffer.ndim + 1) * sizeof(Axis))
    if loops.axes == NULL:
        raise MemoryError


cdef void add_axis(Loops* loops, Py_ssize_t count, Py_ssize_t src, Py_ssize_t dst) noexcept nogil:
    """Add the next axis outwards. Merge it into the previous one if both layouts allow."""
    cdef Axis* inner = &loops.axes[max(loops.rank - 1, 0)]
    if count == 1:
        return
    if loops.rank == 0 and src == loops.block and dst == loops.block:
        loops.block *= count
    elif loops.rank and src == inner.src * inner.count and dst == inner.dst * inner.count:
        inner.count *= count
    else:
        loops.axes[loops.rank] = Axis(count, src, dst, loops.size)
        loops.rank += 1
    loops.size *= count


cdef inline void copy_blocks(
    uint8_t* dst, const uint8_t* src, Axis axis, Py_ssize_t block
) noexcept nogil:
    """Copy `axis.count` blocks of `block` bytes in an unrolled loop."""
    cdef Py_ssize_t i
    for _ in range(axis.count // UNROLL):
        for i in range(UNROLL):
            memcpy(dst + i * axis.dst, src + i * axis.src, block)
        dst, src = dst + UNROLL * axis.dst, src + UNROLL * axis.src
    for i in range(axis.count % UNROLL):
        memcpy(dst + i * axis.dst, src + i * axis.src, block)


cdef void copy_row(uint8_t* dst, const uint8_t* src, Axis axis, Py_ssize_t block) noexcept nogil:
    """Copy along one axis, with a loop that is specialised for the block size."""
    cdef Py_ssize_t i
    # With a constant size, memcpy compiles to one load and one store.
    if block == 1:
        copy_blocks(dst, src, axis, 1)
    elif block == 2:
        copy_blocks(dst, src, axis, 2)
    elif block == 4:
        copy_blocks(dst, src, axis, 4)
    elif block == 8:
        copy_blocks(dst, src, axis, 8)
    elif block == 16:
        copy_blocks(dst, src, axis, 16)
    elif block >= LARGE_BLOCK:
        for i in range(axis.count):
            copy_bytes(dst + i * axis.dst, src + i * axis.src, block)
    else:
        copy_blocks(dst, src, axis, block)


cdef void copy_tiled(
    uint8_t* dst, const uint8_t* src, Axis outer, Axis inner, Py_ssize_t block
) noexcept nogil:
    """Copy a transposed plane in strips, so that each cache line is used up before its eviction."""
    cdef Axis strip = inner
    cdef Py_ssize_t i, done = 0
    while done < inner.count:
        strip.count = min(<Py_ssize_t>TILE, inner.count - done)
        for i in range(outer.count):
            copy_row(dst + i * outer.dst, src + i * outer.src, strip, block)
        dst += TILE * inner.dst
        src += TILE * inner.src
        done += TILE


cdef inline bint is_transposed(Axis outer, Axis inner, Py_ssize_t block) noexcept nogil:
    return block < CACHE_LINE and (
        llabs(outer.src) < llabs(inner.src) or llabs(outer.dst) < llabs(inner.dst)
    )


cdef inline Py_ssize_t shorter_stride(Axis axis) noexcept nogil:
    return min(llabs(axis.src), llabs(axis.dst))


cdef void copy_axes(
    uint8_t* dst, const uint8_t* src, const Axis* axes, int rank, Py_ssize_t block
) noexcept nogil:
    cdef Axis outer = axes[rank - 1]
    cdef Py_ssize_t i
    if rank == 1:
        copy_row(dst, src, outer, block)
    elif rank == 2 and is_transposed(outer, axes[0], block):
        copy_tiled(dst, src, outer, axes[0], block)
    else:
        for i in range(outer.count):
            copy_axes(dst + i * outer.dst, src + i * outer.src, axes, rank - 1, block)


cdef void copy_box(
    uint8_t* dst, const uint8_t* src, const Loops* loops, int rank, Py_ssize_t count
) noexcept nogil:
    """Copy `count` indices of the axis `rank - 1`, with all of the axes inside it."""
    cdef Axis axes[MAX_RANK]
    cdef int i
    memcpy(axes, loops.axes, rank * sizeof(Axis))
    axes[rank - 1].count = count
    # Loops may run in any order, so put the outer axis with the shortest stride second innermost.
    for i in range(rank - 1, 1, -1):
        if shorter_stride(axes[i]) < shorter_stride(axes[i - 1]):
            axes[i], axes[i - 1] = axes[i - 1], axes[i]
    copy_axes(dst, src, axes, rank, loops.block)


cdef void copy_range(
    uint8_t* dst,
    const uint8_t* src,
    const Loops* loops,
    int rank,
    Py_ssize_t start,
    Py_ssize_t stop,
) noexcept nogil:
    """Copy the bytes start:stop, counted in C order, of the innermost `rank` axes."""
    cdef Axis axis
    cdef Py_ssize_t index, inside, size
    cdef uint8_t* to
    cdef const uint8_t* source
    if rank == 0:
        copy_bytes(dst + start, src + start, stop - start)
        return
    axis = loops.axes[rank - 1]
    while start < stop:  # at most a partial index, whole indices, and another partial index
        index, inside = start // axis.unit, start % axis.unit
        to, source = dst + index * axis.dst, src + index * axis.src
        if inside or stop - start < axis.unit:
            size = min(axis.unit - inside, stop - start)
            copy_range(to, source, loops, rank - 1, inside, inside + size)
        else:
            size = (stop - start) // axis.unit * axis.unit
            copy_box(to, source, loops, rank, size // axis.unit)
        start += size


def copy(dst, src, Py_ssize_t start, Py_ssize_t stop):
    """Copy the bytes start:stop, in C order, between two arrays of equal shape and item size."""
    cdef View target = strided(dst, True), source = strided(src, False)
    cdef Loops loops
    cdef int i
    if target.buffer.ndim != source.buffer.ndim or target.buffer.itemsize != source.buffer.itemsize:
        raise ValueError("the arrays differ in rank or item size")
    if not 0 <= start <= stop <= source.size:
        raise ValueError("the range lies outside the arrays")
    for i in range(source.buffer.ndim):
        if target.buffer.shape[i] != source.buffer.shape[i]:
            raise ValueError("the arrays differ in shape")
    init_loops(&loops, source)
    for i in reversed(range(source.buffer.ndim)):
        add_axis(&loops, source.buffer.shape[i], source.buffer.strides[i], target.buffer.strides[i])
    with nogil:
        copy_range(target.data, source.data, &loops, loops.rank, start, stop)
    PyMem_Free(loops.axes)


def gather(src, Py_ssize_t start, out):
    """Fill `out` with the bytes that would lie at `start` if `src` were C-contiguous."""
    cdef Gather source = Gather(src)
    cdef View target = writable(out)
    if not 0 <= start <= source.loops.size - target.size:
        raise ValueError("the range lies outside the array")
    with nogil:
        source.take(target.data, start, target.size)


def bounds(array):
    """Return the address of a non-empty array's lowest byte, and the address past its highest."""
    cdef View view = strided(array, False)
    cdef size_t low = <size_t>view.data, high = low + view.buffer.itemsize
    cdef Py_ssize_t reach
    cdef int i
    for i in range(view.buffer.ndim):
        reach = (view.buffer.shape[i] - 1) * view.buffer.strides[i]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


@cython.final
cdef class Gather:
    """Reads any range of the bytes that a strided array would have if it were C-contiguous."""

    def __cinit__(self, array):
        cdef Py_buffer* source
        cdef int i
        self.source = strided(array, False)
        source = &self.source.buffer
        init_loops(&self.loops, self.source)
        for i in reversed(range(source.ndim)):
            add_axis(&self.loops, source.shape[i], source.strides[i], self.loops.size)

    def __dealloc__(self):
        PyMem_Free(self.loops.axes)

    cdef void take(self, uint8_t* to, Py_ssize_t start, Py_ssize_t size) noexcept nogil:
        """Copy `size` bytes, from position `start` in C order, to `to`."""
        if size:
            copy_range(
                to - start, self.source.data, &self.loops, self.loops.rank, start, start + size
            )


@cython.final
cdef class Scatter:
    """Fills `out` with a selection from a C-ordered payload that arrives in chunks, in any order.

    The payload has the given `shape`, and `ranges` has one ascending `range` for each axis.
    """

    def __cinit__(self, out, tuple shape not None, tuple ranges not None):
        cdef Py_ssize_t count, stride
        cdef int i
        self.target = strided(out, True)
        if not len(shape) == len(ranges) == self.target.buffer.ndim:
            raise ValueError("the ranks differ")
        init_loops(&self.loops, self.target)
        payload_size = <object>self.target.buffer.itemsize  # a Python int cannot overflow
        for i in reversed(range(len(shape))):
            indices, count = ranges[i], self.target.buffer.shape[i]
            if len(indices) != count or not count or not 0 <= indices[0] <= indices[-1] < shape[i]:
                raise ValueError("the selection is empty or does not fit")
            stride, payload_size = payload_size, <Py_ssize_t>(payload_size * shape[i])
            self.first += stride * <Py_ssize_t>indices[0]
            if count > 1:
                stride *= <Py_ssize_t>indices.step
                add_axis(&self.loops, count, stride, self.target.buffer.strides[i])

    def __dealloc__(self):
        PyMem_Free(self.loops.axes)

    def fill(self, chunk, Py_ssize_t position):
        """Copy the selected bytes of `chunk` into `out`, and return their count.

        `chunk` holds the payload's bytes from `position` on.
        """
        cdef View source = readable(chunk)
        cdef Py_ssize_t count
        with nogil:
            count = self.put(source.data, position, source.size)
        return count

    cdef Py_ssize_t put(
        self, const uint8_t* data, Py_ssize_t position, Py_ssize_t size
    ) noexcept nogil:
        """Do the same as `fill`, from a pointer and without the GIL."""
        cdef Py_ssize_t start = self.count_before(position)
        cdef Py_ssize_t stop = self.count_before(position + size)
        cdef const uint8_t* origin = data + (self.first - position)
        copy_range(self.target.data, origin, &self.loops, self.loops.rank, start, stop)
        return stop - start

    cpdef tuple next_span(self, Py_ssize_t position, Py_ssize_t granule, Py_ssize_t limit):
        """Return the next (start, stop) range of the payload to read, or None if none is left.

        It starts at the first selected byte at or after `position`. It extends over consecutive
        blocks of `granule` bytes while each holds a selected byte, but never crosses a multiple of
        `limit`.
        """
        cdef Py_ssize_t done = self.count_before(position), start, at, boundary
        if granule <= 0 or limit <= 0:
            raise ValueError("sizes must be positive")
        if done == self.loops.size:
            return None
        start = at = self.position_of(done)
        boundary = start - start % limit + limit
        while True:
            at = min(at - at % granule + granule, boundary)
            done = self.count_before(at)
            if at == boundary or done == self.loops.size or self.position_of(done) >= at + granule:
                return start, self.position_of(done - 1) + 1

    cdef Py_ssize_t count_before(self, Py_ssize_t position) noexcept nogil:
        """Return how many selected bytes lie before `position` in the payload."""
        cdef Py_ssize_t index, count = 0, rest = max(position - self.first, 0)
        cdef Axis axis
        cdef int i
        for i in reversed(range(self.loops.rank)):
            axis = self.loops.axes[i]
            index = rest // axis.src
            if index >= axis.count:
                return count + axis.count * axis.unit
            count += index * axis.unit
            rest -= index * axis.src
        return count + min(rest, self.loops.block)

    cdef Py_ssize_t position_of(self, Py_ssize_t count) noexcept nogil:
        """Return the position in the payload of selected byte number `count`, from 0."""
        cdef Py_ssize_t position = self.first
        cdef int i
        for i in reversed(range(self.loops.rank)):
            position += count // self.loops.axes[i].unit * self.loops.axes[i].src
            count %= self.loops.axes[i].unit
        return position + count
