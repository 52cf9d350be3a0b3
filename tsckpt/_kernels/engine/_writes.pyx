"""The engine's job of appending streams to files.

A segment is one stretch of a file, whichever streams lie in it. A thread copies it into its buffer,
checksums the copy and writes the copy. So what is written matches its CRC even if an array changes
meanwhile, and is aligned as direct I/O needs.

The engine's job of copying arrays within memory.
"""

cimport cython
from cpython.buffer cimport PyBuffer_IsContiguous
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t

from tsckpt._copy cimport Gather
from tsckpt._kernels.arrays._buffer cimport Records, View, writable
from tsckpt._kernels.engine._job cimport Job, NativeFile, Tally, memory_at


cdef enum:
    DIRECT_ALIGNMENT = 64 << 10  # the largest page, so that none is written both ways
    STEP_BYTES = 64 << 10  # are checksummed as soon as they are copied


cdef struct Run:  # one stream, where it is to lie in the file
    int64_t offset
    int64_t array_bytes
    Tally tally
    PyObject* gather  # of its array, or NULL
    bint is_contiguous
    PyObject* fill  # or else its function


cdef struct File:
    PyObject* port
    PyObject* direct_port  # or NULL
    PyObject* write_back  # or NULL
    int64_t write_back_bytes
    int64_t start
    int64_t stop
    Py_ssize_t first_run
    Py_ssize_t run_count


