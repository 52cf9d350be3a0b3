"""The engine's jobs that copy out of arrays: `Writes` to files, and `Clones` to other arrays."""

cimport cython
from cpython.buffer cimport PyBuffer_IsContiguous
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t

from tsckpt._copy cimport Gather
from tsckpt._kernels.arrays._buffer cimport Records, View, memoryview_at, writable


cdef extern from "bytes.h" nogil:
    void copy_non_temporal(uint8_t* to, const uint8_t* source, size_t size)


cdef enum:
    DIRECT_ALIGNMENT = 64 << 10  # the largest page size: no page is both direct and buffered
    STEP_BYTES = 64 << 10  # checksummed right after copying, while in the CPU's cache
    CLONE_SEGMENT_BYTES = 4 << 20


cdef struct Extent:  # a stream, and where it goes in its file
    int64_t offset
    int64_t size
    int64_t array_bytes
    CrcState crc_state
    PyObject* gather  # reads the stream's array; NULL if it has a function instead
    bint is_contiguous
    PyObject* fill  # the stream's function


cdef struct File:  # the range start:stop that this job appends to one file
    PyObject* buffered
    PyObject* direct  # the same file, opened for direct I/O, or NULL
    PyObject* write_back  # or NULL
    int64_t write_back_bytes
    int64_t start
    int64_t stop
    Py_ssize_t first_extent
    Py_ssize_t extent_count


cdef struct Block:  # a segment of `Clones`: a byte range of one array
    PyObject* gather  # reads the source
    uint8_t* target
    int64_t start
    int64_t size


