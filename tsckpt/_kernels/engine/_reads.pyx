"""Which bytes of one file some copies need, and once those are read, whether they were right.

A copy of a whole payload is one span. So is a part, if only the CRC of the whole is known. Any
other part has a span for each run of the chunks that it touches.

The engine's job of reading spans from files, checksumming them and delivering them.

A segment is one stretch of a file. If all of it is bound for one stretch of an array, it is read
straight into that. Otherwise it is read into the thread's buffer, and its shares are copied out.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memmove, memset

from tsckpt._copy cimport Scatter, copy_bytes, is_slow_for_memcpy
from tsckpt._kernels.arrays._buffer cimport Records
from tsckpt._kernels.encoding._wire cimport bytes_between, bytes_data
from tsckpt._kernels.engine._job cimport Job, NativeFile, Tally
from tsckpt._kernels.engine._plan cimport NO_CRC, Copy

from tsckpt._kernels.encoding._crc32c import combine_chunks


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

        if copy.region is not None:
            scatter = Scatter(copy.out, copy.region.shape, copy.region.ranges)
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


cdef enum:
    LINE_BYTES = 64
    MAX_DETOUR_BYTES = 512 << 10  # that are sure to stay in the CPU's cache


cdef struct Pace:  # `_transfer/copying.py` says what these mean
    int64_t segment_bytes
    int64_t max_gap_bytes
    int64_t alignment
    int64_t min_in_place_bytes
    int64_t in_place_bytes
    int64_t step_bytes


cdef struct Share:  # as much of a span as lies in one segment
    Span* span
    uint32_t* crcs  # the span's
    int64_t offset
    int64_t size
    uint8_t* out


cdef struct Segment:
    PyObject* port
    int64_t start
    int64_t stop
    int64_t alignment
    int64_t step_bytes  # 0 unless it is read in place
    int64_t detour_bytes  # by which each step is read too far on, and is then moved back
    Py_ssize_t first_share
    Py_ssize_t share_count


@cython.final
cdef class Reads(Job):
    """It goes on past damage, which the spans report afterwards."""

    cdef Records segments, shares
    cdef PyObject* port  # of the file that is being added
    cdef Pace pace

    def __cinit__(self):
        self.segments, self.shares = Records(sizeof(Segment)), Records(sizeof(Share))

    def add(self, Spans spans not None, NativeFile port not None, pace):
        """Cuts the spans of one file into segments."""
        cdef Span* span
        cdef Share share
        cdef int64_t stop, shift
        cdef Py_ssize_t i
        self.kept += spans, port
        self.port, self.pace = <PyObject*>port, pace._asdict()
        for i in range(spans.spans.count):
            span = <Span*>spans.spans.data + i
            share = Share(span, <uint32_t*>spans.crcs.data + span.first_crc, span.offset, 0, NULL)
            stop, shift = span.offset + span.size, span.offset - span.position
            if span.out:  # what lies around it is read only to be checked
                self.cut(&share, span.out_start + shift, NULL)
                self.cut(&share, span.out_stop + shift, span.out)
            self.cut(&share, stop, NULL)
        self.segment_count = self.segments.count

    cdef int cut(self, Share* share, int64_t stop, uint8_t* out) except -1:
        """Adds shares from `share.offset` up to `stop`, where it leaves that."""
        cdef bint is_in_place = out and 0 < self.pace.min_in_place_bytes <= stop - share.offset
        cdef bint is_local = (<NativeFile>self.port).descriptor >= 0
        cdef bint is_awkward = is_local and is_slow_for_memcpy(out, share.offset)
        cdef int64_t room
        cdef Segment* segment
        share.out = out
        while share.offset < stop:
            if is_in_place:  # ends with a huge page, so that no two threads fault on the same one
                room = self.pace.in_place_bytes - <size_t>share.out % self.pace.in_place_bytes
            else:
                room = self.pace.segment_bytes - share.offset % self.pace.segment_bytes
            share.size = min(room, stop - share.offset)
            segment = self.segment_for(share, is_in_place)
            segment.stop = max(segment.stop, share.offset + share.size)
            segment.share_count += 1
            if not is_in_place:
                self.buffer_bytes = max(self.buffer_bytes, room_for(segment))
            elif is_awkward and segment.step_bytes <= MAX_DETOUR_BYTES:
                segment.detour_bytes = LINE_BYTES - (<size_t>share.out - share.offset) % LINE_BYTES
            (<Share*>self.shares.add(1))[0] = share[0]
            share.offset += share.size
            share.out += share.size if out else 0
        return 0

    cdef Segment* segment_for(self, Share* share, bint is_in_place) except NULL:
        """The last segment if the share can join it, or else a new one."""
        cdef Segment* segment
        if self.segments.count and not is_in_place:
            segment = <Segment*>self.segments.data + self.segments.count - 1
            if (
                segment.port == self.port
                and not segment.step_bytes
                and segment.start <= share.offset <= segment.stop + self.pace.max_gap_bytes
                and share.offset // self.pace.segment_bytes
                == segment.start // self.pace.segment_bytes
            ):
                return segment
        segment = <Segment*>self.segments.add(1)
        segment.port, segment.alignment = self.port, self.pace.alignment
        segment.start = share.offset - share.offset % self.pace.alignment
        segment.step_bytes = self.pace.step_bytes if is_in_place else 0
        segment.first_share = self.shares.count
        return segment

    cdef int64_t move(self, Py_ssize_t number, uint8_t* buffer, scratch) except -1 nogil:
        cdef Segment* segment = <Segment*>self.segments.data + number
        cdef Share* shares = <Share*>self.shares.data + segment.first_share
        cdef int64_t done = 0, count = 1, room = room_for(segment), progress = 0
        cdef Py_ssize_t i
        if segment.step_bytes:
            return self.read_in_place(segment, shares)
        while count and segment.start + done < segment.stop:
            count = (<NativeFile>segment.port).read_some(
                segment.start + done, buffer + done, room - done, scratch
            )
            done += count
        for i in range(segment.share_count):
            if shares[i].offset + shares[i].size > segment.start + done:
                shares[i].span.is_cut_off = True
            else:
                progress += self.deliver(shares + i, buffer + (shares[i].offset - segment.start))
        return progress

    cdef int64_t read_in_place(self, Segment* segment, Share* share) except -1 nogil:
        """In steps, each of which is checksummed while it is still in the CPU's cache."""
        cdef int64_t done = 0, detour, count
        cdef uint8_t* to
        while done < share.size:
            detour = segment.detour_bytes if share.size - done > segment.detour_bytes else 0
            to, count = share.out + done, min(segment.step_bytes, share.size - done - detour)
            count = (<NativeFile>segment.port).read_some(
                share.offset + done, to + detour, count, <object>share.span.copy
            )
            if not count:
                share.span.is_cut_off = True
                break
            self.check(share, done, to + detour, count)
            if detour:
                memmove(to, to + detour, count)
            done += count
        return done

    cdef int64_t deliver(self, Share* share, const uint8_t* data) noexcept nogil:
        cdef Span* span = share.span
        self.check(share, 0, data, share.size)
        if span.scatter:
            return (<Scatter>span.scatter).put(
                data, span.position + share.offset - span.offset, share.size
            )
        if share.out:
            copy_bytes(share.out, data, share.size)
        return share.size if share.out or span.is_only_checked else 0

    cdef void check(
        self, Share* share, int64_t start, const uint8_t* data, int64_t size
    ) noexcept nogil:
        cdef Span* span = share.span
        cdef Tally tally = Tally(share.crcs, span.chunk_size, span.size)
        if span.chunk_size:
            self.add_up(tally, share.offset + start - span.offset, data, size)


cdef inline int64_t room_for(Segment* segment) noexcept nogil:
    cdef int64_t size = segment.stop - segment.start + segment.alignment - 1
    return size - size % segment.alignment
