"""The engine's read job: reads byte ranges from files, checksums them, and fills arrays.

`Spans` works out which ranges of one file a list of copies needs. `Reads` cuts those spans into
segments, and reads them. Afterwards, `Spans.find_damage` reports any damage.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memmove, memset

from tsckpt._copy cimport Scatter, copy_bytes, is_slow_for_memcpy
from tsckpt._kernels.arrays._buffer cimport Records
from tsckpt._kernels.arrays._floats cimport round_floats
from tsckpt._kernels.encoding._crc32c cimport can_copy_with_crc
from tsckpt._kernels.encoding._wire cimport bytes_between, bytes_data

from tsckpt._kernels.encoding._crc32c import combine_chunks


cdef enum:
    PAGE_BYTES = 4096  # skipping less than this saves nothing
    LINE_BYTES = 64  # a cache line
    MAX_SHIFTED_BYTES = 512 << 10  # a read of up to this size is sure to stay in the CPU's cache


cdef struct Span:  # a contiguous range of a file that one copy needs
    PyObject* copy
    int64_t offset        # in the file
    int64_t position      # in the payload
    int64_t size
    int64_t chunk_size    # 0 if it is not checksummed
    Py_ssize_t first_crc  # an index into `Spans.crcs`
    uint8_t* out          # receives the payload's bytes from `out_start` to `out_stop`
    int64_t out_start
    int64_t out_stop
    PyObject* scatter     # used instead of `out` for a strided selection
    PyObject* chunks      # the expected chunk CRCs, if they are known
    bint is_rounded       # `out` receives those bytes as bfloat16, and so is half their size
    bint is_only_checked
    bint is_cut_off       # set if the file ended too early


cdef struct Fragment:  # the part of a span that lies in one segment
    Span* span
    uint32_t* crcs  # the span's first computed CRC
    int64_t offset
    int64_t size
    uint8_t* out


cdef struct Segment:  # a contiguous range of a file that one thread reads
    PyObject* file
    int64_t start
    int64_t stop
    int64_t alignment
    int64_t step_bytes   # the size of each read; 0 unless it is read in place
    int64_t shift_bytes  # see `read_in_place`
    bint is_streamed     # see `read_in_place`
    Py_ssize_t first_fragment
    Py_ssize_t fragment_count


cdef struct ReadPolicy:  # mirrors `_ReadPolicy` in `_transfer/copying.py`
    int64_t segment_bytes
    int64_t max_gap_bytes
    int64_t alignment
    int64_t min_in_place_bytes
    int64_t in_place_bytes
    int64_t step_bytes
    int64_t streamed_step_bytes


@cython.final
cdef class Spans:
    """The ranges of one file that some copies need, and the CRCs computed while reading them.

    A copy of a whole payload is one span. A partial copy also reads the whole payload if that is
    the only way to verify it, and then records CRCs for chunks of `chunk_size`, for next time. Once
    chunk CRCs are known, a partial copy has a span for each group of adjacent chunks it touches.
    """

    cdef Records spans, crcs
    cdef list keep_alive
    cdef readonly int64_t size  # the bytes to read
    cdef readonly int64_t wanted_size  # the same, without bytes that are read only as neighbours

    def __cinit__(self, list copies not None, bint verify, int64_t chunk_size):
        if chunk_size <= 0:
            raise ValueError("sizes must be positive")
        self.spans, self.crcs = Records(sizeof(Span)), Records(sizeof(uint32_t))
        self.keep_alive = list(copies)
        for copy in copies:
            self.add_copy(<Copy?>copy, verify, chunk_size)

    cdef int add_copy(self, Copy copy, bint verify, int64_t chunk_size) except -1:
        """Add the spans that one copy needs."""
        cdef Scatter scatter = None
        cdef int64_t unit, wanted_size = copy.size, stop = 0
        cdef Span span
        memset(&span, 0, sizeof(Span))
        span.copy, span.is_only_checked = <PyObject*>copy, copy.out is None
        if verify and copy.expected_crc != NO_CRC:
            span.chunk_size = max(copy.size, 1) if copy.stored is None else chunk_size
            chunks = None if copy.stored is None else copy.stored.chunks
            if chunks is not None:
                span.chunk_size, packed = chunks
                if span.chunk_size <= 0 or len(packed) != 4 * count_chunks(span, copy.size):
                    raise ValueError("the chunk CRCs do not fit their range")
                self.keep_alive.append(packed)
                span.chunks = <PyObject*>packed

        if copy.region is not None:
            scatter = Scatter(copy.out, copy.region.shape, copy.region.ranges)
            self.keep_alive.append(scatter)
            if scatter.position_of(scatter.loops.size - 1) >= copy.size:
                raise ValueError("a copy's window lies outside its bytes")
            wanted_size = scatter.loops.size
            if scatter.loops.rank:
                span.scatter = <PyObject*>scatter
            else:
                span.out, span.out_start = scatter.target.data, scatter.first
                span.out_stop = scatter.first + scatter.loops.size
        elif copy.rounds:
            wanted_size, span.is_rounded = 2 * copy.out.nbytes, True
            span.out, span.out_start = address_of(copy.out, copy.out.nbytes), copy.rounded_start
            span.out_stop = span.out_start + wanted_size
            if span.out_start < 0 or span.out_stop > copy.size or wanted_size % 4:
                raise ValueError("a copy's window lies outside its bytes")
        elif copy.out is not None:
            span.out, span.out_stop = address_of(copy.out, copy.size), copy.size

        self.wanted_size += wanted_size
        unit = span.chunk_size or 1
        if wanted_size == copy.size or (unit > 1 and not span.chunks):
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
        """Add a span like `span` for the bytes start:stop of its payload."""
        span.offset, span.position = (<Copy>span.copy).offset + start, start
        span.size, span.first_crc = min(stop, (<Copy>span.copy).size) - start, self.crcs.count
        self.crcs.add(count_chunks(span, span.size))
        (<Span*>self.spans.add(1))[0] = span
        self.size += span.size
        return 0

    def sample_offsets(self, int count):
        """Return `count` file offsets, spread evenly over the spans."""
        cdef Span* span = <Span*>self.spans.data
        cdef int64_t wanted, before = 0
        offsets = []
        for i in range(count if self.size else 0):
            wanted = self.size // count * i + self.size // (2 * count)
            while wanted >= before + span.size:
                before, span = before + span.size, span + 1
            offsets.append(span.offset + wanted - before)
        return offsets

    def find_damage(self):
        """Return (copy, is truncated, start, size) for each damaged span, once all are read.

        `start` is relative to the payload. An intact `ByteRange` that had no chunk CRCs is given
        the ones that were computed.
        """
        cdef Span* span
        cdef const uint32_t* crcs
        cdef int64_t wrong
        cdef Py_ssize_t i
        damaged = []
        for i in range(self.spans.count):
            span = <Span*>self.spans.data + i
            crcs = <uint32_t*>self.crcs.data + span.first_crc
            if span.is_cut_off:
                damaged.append((<Copy>span.copy, True, span.position, span.size))
            elif span.chunks:
                wrong = first_wrong_chunk(span, crcs)
                if wrong >= 0:
                    size = min(span.chunk_size, span.size - wrong)
                    damaged.append((<Copy>span.copy, False, span.position + wrong, size))
            elif span.chunk_size and not verify_and_record(span, crcs):
                damaged.append((<Copy>span.copy, False, 0, span.size))
        return damaged


@cython.final
cdef class Reads(Job):
    """A job that reads spans. It continues past damage, which the `Spans` report afterwards.

    A segment that goes entirely to one contiguous part of an array is read straight into the array
    ("in place"). Any other is read into the thread's buffer, and its fragments are copied out.
    """

    cdef Records segments, fragments
    cdef PyObject* file  # the file that `add` is working on
    cdef ReadPolicy policy

    def __cinit__(self):
        self.segments, self.fragments = Records(sizeof(Segment)), Records(sizeof(Fragment))

    def add(self, Spans spans not None, NativeFile file not None, policy):
        """Cut the spans of one file into segments, as `policy` directs."""
        cdef Span* span
        cdef Fragment fragment
        cdef uint32_t* crcs = <uint32_t*>spans.crcs.data
        cdef int64_t stop, base
        cdef Py_ssize_t i
        self.keep_alive += spans, file
        self.file, self.policy = <PyObject*>file, policy._asdict()
        for i in range(spans.spans.count):
            span = <Span*>spans.spans.data + i
            fragment = Fragment(span, crcs + span.first_crc, span.offset, 0, NULL)
            stop, base = span.offset + span.size, span.offset - span.position
            if span.out:  # the bytes before and after are read only to be checksummed
                self.add_fragments(&fragment, span.out_start + base, NULL)
                self.add_fragments(&fragment, span.out_stop + base, span.out)
            self.add_fragments(&fragment, stop, NULL)
        self.segment_count = self.segments.count

    cdef int add_fragments(self, Fragment* fragment, int64_t stop, uint8_t* out) except -1:
        """Add fragments from `fragment.offset` to `stop`, and advance `fragment.offset` to `stop`.

        Their bytes go to `out`, unless that is NULL.
        """
        cdef bint is_rounded = out and fragment.span.is_rounded
        cdef bint is_large = 0 < self.policy.min_in_place_bytes <= stop - fragment.offset
        cdef bint is_in_place = out and is_large and not is_rounded
        cdef bint is_local = (<NativeFile>self.file).descriptor >= 0
        cdef bint is_slow = is_local and is_slow_for_memcpy(out, fragment.offset)
        cdef bint is_streamed = (
            self.policy.streamed_step_bytes and fragment.span.chunk_size and can_copy_with_crc()
        )
        cdef int64_t room, skew
        cdef Segment* segment
        fragment.out = out
        while fragment.offset < stop:
            if is_in_place:  # end at a huge page, so that no two threads fault on the same one
                room = self.policy.in_place_bytes
                room -= <size_t>fragment.out % room
            else:
                room = self.policy.segment_bytes - fragment.offset % self.policy.segment_bytes
            if is_rounded:  # so that no value is split, even in a file that does not align them
                room = round_up(room, 4)
            fragment.size = min(room, stop - fragment.offset)
            segment = self.segment_for(fragment, is_in_place)
            segment.stop = max(segment.stop, fragment.offset + fragment.size)
            segment.fragment_count += 1
            if not is_in_place:
                self.buffer_bytes = max(self.buffer_bytes, buffer_size_for(segment))
            elif is_streamed:
                segment.is_streamed, segment.step_bytes = True, self.policy.streamed_step_bytes
                self.buffer_bytes = max(self.buffer_bytes, segment.step_bytes)
            elif is_slow and segment.step_bytes <= MAX_SHIFTED_BYTES:
                skew = (<size_t>fragment.out - fragment.offset) % LINE_BYTES
                segment.shift_bytes = LINE_BYTES - skew
            (<Fragment*>self.fragments.add(1))[0] = fragment[0]
            fragment.offset += fragment.size
            if out:
                fragment.out += fragment.size // 2 if is_rounded else fragment.size
        return 0

    cdef Segment* segment_for(self, Fragment* fragment, bint is_in_place) except NULL:
        """Return the last segment if the fragment can join it, or else a new one."""
        cdef Segment* segment
        if self.segments.count and not is_in_place:
            segment = <Segment*>self.segments.data + self.segments.count - 1
            if (
                segment.file == self.file
                and not segment.step_bytes
                and segment.start <= fragment.offset <= segment.stop + self.policy.max_gap_bytes
                and fragment.offset // self.policy.segment_bytes
                == segment.start // self.policy.segment_bytes
            ):
                return segment
        segment = <Segment*>self.segments.add(1)
        segment.file, segment.alignment = self.file, self.policy.alignment
        segment.start = fragment.offset - fragment.offset % self.policy.alignment
        segment.step_bytes = self.policy.step_bytes if is_in_place else 0
        segment.first_fragment = self.fragments.count
        return segment

    cdef int64_t run_segment(self, Py_ssize_t number, uint8_t* buffer, scratch) except -1 nogil:
        cdef Segment* segment = <Segment*>self.segments.data + number
        cdef Fragment* fragment = <Fragment*>self.fragments.data + segment.first_fragment
        cdef int64_t done = 0, count = 1, room = buffer_size_for(segment), progress = 0
        if segment.step_bytes:
            return self.read_in_place(segment, fragment, buffer, scratch)
        while count and segment.start + done < segment.stop:
            count = (<NativeFile>segment.file).read_some(
                segment.start + done, buffer + done, room - done, scratch
            )
            done += count
        for _ in range(segment.fragment_count):
            if fragment.offset + fragment.size > segment.start + done:
                fragment.span.is_cut_off = True
            else:
                progress += self.deliver(fragment, buffer + (fragment.offset - segment.start))
            fragment += 1
        return progress

    cdef int64_t read_in_place(
        self, Segment* segment, Fragment* fragment, uint8_t* buffer, scratch
    ) except -1 nogil:
        """Read a fragment into its array, and return the bytes read.

        It reads in steps, and checksums each while it is still in the CPU's cache. If the array's
        alignment would slow the kernel's copy (see `bytes.h`), each step is read `shift_bytes`
        further on and then moved back.

        With `is_streamed`, each step is read into `buffer`. One pass then checksums it and writes
        it to the array with non-temporal stores.
        """
        cdef int64_t done = 0, shift, count
        cdef uint8_t* to
        cdef uint8_t* data
        cdef void* owner = <void*>scratch if segment.is_streamed else <void*>fragment.span.copy
        while done < fragment.size:
            shift = segment.shift_bytes if fragment.size - done > segment.shift_bytes else 0
            to, count = fragment.out + done, min(segment.step_bytes, fragment.size - done - shift)
            data = buffer if segment.is_streamed else to + shift
            count = (<NativeFile>segment.file).read_some(
                fragment.offset + done, data, count, <object>owner
            )
            if not count:
                fragment.span.is_cut_off = True
                break
            self.checksum(fragment, done, data, count, to if segment.is_streamed else NULL)
            if shift:
                memmove(to, data, count)
            done += count
        return done

    cdef int64_t deliver(self, Fragment* fragment, const uint8_t* data) noexcept nogil:
        """Checksum a buffered fragment, copy it to its array, and return the progress made."""
        cdef Span* span = fragment.span
        self.checksum(fragment, 0, data, fragment.size, NULL)
        if span.scatter:
            return (<Scatter>span.scatter).put(
                data, span.position + fragment.offset - span.offset, fragment.size
            )
        if fragment.out and span.is_rounded:
            if not round_floats(data, fragment.out, fragment.size // 4):
                (<Copy>span.copy).is_not_finite = True
        elif fragment.out:
            copy_bytes(fragment.out, data, fragment.size)
        return fragment.size if fragment.out or span.is_only_checked else 0

    cdef void checksum(
        self, Fragment* fragment, int64_t start, const uint8_t* data, int64_t size, uint8_t* to
    ) noexcept nogil:
        """Checksum `size` bytes, from `start` within the fragment, if its span is verified.

        For `to`, see `update_crcs`.
        """
        cdef Span* span = fragment.span
        cdef CrcState crc_state = CrcState(fragment.crcs, span.chunk_size, span.size)
        if span.chunk_size:
            self.update_crcs(crc_state, fragment.offset + start - span.offset, data, size, to)


cdef int64_t first_wrong_chunk(Span* span, const uint32_t* crcs) except -2:
    """Return the offset in the span of the first chunk with a wrong CRC, or -1."""
    cdef uint8_t* expected = bytes_data(<object>span.chunks) + span.position // span.chunk_size * 4
    cdef int64_t i
    for i in range(count_chunks(span[0], span.size)):
        if memcmp(crcs + i, expected + 4 * i, 4):
            return i * span.chunk_size
    return -1


cdef bint verify_and_record(Span* span, const uint32_t* crcs) except -1:
    """Return whether the chunk CRCs combine into the payload's CRC. If they do, record them."""
    cdef Copy copy = <Copy>span.copy
    if copy.stored is None:
        return crcs[0] == copy.expected_crc
    packed = bytes_between(<uint8_t*>crcs, <uint8_t*>(crcs + count_chunks(span[0], span.size)))
    if combine_chunks(packed, span.chunk_size, span.size) != copy.expected_crc:
        return False
    copy.stored.set_chunk_crcs(span.chunk_size, packed)
    return True


cdef uint8_t* address_of(array, int64_t size) except? NULL:
    """Return the address of a `size`-byte array, which is valid while the array is alive."""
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


cdef inline int64_t buffer_size_for(Segment* segment) noexcept nogil:
    """Return the buffer size that a segment needs: its length, rounded up to its alignment."""
    cdef int64_t size = segment.stop - segment.start + segment.alignment - 1
    return size - size % segment.alignment
