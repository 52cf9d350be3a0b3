"""Which bytes of one file some copies need, and once those are read, whether they were right.

A copy of a whole payload is one span. So is a part, if only the CRC of the whole is known. Any
other part has a span for each run of the chunks that it touches.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memset

from tsckpt._copy cimport Scatter
from tsckpt._kernels._records cimport Records
from tsckpt._kernels._plan cimport NO_CRC, Copy
from tsckpt._kernels._wire cimport bytes_between, bytes_data

from tsckpt._kernels._crc32c import combine_chunks


cdef enum:
    PAGE_BYTES = 4096  # skipping less than this saves nothing


@cython.final
cdef class Spans:
    """A byte range whose chunk CRCs are not known learns them, for chunks of `chunk_size`."""

    def __cinit__(self, list copies not None, bint verify, int64_t chunk_size):
        if chunk_size <= 0:
            raise ValueError("sizes must be positive")
        self.spans, self.crcs = Records(sizeof(Span)), Records(sizeof(uint32_t))
        self.kept = list(copies)
        for copy in copies:
            self.add_copy(<Copy?>copy, verify, chunk_size)

    cdef int add_copy(self, Copy copy, bint verify, int64_t chunk_size) except -1:
        cdef Scatter scatter = None
        cdef int64_t unit, stop = 0
        cdef Span span
        memset(&span, 0, sizeof(Span))
        span.copy, span.is_only_checked = <PyObject*>copy, copy.out is None
        if verify and copy.stated_crc != NO_CRC:
            span.chunk_size = max(copy.size, 1) if copy.stored is None else chunk_size
            chunks = None if copy.stored is None else copy.stored.chunks
            if chunks is not None:
                span.chunk_size, packed = chunks
                if span.chunk_size <= 0 or len(packed) != 4 * count_chunks(span, copy.size):
                    raise ValueError("the chunk CRCs do not fit their range")
                self.kept.append(packed)
                span.chunks = <PyObject*>packed

        if copy.window is not None:
            scatter = Scatter(copy.out, copy.window.shape, copy.window.ranges)
            self.kept.append(scatter)
            if scatter.position_of(scatter.loops.size - 1) >= copy.size:
                raise ValueError("a copy's window lies outside its bytes")
            if scatter.loops.rank:
                span.scatter = <PyObject*>scatter
            else:
                span.out, span.out_start = scatter.target.data, scatter.first
                span.out_stop = scatter.first + scatter.loops.size
        elif copy.out is not None:
            span.out, span.out_stop = address_of(copy.out, copy.size), copy.size

        self.wanted_size += copy.size if scatter is None else scatter.loops.size
        unit = span.chunk_size or 1
        if scatter is None or scatter.loops.size == copy.size or (unit > 1 and not span.chunks):
            return self.add(span, 0, copy.size)
        if span.out:
            return self.add(span, round_down(span.out_start, unit), round_up(span.out_stop, unit))
        while True:
            wanted = scatter.next_span(stop, span.chunk_size or PAGE_BYTES, copy.size)
            if wanted is None:
                return 0
            stop = round_up(wanted[1], unit)
            self.add(span, round_down(wanted[0], unit), stop)

    cdef int add(self, Span span, int64_t start, int64_t stop) except -1:
        span.offset, span.position = (<Copy>span.copy).offset + start, start
        span.size, span.first_crc = min(stop, (<Copy>span.copy).size) - start, self.crcs.count
        self.crcs.add(count_chunks(span, span.size))
        (<Span*>self.spans.add(1))[0] = span
        self.size += span.size
        return 0

    def samples(self, int count):
        """The offsets in the file of that many bytes, spread evenly over the spans."""
        cdef Span* span = <Span*>self.spans.data
        cdef int64_t wanted, before = 0
        offsets = []
        for i in range(count if self.size else 0):
            wanted = self.size // count * i + self.size // (2 * count)
            while wanted >= before + span.size:
                before, span = before + span.size, span + 1
            offsets.append(span.offset + wanted - before)
        return offsets

    def judge(self):
        """Gives (copy, whether it is cut off, start, size) for each span that is at fault.

        The start is within the payload. A sound range that had no chunk CRCs is given them.
        """
        cdef Span* span
        cdef const uint32_t* crcs
        cdef int64_t wrong
        cdef Py_ssize_t i
        faults = []
        for i in range(self.spans.count):
            span = <Span*>self.spans.data + i
            crcs = <uint32_t*>self.crcs.data + span.first_crc
            if span.is_cut_off:
                faults.append((<Copy>span.copy, True, span.position, span.size))
            elif span.chunks:
                wrong = first_wrong_chunk(span, crcs)
                if wrong >= 0:
                    size = min(span.chunk_size, span.size - wrong)
                    faults.append((<Copy>span.copy, False, span.position + wrong, size))
            elif span.chunk_size and not adds_up(span, crcs):
                faults.append((<Copy>span.copy, False, 0, span.size))
        return faults


cdef int64_t first_wrong_chunk(Span* span, const uint32_t* crcs) except -2:
    """Where it starts within the span, or -1."""
    cdef uint8_t* expected = bytes_data(<object>span.chunks) + span.position // span.chunk_size * 4
    cdef int64_t i
    for i in range(count_chunks(span[0], span.size)):
        if memcmp(crcs + i, expected + 4 * i, 4):
            return i * span.chunk_size
    return -1


cdef bint adds_up(Span* span, const uint32_t* crcs) except -1:
    cdef Copy copy = <Copy>span.copy
    if copy.stored is None:
        return crcs[0] == copy.stated_crc
    packed = bytes_between(<uint8_t*>crcs, <uint8_t*>(crcs + count_chunks(span[0], span.size)))
    if combine_chunks(packed, span.chunk_size, span.size) != copy.stated_crc:
        return False
    copy.stored.learn(span.chunk_size, packed)
    return True


cdef uint8_t* address_of(array, int64_t size) except? NULL:
    """An array's memory stays in place for as long as the array is referred to."""
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_WRITABLE)
    cdef uint8_t* data = <uint8_t*>buffer.buf
    cdef bint fits = buffer.len == size
    PyBuffer_Release(&buffer)
    if not fits:
        raise ValueError("a copy's array is of another size")
    return data


cdef inline int64_t count_chunks(Span span, int64_t size) noexcept:
    return (size + span.chunk_size - 1) // span.chunk_size if span.chunk_size else 0


cdef inline int64_t round_down(int64_t position, int64_t unit) noexcept:
    return position - position % unit


cdef inline int64_t round_up(int64_t position, int64_t unit) noexcept:
    return round_down(position + unit - 1, unit)