@cython.final
cdef class Writes(Job):
    """A job that appends streams to files.

    A segment is a contiguous range of one file, and may cover several streams. A thread copies the
    segment into its buffer, checksums the copy, and writes the copy. So the written bytes match
    their CRC even if an array changes meanwhile, and are aligned as direct I/O needs.

    Segments are numbered round-robin across the files, because the operating system lets only one
    thread at a time write to each file.
    """

    cdef Records files, extents
    cdef int64_t segment_bytes, chunk_size
    cdef Py_ssize_t rounds  # the most segments that any one file has

    def __cinit__(self, int64_t segment_bytes, int64_t chunk_size):
        if segment_bytes <= 0 or segment_bytes % DIRECT_ALIGNMENT or chunk_size <= 0:
            raise ValueError("the segments or chunks are of an unusable size")
        self.files, self.extents = Records(sizeof(File)), Records(sizeof(Extent))
        self.segment_bytes, self.chunk_size = segment_bytes, chunk_size

    def add(
        self,
        list parts not None,
        int64_t offset,
        NativeFile buffered not None,
        NativeFile direct,
        write_back,
        int64_t write_back_bytes,
    ):
        """Add the streams that are to be written to one file, starting at `offset`.

        Each of `parts` is a stream and a zeroed array for its chunk CRCs, or None to skip them.
        `write_back` is called with each multiple of `write_back_bytes` that a write reaches.
        """
        cdef File file = File(
            <PyObject*>buffered, NULL, NULL, write_back_bytes, offset, offset, self.extents.count, 0
        )
        if direct is not None:
            file.direct = <PyObject*>direct
        if write_back is not None and write_back_bytes > 0:
            file.write_back = <PyObject*>write_back
        self.keep_alive += buffered, direct, write_back
        for stream, crcs in parts:
            file.stop += self.add_extent(stream, crcs, file.stop)
            file.extent_count += 1
        (<File*>self.files.add(1))[0] = file
        rounds = (file.stop - 1) // self.segment_bytes + 1 - self.first_segment(&file)
        self.rounds = max(self.rounds, rounds)
        self.segment_count = self.rounds * self.files.count
        self.buffer_bytes = max(
            self.buffer_bytes, min(self.segment_bytes, file.stop - offset + DIRECT_ALIGNMENT)
        )

    cdef int64_t add_extent(self, stream, crcs, int64_t offset) except -1:
        """Add one stream at `offset`, and return its size."""
        cdef Extent* extent = <Extent*>self.extents.add(1)
        cdef Gather gather
        cdef View view
        extent.offset, extent.size, extent.array_bytes = offset, stream.size, stream.array_bytes
        extent.crc_state = CrcState(NULL, self.chunk_size, extent.size)
        content = stream.content
        if callable(content):
            extent.fill = <PyObject*>content
        else:
            content = gather = Gather(content)
            if gather.loops.size != extent.size:
                raise ValueError("a stream's array is of another size")
            extent.gather = <PyObject*>gather
            extent.is_contiguous = PyBuffer_IsContiguous(&gather.source.buffer, b"C")
        self.keep_alive.append(content)
        if crcs is not None:
            view = writable(crcs)
            if view.size // 4 * self.chunk_size < extent.size:
                raise ValueError("there is too little room for a stream's CRCs")
            extent.crc_state.crcs = <uint32_t*>view.data
            self.keep_alive.append(view)
        return extent.size

    cdef inline int64_t first_segment(self, File* file) noexcept nogil:
        return file.start // self.segment_bytes

    cdef int64_t run_segment(self, Py_ssize_t number, uint8_t* buffer, scratch) except -1 nogil:
        cdef File* file = <File*>self.files.data + number % self.files.count
        cdef int64_t segment = self.first_segment(file) + number // self.files.count
        cdef int64_t start = max(segment * self.segment_bytes, file.start)
        cdef int64_t stop = min((segment + 1) * self.segment_bytes, file.stop)
        cdef int64_t at = start, count, progress = 0
        cdef uint8_t* data = buffer + start % DIRECT_ALIGNMENT
        cdef Extent* extents = <Extent*>self.extents.data + file.first_extent
        cdef Extent* extent
        if start >= stop:
            return 0
        extent = find_extent(extents, file.extent_count, start)
        if needs_no_copy(file, extent, stop):
            data = (<Gather>extent.gather).source.data + (start - extent.offset)
            self.write(file, start, stop, data, <object>extent.gather)
            return progress_until(extent, stop) - progress_until(extent, start)
        while at < stop:
            count = min(extent.offset + extent.size, stop) - at
            self.copy(extent, at - extent.offset, data + (at - start), count, scratch)
            progress += progress_until(extent, at + count) - progress_until(extent, at)
            at, extent = at + count, extent + 1
        self.write(file, start, stop, data, scratch)
        return progress

    cdef int copy(
        self, Extent* extent, int64_t position, uint8_t* to, int64_t size, scratch
    ) except -1 nogil:
        """Copy `size` bytes of a stream, from `position`, to `to`, and checksum the copy."""
        cdef int64_t count
        while size:
            count = min(size, STEP_BYTES - position % STEP_BYTES) if extent.is_contiguous else size
            if extent.gather:
                (<Gather>extent.gather).take(to, position, count)
            else:
                call_fill(extent, position, to, count, scratch)
            self.update_crcs(extent.crc_state, position, to, count, NULL)
            position, to, size = position + count, to + count, size - count
        return 0

    cdef int write(
        self, File* file, int64_t start, int64_t stop, const uint8_t* data, owner
    ) except -1 nogil:
        """Write the range start:stop. Direct I/O takes whole pages, so the ends are buffered."""
        cdef int64_t first = stop, last = stop
        if file.direct:
            first = min((start + DIRECT_ALIGNMENT - 1) // DIRECT_ALIGNMENT * DIRECT_ALIGNMENT, stop)
            last = max(stop - stop % DIRECT_ALIGNMENT, first)
            (<NativeFile>file.direct).write(first, data + (first - start), last - first, owner)
        (<NativeFile>file.buffered).write(start, data, first - start, owner)
        (<NativeFile>file.buffered).write(last, data + (last - start), stop - last, owner)
        if file.write_back and stop // file.write_back_bytes > start // file.write_back_bytes:
            call_write_back(file, stop - stop % file.write_back_bytes)
        return 0


@cython.final
cdef class Clones(Job):
    """A job that copies arrays into other arrays."""

    cdef Records segments

    def __cinit__(self):
        self.segments = Records(sizeof(Block))

    def add(self, target, source):
        """Add a copy of the bytes of `source`, in C order, into the C-contiguous `target`."""
        cdef View view = writable(target)
        cdef Gather gather = Gather(source)
        cdef int64_t start = 0, size
        if view.size != gather.loops.size:
            raise ValueError("the arrays differ in size")
        self.keep_alive += view, gather
        while start < view.size:
            size = min(view.size - start, <int64_t>CLONE_SEGMENT_BYTES)
            (<Block*>self.segments.add(1))[0] = Block(<PyObject*>gather, view.data, start, size)
            start += size
        self.segment_count = self.segments.count

    cdef int64_t run_segment(self, Py_ssize_t number, uint8_t* buffer, scratch) except -1 nogil:
        cdef Block* segment = <Block*>self.segments.data + number
        cdef uint8_t* to = segment.target + segment.start
        cdef int64_t size = segment.size
        if (<Gather>segment.gather).loops.rank:
            (<Gather>segment.gather).take(to, segment.start, size)
        else:
            copy_non_temporal(to, (<Gather>segment.gather).source.data + segment.start, size)
        return size


cdef Extent* find_extent(Extent* extents, Py_ssize_t count, int64_t offset) noexcept nogil:
    """Return the last extent that starts at or before `offset`, by binary search."""
    cdef Py_ssize_t half
    while count > 1:
        half = count // 2
        if extents[half].offset <= offset:
            extents, count = extents + half, count - half
        else:
            count = half
    return extents


cdef inline bint needs_no_copy(File* file, Extent* extent, int64_t stop) noexcept nogil:
    """Return whether a segment that ends at `stop` can be written straight from the array."""
    return (
        extent.is_contiguous
        and stop <= extent.offset + extent.size
        and not extent.crc_state.crcs
        and not file.direct
    )


cdef inline int64_t progress_until(Extent* extent, int64_t offset) noexcept nogil:
    """Return the stream's array bytes that count as written once the file reaches `offset`."""
    return <int64_t>(extent.array_bytes * (<double>(offset - extent.offset) / max(extent.size, 1)))


cdef int call_fill(
    Extent* extent, int64_t position, uint8_t* to, int64_t size, scratch
) except -1 with gil:
    (<object>extent.fill)(position, memoryview_at(to, size, scratch), scratch.second)


cdef int call_write_back(File* file, int64_t offset) except -1 with gil:
    (<object>file.write_back)(offset)
