"""Encodes and decodes the entries of a V2 index. Compiled because an index can have millions.

The protobuf messages, by field number:

    Entry  = 1 dtype, 2 Shape, 3 shard, 4 offset, 5 size, 6 masked CRC (fixed32), 7 Slice*
    Shape  = 2 dim* {1 size}, 3 unknown rank
    Slice  = 1 extent* {1 start, 2 length}

As in TensorFlow's output, zeros are left out, except for an extent's length: no length means the
whole axis. In Python a slice is a tuple of (start, length) pairs, with (0, -1) for a whole axis.
"""

cimport cython
from cpython.bytes cimport PyBytes_Size
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from tsckpt._kernels.arrays._buffer cimport Records
from tsckpt._kernels.encoding._wire cimport (
    DELIMITED,
    FIXED32,
    MAX_VARINT_SIZE,
    VARINT,
    Cursor,
    Field,
    bytes_between,
    bytes_data,
    cursor,
    malformed,
    next_field,
    precedes,
    put_bytes,
    put_field_head,
    put_varint,
    tag,
    varint_size,
)


cdef enum:
    MAX_RANK = 254  # TensorFlow's own limit
    MAX_FIELD_SIZE = 1 + MAX_VARINT_SIZE
    MAX_AXIS_SIZE = 2 + 2 * MAX_FIELD_SIZE


cdef struct Row:  # offsets into `Rows.arena`
    Py_ssize_t key
    Py_ssize_t entry
    Py_ssize_t end


@cython.final
@cython.no_gc
cdef class Entry:
    """The index record of one tensor or slice: its dtype, shape, location and CRC.

    `other_fields` holds, still encoded, the fields that have no attribute.
    """

    def __init__(
        self,
        int32_t dtype,
        tuple shape not None,
        int32_t shard=0,
        int64_t offset=0,
        int64_t size=0,
        uint32_t masked_crc=0,
        tuple slices not None=(),
        bytes other_fields not None=b"",
    ):
        self.dtype, self.shape, self.slices = dtype, shape, slices
        self.shard, self.offset, self.size, self.masked_crc = shard, offset, size, masked_crc
        self.other_fields = other_fields

    def encode(self):
        cdef bytearray buffer = bytearray(self.max_size())
        cdef uint8_t* start = buffer
        return bytes_between(start, self.put(start))

    cdef Py_ssize_t max_size(self) except -1:
        """Return an upper bound on the encoded size."""
        cdef Py_ssize_t size = 6 * MAX_FIELD_SIZE + len(self.shape) * MAX_AXIS_SIZE
        for extents in self.slices:
            size += MAX_FIELD_SIZE + len(<tuple?>extents) * MAX_AXIS_SIZE
        return size + len(self.other_fields)

    cdef uint8_t* put(self, uint8_t* out) except NULL:
        """Encode the entry at `out`, and return the address after it."""
        out = put_shape(put_number(out, 1, self.dtype), 2, self.shape)
        out = put_number(out, 3, self.shard)
        out = put_number(put_number(out, 4, self.offset), 5, self.size)
        if self.masked_crc:
            out = put_bytes(put_varint(out, tag(6, FIXED32)), &self.masked_crc, 4)
        for extents in self.slices:
            out = put_slice(out, 7, extents)
        return put_bytes(out, bytes_data(self.other_fields), len(self.other_fields))