@cython.final
cdef class Writes(Job):
    """Its files take turns, since the system lets only one thread at a time write to each."""

    cdef Records files, runs
    cdef int64_t segment_bytes, chunk_size
    cdef Py_ssize_t turns

    def __cinit__(self, int64_t segment_bytes, int64_t chunk_size):
        if segment_bytes <= 0 or segment_bytes % DIRECT_ALIGNMENT or chunk_size <= 0:
            raise ValueError("the segments or chunks are of an unusable size")
        self.files, self.runs = Records(sizeof(File)), Records(sizeof(Run))
        self.segment_bytes, self.chunk_size = segment_bytes, chunk_size

    def add(
        self,
        list parts not None,
        int64_t offset,
        NativeFile port not None,
        NativeFile direct_port,
        write_back,
        int64_t write_back_bytes,
    ):
        """Adds what goes at `offset` in one file: streams, each with zeros for its CRCs or None.

        `write_back` is given each multiple of `write_back_bytes` that a write reaches.
        """
        cdef File file = File(
            <PyObject*>port, NULL, NULL, write_back_bytes, offset, offset, self.runs.count, 0
        )
        if direct_port is not None:
            file.direct_port = <PyObject*>direct_port
        if write_back is not None and write_back_bytes > 0:
            file.write_back = <PyObject*>write_back
        self.kept += port, direct_port, write_back
        for stream, crcs in parts:
            file.stop += self.add_run(stream, crcs, file.stop)
            file.run_count += 1
        (<File*>self.files.add(1))[0] = file
        turns = (file.stop - 1) // self.segment_bytes + 1 - self.first_segment(&file)
        self.turns = max(self.turns, turns)
        self.segment_count = self.turns * self.files.count
        self.buffer_bytes = max(
            self.buffer_bytes, min(self.segment_bytes, file.stop - offset + DIRECT_ALIGNMENT)
        )

    cdef int64_t add_run(self, stream, crcs, int64_t offset) except -1:
        cdef Run run = Run(
            offset, stream.array_bytes, Tally(NULL, self.chunk_size, stream.size), NULL, False, NULL
        )
        cdef Gather gather
        cdef View view
        content = stream.content
        if callable(content):
            run.fill = <PyObject*>content
        else:
            content = gather = Gather(content)
            if gather.loops.size != run.tally.size:
                raise ValueError("a stream's array is of another size")
            run.gather = <PyObject*>gather
            run.is_contiguous = PyBuffer_IsContiguous(&gather.source.buffer, b"C")
        self.kept.append(content)
        if crcs is not None:
            view = writable(crcs)
            if view.size // 4 * self.chunk_size < run.tally.size:
                raise ValueError("there is too little room for a stream's CRCs")
            run.tally.crcs = <uint32_t*>view.data
            self.kept.append(view)
        (<Run*>self.runs.add(1))[0] = run
        return run.tally.size

    cdef inline int64_t first_segment(self, File* file) noexcept nogil:
        return file.start // self.segment_bytes

    cdef int64_t move(self, Py_ssize_t number, uint8_t* buffer, scratch) except -1 nogil:
        cdef File* file = <File*>self.files.data + number % self.files.count
        cdef int64_t segment = self.first_segment(file) + number // self.files.count
        cdef int64_t start = max(segment * self.segment_bytes, file.start)
        cdef int64_t stop = min((segment + 1) * self.segment_bytes, file.stop)
        cdef int64_t at = start, count, progress = 0
        cdef uint8_t* data = buffer + start % DIRECT_ALIGNMENT
        cdef Run* run
        if start >= stop:
            return 0
        run = find_run(<Run*>self.runs.data + file.first_run, file.run_count, start)
        if needs_no_copy(file, run, stop):
            data = (<Gather>run.gather).source.data + (start - run.offset)
            self.write(file, start, stop, data, <object>run.gather)
            return progress_until(run, stop) - progress_until(run, start)
        while at < stop:
            count = min(run.offset + run.tally.size, stop) - at
            self.copy(run, at - run.offset, data + (at - start), count, scratch)
            progress += progress_until(run, at + count) - progress_until(run, at)
            at, run = at + count, run + 1
        self.write(file, start, stop, data, scratch)
        return progress

    cdef int copy(
        self, Run* run, int64_t position, uint8_t* to, int64_t size, scratch
    ) except -1 nogil:
        cdef int64_t count
        while size:
            count = min(size, STEP_BYTES - position % STEP_BYTES) if run.is_contiguous else size
            if run.gather:
                (<Gather>run.gather).take(to, position, count)
            else:
                call_fill(run, position, to, count, scratch)
            self.add_up(run.tally, position, to, count)
            position, to, size = position + count, to + count, size - count
        return 0

    cdef int write(
        self, File* file, int64_t start, int64_t stop, const uint8_t* data, owner
    ) except -1 nogil:
        """Direct I/O takes only whole pages, so any before and after those go the usual way."""
        cdef int64_t first = stop, last = stop
        if file.direct_port:
            first = min((start + DIRECT_ALIGNMENT - 1) // DIRECT_ALIGNMENT * DIRECT_ALIGNMENT, stop)
            last = max(stop - stop % DIRECT_ALIGNMENT, first)
            (<NativeFile>file.direct_port).write(first, data + (first - start), last - first, owner)
        (<NativeFile>file.port).write(start, data, first - start, owner)
        (<NativeFile>file.port).write(last, data + (last - start), stop - last, owner)
        if file.write_back and stop // file.write_back_bytes > start // file.write_back_bytes:
            call_write_back(file, stop - stop % file.write_back_bytes)
        return 0


cdef Run* find_run(Run* runs, Py_ssize_t count, int64_t offset) noexcept nogil:
    """The last that starts at or before the offset."""
    cdef Py_ssize_t half
    while count > 1:
        half = count // 2
        if runs[half].offset <= offset:
            runs, count = runs + half, count - half
        else:
            count = half
    return runs


cdef inline bint needs_no_copy(File* file, Run* run, int64_t stop) noexcept nogil:
    return (
        run.is_contiguous
        and stop <= run.offset + run.tally.size
        and not run.tally.crcs
        and not file.direct_port
    )


cdef inline int64_t progress_until(Run* run, int64_t offset) noexcept nogil:
    return <int64_t>(run.array_bytes * (<double>(offset - run.offset) / max(run.tally.size, 1)))


cdef int call_fill(
    Run* run, int64_t position, uint8_t* to, int64_t size, scratch
) except -1 with gil:
    (<object>run.fill)(position, memory_at(to, size, scratch), scratch.second)


cdef int call_write_back(File* file, int64_t offset) except -1 with gil:
    (<object>file.write_back)(offset)


cdef extern from "bytes.h" nogil:
    void bytes_stream(uint8_t* to, const uint8_t* source, size_t size)


cdef enum:
    SEGMENT_BYTES = 4 << 20


cdef struct Segment:
    PyObject* source
    uint8_t* target
    int64_t start
    int64_t size


@cython.final
cdef class Clones(Job):
    """A segment is a stretch of one array."""

    cdef Records segments

    def __cinit__(self):
        self.segments = Records(sizeof(Segment))

    def add(self, target, source):
        """`target` is C-contiguous, and takes the bytes of `source` in C order."""
        cdef View view = writable(target)
        cdef Gather gather = Gather(source)
        cdef int64_t start = 0, size
        if view.size != gather.loops.size:
            raise ValueError("the arrays differ in size")
        self.kept += view, gather
        while start < view.size:
            size = min(view.size - start, <int64_t>SEGMENT_BYTES)
            (<Segment*>self.segments.add(1))[0] = Segment(<PyObject*>gather, view.data, start, size)
            start += size
        self.segment_count = self.segments.count

    cdef int64_t move(self, Py_ssize_t number, uint8_t* buffer, scratch) except -1 nogil:
        cdef Segment* segment = <Segment*>self.segments.data + number
        cdef uint8_t* to = segment.target + segment.start
        if (<Gather>segment.source).loops.rank:
            (<Gather>segment.source).take(to, segment.start, segment.size)
        else:
            bytes_stream(to, (<Gather>segment.source).source.data + segment.start, segment.size)
        return segment.size
