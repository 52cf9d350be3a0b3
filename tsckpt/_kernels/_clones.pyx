"""The engine's job of copying arrays within memory."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t

from tsckpt._copy cimport Gather
from tsckpt._kernels._buffer cimport View, writable
from tsckpt._kernels._job cimport Job
from tsckpt._kernels._records cimport Records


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