@cython.final
cdef class Rows:
    """Collects the keys and entries of an index that is being written, in any order.

    They are encoded into one block of memory, because sorting and freeing so many small Python
    objects would take longer than writing the tensors.
    """

    def __cinit__(self):
        self.arena, self.rows = Records(1), Records(sizeof(Row))

    cpdef int add(self, bytes key, Entry entry) except -1:
        if key is None or entry is None:
            raise TypeError("a row needs a key and an entry")
        cdef Py_ssize_t start = self.arena.count, key_size = PyBytes_Size(key)
        cdef uint8_t* out = <uint8_t*>self.arena.add(key_size + entry.max_size())
        self.arena.count = entry.put(put_bytes(out, bytes_data(key), key_size)) - self.arena.data
        (<Row*>self.rows.add(1))[0] = Row(start, start + key_size, self.arena.count)
        return 0

    def __reduce__(self):
        """Pickle the two blocks as they are, since rank 0 of a group unpickles every rank's."""
        arena = bytes_between(self.arena.data, self.arena.data + self.arena.count)
        rows = bytes_between(self.rows.data, self.rows.data + self.rows.count * sizeof(Row))
        return Rows, (), (arena, rows)

    def __setstate__(self, tuple state):
        arena, rows = state
        cdef Py_ssize_t count = len(rows) // sizeof(Row)
        memcpy(self.arena.add(len(arena)), bytes_data(arena), len(arena))
        memcpy(self.rows.add(count), bytes_data(rows), count * sizeof(Row))

    def in_key_order(self):
        """Yield (key, encoded entry) pairs, sorted by key."""
        cdef Records spare = Records(sizeof(Row))
        cdef Row row
        cdef const uint8_t* arena
        cdef Py_ssize_t i, count = self.rows.count
        sort(<Row*>self.rows.data, <Row*>spare.add(count // 2), count, self.arena.data)
        for i in range(count):
            row, arena = (<Row*>self.rows.data)[i], self.arena.data
            yield (
                bytes_between(arena + row.key, arena + row.entry),
                bytes_between(arena + row.entry, arena + row.end),
            )


def decode_entries(tuple messages not None, list entries not None):
    """Decode each message and append it to `entries`.

    If one is malformed, this raises ValueError, and the length of `entries` tells which it was.
    """
    cdef Entry entry
    cdef Cursor source, last_shape = Cursor(NULL, NULL)
    cdef const uint8_t* field_start
    cdef Field field
    cdef tuple shape = ()
    cdef list slices = [], others = []
    cdef dict known_slices = {}  # by their bytes, as a job cuts most of its tensors alike
    for message in messages:
        source = cursor(bytes_data(message), len(message))
        entry = Entry.__new__(Entry)
        entry.shape, entry.slices, entry.other_fields, field_start = (), (), b"", source.at
        while next_field(&source, &field):
            if field.tag == tag(1, VARINT):
                entry.dtype = <int32_t>field.value
            elif field.tag == tag(2, DELIMITED):
                if not are_equal(field.body, last_shape):  # reuse the last shape if equal
                    shape, last_shape = read_shape(field.body), field.body
                entry.shape = shape
            elif field.tag == tag(3, VARINT):
                entry.shard = <int32_t>field.value
            elif field.tag == tag(4, VARINT):
                entry.offset = <int64_t>field.value
            elif field.tag == tag(5, VARINT):
                entry.size = <int64_t>field.value
            elif field.tag == tag(6, FIXED32):
                entry.masked_crc = <uint32_t>field.value
            elif field.tag == tag(7, DELIMITED):
                encoded = bytes_between(field.body.at, field.body.end)
                extents = known_slices.get(encoded)
                if extents is None:
                    extents = known_slices[encoded] = read_slice(field.body)
                slices.append(extents)
            else:
                others.append(bytes_between(field_start, source.at))
            field_start = source.at
        if slices or others:
            entry.slices, entry.other_fields = tuple(slices), b"".join(others)
            slices, others = [], []
        entries.append(entry)


def decode_shape(bytes message not None):
    return read_shape(cursor(bytes_data(message), len(message)))


def decode_slice(bytes message not None):
    return read_slice(cursor(bytes_data(message), len(message)))


def shape_field(uint64_t number, tuple shape not None):
    """Return a Shape message, encoded as field `number` of an enclosing message."""
    cdef bytearray buffer = bytearray(2 * MAX_VARINT_SIZE + len(shape) * MAX_AXIS_SIZE)
    cdef uint8_t* start = buffer
    return bytes_between(start, put_shape(start, number, shape))


def slice_field(uint64_t number, tuple extents not None):
    """Return a Slice message, encoded as field `number` of an enclosing message."""
    cdef bytearray buffer = bytearray(2 * MAX_VARINT_SIZE + len(extents) * MAX_AXIS_SIZE)
    cdef uint8_t* start = buffer
    return bytes_between(start, put_slice(start, number, extents))


cdef inline bint are_equal(Cursor a, Cursor b) noexcept:
    return a.end - a.at == b.end - b.at and (a.at == a.end or memcmp(a.at, b.at, a.end - a.at) == 0)


cdef tuple read_shape(Cursor source):
    cdef Field field, inner
    cdef int64_t size, count = 1
    cdef list shape = []
    while next_field(&source, &field):
        if field.tag == tag(2, DELIMITED):
            size = 0
            while next_field(&field.body, &inner):
                if inner.tag == tag(1, VARINT):
                    size = <int64_t>inner.value
            if size < 0:
                malformed("the shape has a negative or unknown dimension")
            if size and count > INT64_MAX // size:
                malformed("the shape has more than 2**63 elements")
            count *= size
            append_axis(shape, size)
        elif field.tag == tag(3, VARINT) and field.value:
            malformed("the shape has an unknown rank")
    return tuple(shape)


cdef tuple read_slice(Cursor source):
    cdef Field field, inner
    cdef int64_t start, length
    cdef list extents = []
    while next_field(&source, &field):
        if field.tag == tag(1, DELIMITED):
            start, length = 0, -1
            while next_field(&field.body, &inner):
                if inner.tag == tag(1, VARINT):
                    start = <int64_t>inner.value
                elif inner.tag == tag(2, VARINT):
                    length = <int64_t>inner.value
            append_axis(extents, (start, length))
    return tuple(extents)


cdef int append_axis(list axes, object axis) except -1:
    if len(axes) == MAX_RANK:
        raise ValueError(f"the rank is over the limit of {<int>MAX_RANK}")
    axes.append(axis)
    return 0


cdef inline uint8_t* put_number(uint8_t* out, uint64_t number, int64_t value) noexcept:
    """Write a varint field, or nothing if its value is zero."""
    return put_varint(put_varint(out, tag(number, VARINT)), value) if value else out


cdef inline int number_size(int64_t value) noexcept:
    return 1 + varint_size(value) if value else 0


cdef uint8_t* put_shape(uint8_t* out, uint64_t number, tuple shape) except NULL:
    cdef Py_ssize_t size = 0
    cdef int64_t dim
    for dim in shape:
        size += 2 + number_size(dim)
    out = put_field_head(out, number, size)
    for dim in shape:
        out = put_number(put_field_head(out, 2, number_size(dim)), 1, dim)
    return out


cdef inline int extent_size(int64_t start, int64_t length) noexcept:
    return number_size(start) + (1 + varint_size(length) if length != -1 else 0)


cdef uint8_t* put_slice(uint8_t* out, uint64_t number, tuple extents) except NULL:
    cdef Py_ssize_t size = 0
    cdef int64_t start, length
    for start, length in extents:
        size += 2 + extent_size(start, length)
    out = put_field_head(out, number, size)
    for start, length in extents:
        out = put_number(put_field_head(out, 1, extent_size(start, length)), 1, start)
        if length != -1:
            out = put_varint(put_varint(out, tag(2, VARINT)), length)
    return out


cdef void sort(Row* rows, Row* spare, Py_ssize_t count, const uint8_t* arena) noexcept:
    """Merge-sort rows by key. Real names are partly sorted, which `qsort` would not exploit."""
    cdef Py_ssize_t half = count // 2, left = 0, right = half
    if count < 2:
        return
    sort(rows, spare, half, arena)
    sort(rows + half, spare, count - half, arena)
    if row_precedes(rows[half - 1], rows[half], arena):
        return
    memcpy(spare, rows, half * sizeof(Row))
    while left < half:
        if right < count and row_precedes(rows[right], spare[left], arena):
            rows[left + right - half] = rows[right]
            right += 1
        else:
            rows[left + right - half] = spare[left]
            left += 1


cdef inline bint row_precedes(Row a, Row b, const uint8_t* arena) noexcept:
    return precedes(arena + a.key, a.entry - a.key, arena + b.key, b.entry - b.key)
