"""The records of a read plan, and the loops that run once per tensor to build and sort them.

Compiled because for a small tensor, Python's overhead would cost far more than moving the bytes.
"""

from numpy import empty

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t

from tsckpt._kernels.arrays._buffer cimport View, readable, writable
from tsckpt._kernels.encoding._crc32c cimport unmask
from tsckpt._kernels.encoding._index cimport Entry


cdef enum:
    MAX_RANK = 64  # NumPy's limit


@cython.final
@cython.no_gc
cdef class Request:
    """A request to read a tensor, or a selection of it, into `out` or into a new array."""

    cdef readonly object name, selection, out

    def __init__(self, name, selection=None, out=None):
        self.name, self.selection, self.out = name, selection, out


@cython.final
@cython.no_gc
cdef class Copy:
    """A byte range to copy from a file into `out`, undecoded. With no `out`, it is only checked."""

    def __init__(self, stored, region, int swap_unit):
        self.tensor, self.source, self.stored = stored.subject.tensor, stored.source, stored
        self.offset, self.size, self.swap_unit = stored.offset, stored.size, swap_unit
        self.expected_crc = NO_CRC if stored.crc is None else stored.crc
        if region is not None:
            self.out = region.out
            self.region = None if region.is_whole and is_contiguous_or_none(self.out) else region

    def round_from(self, int64_t first):
        """Fill all of `out` with the float32 values from index `first` on, rounded to bfloat16.

        That saves a second pass through memory. Check `is_not_finite` afterwards.
        """
        self.rounds, self.rounded_start, self.region = True, 4 * first, None

    @property
    def crc(self):
        return None if self.expected_crc == NO_CRC else self.expected_crc

    def __repr__(self):
        location = f"{self.source.path!r} [{self.offset}:{self.offset + self.size}]"
        return f"<Copy of {self.tensor!r} from {location}, CRC {self.crc}>"


def whole_requests(names):
    """Return a request for the whole of each named tensor."""
    cdef list requests = []
    cdef Request request
    for name in names:
        request = Request.__new__(Request)
        request.name = name
        requests.append(request)
    return requests


def small_sizes(dict entries not None, names, bytes itemsizes not None, int64_t limit):
    """Return the byte size, by name, of each named numeric tensor that is smaller than `limit`.

    `itemsizes` is as for `EntryPlanner`.
    """
    cdef dict sizes = {}
    cdef Entry entry
    cdef int64_t size, dim
    for name in names:
        entry = <Entry?>entries[name]
        size = <uint8_t>itemsizes[entry.dtype] if 0 <= entry.dtype < len(itemsizes) else 0
        if size:
            for dim in entry.shape:
                size = min(size * min(dim, limit), limit)
            if size < limit:
                sizes[name] = size
    return sizes


@cython.final
cdef class EntryPlanner:
    """The fast path of planning: turns requests for whole, plainly stored tensors into copies.

    `itemsizes` holds the item size for each dtype code, or 0 if the dtype is not numeric.
    `dtype_of` maps a code to its NumPy dtype.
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
        self.file_sizes = [None] * len(sources)  # until needed, as a source may be opened lazily

    def plan(self, list requests not None, list arrays, list copies not None):
        """Append a `Copy` to `copies` for each simple request, and return the others' indices.

        Sets `arrays[i]` to the destination of request `i`. If `arrays` is None, nothing is
        allocated, and the copies only verify. Every invalid request is among those returned.
        """
        cdef list others = []
        cdef Request request
        cdef Entry entry
        cdef Copy copy
        cdef Py_ssize_t i, cursor = 0
        cdef PyObject* name
        cdef PyObject* value
        cdef bint is_whole
        cdef int last_code = 0
        dtype = None
        for i in range(len(requests)):
            request = <Request?>requests[i]
            # Requests often come in index order, and stepping through the dict beats a lookup.
            if PyDict_Next(self.entries, &cursor, &name, &value) and <object>name is request.name:
                entry = <Entry?>value
            else:
                entry = self.entries.get(request.name)
            out = request.out
            is_whole = entry is not None and request.selection is None
            if not is_whole or not self.is_plain(entry) or not is_contiguous_or_none(out):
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
            copy.offset, copy.size = entry.offset, entry.size
            copy.expected_crc = <int64_t>unmask(entry.masked_crc) if self.has_crcs else NO_CRC
            copies.append(copy)
        return others

    cdef bint is_plain(self, Entry entry) except -1:
        """Return whether an entry is numeric, unsliced, without extra fields, and fits its file.

        Its size must also match its shape, and not be 0.
        """
        cdef int64_t size, dim, file_size
        if len(entry.slices) or len(entry.other_fields) or len(entry.shape) > MAX_RANK:
            return False
        if not 0 <= entry.dtype < len(self.itemsizes) or not 0 <= entry.shard < len(self.sources):
            return False
        if self.file_sizes[entry.shard] is None:
            source = self.sources[entry.shard]
            self.file_sizes[entry.shard] = source.size if source.exists else 0
        size, file_size = <uint8_t>self.itemsizes[entry.dtype], self.file_sizes[entry.shard]
        for dim in entry.shape:
            size = size * dim if 0 < dim and size <= file_size // dim else 0
        return 0 < size == entry.size and 0 <= entry.offset <= file_size - size


cdef inline bint is_contiguous_or_none(out) except -1:
    return out is None or out.flags.c_contiguous


def copies_to_swap(list copies not None):
    """Return the copies whose bytes must be swapped after they are read."""
    return [copy for copy in copies if (<Copy?>copy).swap_unit > 1]


def group_by_file(list copies not None):
    """Group the copies by source file, and sort each group by offset."""
    if are_in_order(copies):
        return [copies] if copies else []
    return [sort_by_offset(group) for group in group_by_source(copies)]


cdef bint are_in_order(list copies) except -1:
    """Return whether the copies all read one file, in ascending order of offset."""
    cdef Copy copy, last = None
    for item in copies:
        copy = <Copy?>item
        if last is not None and (copy.source is not last.source or copy.offset < last.offset):
            return False
        last = copy
    return True


cdef group_by_source(list copies):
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


cdef list sort_by_offset(list copies):
    offsets = empty(len(copies), "int64")
    cdef View view = writable(offsets)
    cdef Py_ssize_t i
    for i in range(len(copies)):
        (<int64_t*>view.data)[i] = (<Copy>copies[i]).offset
    view = readable(offsets.argsort(kind="stable"))
    return [copies[(<Py_ssize_t*>view.data)[i]] for i in range(len(copies))]
