"""The records of a plan, and the loops that run over all of them.

Compiled because for a small tensor, Python's work would cost far more than moving the bytes.
"""

import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from tsckpt._kernels._buffer cimport View, readable, writable
from tsckpt._kernels._crc32c cimport extend, unmask
from tsckpt._kernels._entry cimport Entry


cdef enum:
    MAX_RANK = 64  # NumPy's limit
    NO_CRC = -1


@cython.final
@cython.no_gc
cdef class Request:
    """A tensor to read: all of it or a selection, into a new array or into `out`."""

    cdef readonly object name, selection, out

    def __init__(self, name, selection=None, out=None):
        self.name, self.selection, self.out = name, selection, out


@cython.final
@cython.no_gc
cdef class Copy:
    """Bytes that go unchanged from a file into all of `out`, or without one, are only checked."""

    cdef readonly object tensor, source, out, detail, chunks
    cdef readonly int64_t offset, size
    cdef int64_t stated_crc

    def __init__(self, tensor, source, int64_t offset, int64_t size, crc, out, detail, chunks):
        self.tensor, self.source, self.offset, self.size = tensor, source, offset, size
        self.stated_crc = NO_CRC if crc is None else crc
        self.out, self.detail, self.chunks = out, detail, chunks

    @property
    def crc(self):
        return None if self.stated_crc == NO_CRC else self.stated_crc

    def __repr__(self):
        place = f"{self.source.path!r} [{self.offset}:{self.offset + self.size}]"
        return f"<Copy of {self.tensor!r} from {place}, CRC {self.crc}>"


def whole_requests(names):
    """A request for all of each tensor."""
    cdef list requests = []
    cdef Request request
    for name in names:
        request = Request.__new__(Request)
        request.name = name
        requests.append(request)
    return requests


@cython.final
cdef class EntryPlanner:
    """Plans the requests for which an entry says all: those for the whole of a plain payload.

    `itemsizes` has a byte for each dtype code, which is 0 if the dtype is not one of numbers.
    """

    cdef dict entries
    cdef list sources, file_sizes
    cdef bytes itemsizes
    cdef object dtype_of
    cdef bint has_crcs

    def __cinit__(
        self,
        dict entries not None,
        list sources not None,
        bint has_crcs,
        bytes itemsizes not None,
        dtype_of,
    ):
        self.entries, self.sources, self.has_crcs = entries, sources, has_crcs
        self.itemsizes, self.dtype_of = itemsizes, dtype_of
        self.file_sizes = [source.size if source.exists else 0 for source in sources]

    def plan(self, list requests not None, list arrays, list copies not None):
        """Adds to `copies` and sets their items of `arrays`, or if that is None, plans only checks.

        Gives the positions of the other requests, which include all that must be refused.
        """
        cdef list others = []
        cdef Request request
        cdef Entry entry
        cdef Copy copy
        cdef Py_ssize_t i, place = 0
        cdef PyObject* name
        cdef PyObject* value
        cdef bint is_whole
        cdef int last_code = 0
        empty, dtype = np.empty, None
        for i in range(len(requests)):
            request = <Request?>requests[i]
            # Requests often come in the entries' own order, and following it beats looking up.
            if PyDict_Next(self.entries, &place, &name, &value) and <object>name is request.name:
                entry = <Entry?>value
            else:
                entry = self.entries.get(request.name)
            out = request.out
            is_whole = entry is not None and request.selection is None
            if not is_whole or not self.is_plain(entry) or not is_one_run(out):
                others.append(i)
                continue
            if arrays is not None:
                if out is None:
                    if entry.dtype != last_code:
                        last_code, dtype = entry.dtype, self.dtype_of(entry.dtype)
                    out = empty(entry.shape, dtype)
                arrays[i] = out
            copy = Copy.__new__(Copy)
            copy.tensor, copy.source, copy.out = request.name, self.sources[entry.shard], out
            copy.offset, copy.size, copy.detail = entry.offset, entry.size, ""
            copy.stated_crc = <int64_t>unmask(entry.masked_crc) if self.has_crcs else NO_CRC
            copies.append(copy)
        return others

    cdef bint is_plain(self, Entry entry) except -1:
        """Whether it is unsliced, has no more to say, and agrees with its shape and its file."""
        cdef int64_t size, dim, file_size
        if len(entry.slices) or len(entry.other_fields) or len(entry.shape) > MAX_RANK:
            return False
        if not 0 <= entry.dtype < len(self.itemsizes) or not 0 <= entry.shard < len(self.sources):
            return False
        size, file_size = <uint8_t>self.itemsizes[entry.dtype], self.file_sizes[entry.shard]
        for dim in entry.shape:
            size = size * dim if 0 < dim and size <= file_size // dim else 0
        return 0 < size == entry.size and 0 <= entry.offset <= file_size - size


