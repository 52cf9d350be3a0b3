# Protobuf's wire format, inlined into every codec. All input is read through a Cursor, which
# raises ValueError rather than read past its end. Each `put_*` function writes at `out`, where the
# caller has made room, and returns the address after what it wrote.

from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcmp, memcpy


cdef enum:
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    FIXED32 = 5
    MAX_VARINT_SIZE = 10


cdef struct Cursor:
    const uint8_t* at
    const uint8_t* end


cdef struct Field:
    uint64_t tag
    uint64_t value  # for a varint or fixed-width field
    Cursor body     # for a length-delimited field


cdef inline uint64_t tag(uint64_t number, int wire_type) noexcept nogil:
    return number << 3 | wire_type


cdef inline Cursor cursor(const uint8_t* data, Py_ssize_t size) noexcept nogil:
    return Cursor(data, data + size)


cdef inline int malformed(const char* cause) except -1 with gil:
    raise ValueError(cause.decode())


cdef inline int read_varint(Cursor* source, uint64_t* value) except -1 nogil:
    cdef uint64_t result = 0, byte
    cdef int shift
    for shift in range(0, 70, 7):
        if source.at == source.end:
            return malformed("a number is cut off")
        byte = source.at[0]
        source.at += 1
        result |= (byte & 0x7F) << shift
        if byte < 0x80:
            value[0] = result
            return 0
    return malformed("a number is longer than ten bytes")


cdef inline int take(Cursor* source, uint64_t size, Cursor* part) except -1 nogil:
    """Set `part` to the next `size` bytes of `source`, and advance past them."""
    if size > <uint64_t>(source.end - source.at):
        return malformed("a length reaches past the end of the data")
    part[0] = cursor(source.at, size)
    source.at += size
    return 0


cdef inline int read_body(Cursor* source, Field* field) except -1 nogil:
    """Read the value or body of a field whose tag is already in `field.tag`."""
    cdef int wire_type = field.tag & 7
    if wire_type == VARINT:
        return read_varint(source, &field.value)
    if wire_type == DELIMITED:
        read_varint(source, &field.value)
        return take(source, field.value, &field.body)
    if wire_type != FIXED32 and wire_type != FIXED64:
        return malformed("a field has an unknown wire type")
    take(source, 4 if wire_type == FIXED32 else 8, &field.body)
    field.value = 0
    memcpy(&field.value, field.body.at, 4 if wire_type == FIXED32 else 8)
    return 0


cdef inline int next_field(Cursor* source, Field* field) except -1 nogil:
    """Read the next field into `field`. Return False at the end of the message."""
    if source.at == source.end:
        return False
    read_varint(source, &field.tag)
    read_body(source, field)
    return True


cdef inline int varint_size(uint64_t value) noexcept nogil:
    cdef int size = 1
    while value >= 0x80:
        value >>= 7
        size += 1
    return size


cdef inline uint8_t* put_varint(uint8_t* out, uint64_t value) noexcept nogil:
    while value >= 0x80:
        out[0] = <uint8_t>value | 0x80
        out += 1
        value >>= 7
    out[0] = <uint8_t>value
    return out + 1


cdef inline uint8_t* put_bytes(uint8_t* out, const void* data, Py_ssize_t size) noexcept nogil:
    memcpy(out, data, size)
    return out + size


cdef inline uint8_t* put_field_head(uint8_t* out, uint64_t number, uint64_t size) noexcept nogil:
    """Write the tag and length of a length-delimited field whose body has `size` bytes."""
    return put_varint(put_varint(out, tag(number, DELIMITED)), size)


cdef inline bint precedes(
    const uint8_t* a, size_t a_size, const uint8_t* b, size_t b_size
) noexcept nogil:
    """Return whether key `a` sorts before key `b`, byte by byte."""
    cdef int order = memcmp(a, b, min(a_size, b_size))
    return order < 0 or (order == 0 and a_size < b_size)


cdef inline bytes new_bytes(Py_ssize_t size):
    """Return an uninitialised bytes object, which must be filled before it is shared."""
    return PyBytes_FromStringAndSize(NULL, size)


cdef inline bytes bytes_between(const uint8_t* start, const uint8_t* end):
    return PyBytes_FromStringAndSize(<const char*>start, end - start)


cdef inline uint8_t* bytes_data(object data) except NULL:
    return <uint8_t*>PyBytes_AsString(data)
