"""The engine's job of reading spans from files, checksumming them and delivering them.

A segment is one stretch of a file. If all of it is bound for one stretch of an array, it is read
straight into that. Otherwise it is read into the thread's buffer, and its shares are copied out.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memmove

from tsckpt._copy cimport Scatter, copy_bytes, is_slow_for_memcpy
from tsckpt._kernels._job cimport Job, Tally
from tsckpt._kernels._port cimport Port
from tsckpt._kernels._records cimport Records
from tsckpt._kernels._spans cimport Span, Spans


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

    def add(self, Spans spans not None, Port port not None, pace):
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
        cdef bint is_local = (<Port>self.port).descriptor >= 0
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
            count = (<Port>segment.port).read_some(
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
            count = (<Port>segment.port).read_some(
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