cdef inline bint is_one_run(out) except -1:
    return out is None or out.flags.c_contiguous


def batches(list copies not None, int64_t max_size, int64_t segment, int64_t max_gap):
    """Groups copies in the order of their files, as (start, stop, bytes copied, copies).

    A batch's copies begin within one `segment` of a file, and lie at most `max_gap` apart. One of
    more than `max_size` bytes is a batch by itself.
    """
    cdef list found = []
    if are_in_order(copies):
        add_batches(found, copies, max_size, segment, max_gap)
    else:
        for neighbours in by_source(copies):
            add_batches(found, by_offset(neighbours), max_size, segment, max_gap)
    return found


cdef bint are_in_order(list copies) except -1:
    """Whether they all come from one file, front to back."""
    cdef Copy copy, last = None
    for item in copies:
        copy = <Copy?>item
        if last is not None and (copy.source is not last.source or copy.offset < last.offset):
            return False
        last = copy
    return True


cdef by_source(list copies):
    cdef dict groups = {}
    cdef list group = None
    cdef Copy copy
    source = None
    for item in copies:
        copy = <Copy?>item
        if group is None or copy.source is not source:
            source = copy.source
            group = groups.setdefault(source, [])
        group.append(copy)
    return groups.values()


cdef list by_offset(list copies):
    offsets = np.empty(len(copies), np.int64)
    cdef View view = writable(offsets)
    cdef Py_ssize_t i
    for i in range(len(copies)):
        (<int64_t*>view.data)[i] = (<Copy>copies[i]).offset
    view = readable(offsets.argsort(kind="stable"))
    return [copies[(<Py_ssize_t*>view.data)[i]] for i in range(len(copies))]


cdef int add_batches(
    list found, list copies, int64_t max_size, int64_t segment, int64_t max_gap
) except -1:
    cdef Py_ssize_t first = 0, last
    cdef Copy head, copy
    cdef int64_t stop, copied
    if segment <= 0:
        raise ValueError("the segment must be positive")
    while first < len(copies):
        head, last = <Copy>copies[first], first + 1
        stop, copied = head.offset + head.size, head.size
        while last < len(copies) and head.size <= max_size:
            copy = <Copy>copies[last]
            if copy.size > max_size or copy.offset - stop > max_gap:
                break
            if copy.offset // segment != head.offset // segment:
                break
            stop, copied, last = max(stop, copy.offset + copy.size), copied + copy.size, last + 1
        found.append((head.offset, stop, copied, copies[first:last]))
        first = last
    return 0


def unpack(data, int64_t offset, list copies not None, bint verify):
    """Does the copies from `data`, which lay at `offset`. Gives those that fail their CRCs."""
    cdef View source = readable(data)
    cdef Copy copy
    cdef const uint8_t* payload
    cdef bint is_checked
    cdef list failed = []
    for item in copies:
        copy = <Copy?>item
        if copy.offset < offset or not 0 <= copy.size <= source.size - (copy.offset - offset):
            raise ValueError("a copy lies outside the data")
        payload = source.data + (copy.offset - offset)
        is_checked = verify and copy.stated_crc != NO_CRC
        if is_checked and copy.stated_crc != extend(0, payload, copy.size):
            failed.append(copy)
        elif copy.out is not None:
            fill(copy.out, payload, copy.size)
    return failed


cdef int fill(out, const uint8_t* payload, int64_t size) except -1:
    cdef Py_buffer target
    PyObject_GetBuffer(out, &target, PyBUF_WRITABLE)
    cdef bint fits = target.len == size
    if fits:
        memcpy(target.buf, payload, size)
    PyBuffer_Release(&target)
    if not fits:
        raise ValueError("a copy's array is of another size")
    return 0
