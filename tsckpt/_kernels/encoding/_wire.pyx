"""Protobuf's wire format for Python callers: single varints, fields, and packed integer arrays.

V1 checkpoints and TensorProto store integer arrays as packed varints. The array functions name an
integer type by its NumPy `kind` ("i", "u" or "b") and `itemsize`. Negative numbers are
sign-extended to ten bytes. A decoded number that is too wide for its type wraps around.
"""

from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from tsckpt._kernels.arrays._buffer cimport View, readable, writable


cdef extern from * nogil:
    """
    #define TOP_BITS 0x8080808080808080ull
    #ifdef _WIN64
    #include <intrin.h>
    static int highest_bit(uint64_t x) { unsigned long i; _BitScanReverse64(&i, x); return i; }
    static int leading_zeros(uint64_t x) { return 63 - highest_bit(x); }
    static int trailing_zeros(uint64_t x) { unsigned long i; _BitScanForward64(&i, x); return i; }
    #else
    #define leading_zeros __builtin_clzll
    #define trailing_zeros __builtin_ctzll
    #endif
    """
    const uint64_t TOP_BITS  # the continuation bit of each byte
    int leading_zeros(uint64_t)
    int trailing_zeros(uint64_t)


cdef enum Type:
    BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, ANY64


def encode_varint(uint64_t value):
    cdef uint8_t out[MAX_VARINT_SIZE]
    return bytes_between(out, put_varint(out, value))


def decode_varint(data, size_t position):
    """Return the varint at `position`, and the position after it."""
    cdef View view = readable(data)
    cdef Cursor source = cursor(view.data, view.size), skipped
    cdef uint64_t value
    take(&source, position, &skipped)
    read_varint(&source, &value)
    return value, source.at - view.data


def decode_fields(bytes message not None):
    """Return each field's last value by number: bytes if length-delimited, else an unsigned int."""
    cdef Cursor source = cursor(bytes_data(message), len(message))
    cdef Field field
    fields = {}
    while next_field(&source, &field):
        if field.tag & 7 == DELIMITED:
            fields[field.tag >> 3] = bytes_between(field.body.at, field.body.end)
        else:
            fields[field.tag >> 3] = field.value
    return fields


def field_head(uint64_t number, uint64_t size):
    """Return the tag and length of a length-delimited field whose body has `size` bytes."""
    cdef uint8_t out[2 * MAX_VARINT_SIZE]
    return bytes_between(out, put_field_head(out, number, size))


def delimited(uint64_t number, bytes body not None):
    """Return `body` encoded as a length-delimited field."""
    return field_head(number, len(body)) + body


def find_final_field(head, uint64_t size, path):
    """Return the offset of a nested field's body, if it occurs once and ends the message.

    `path` has a field number for each level of nesting. The message has `size` bytes, but `head`
    need only hold those before the body. Returns None for any other layout.
    """
    cdef View view = readable(head)
    cdef Cursor source = cursor(view.data, view.size)
    cdef Field field
    cdef uint64_t number
    try:
        for number in path:
            read_varint(&source, &field.tag)
            while field.tag >> 3 != number:
                read_body(&source, &field)
                read_varint(&source, &field.tag)
            if field.tag != tag(number, DELIMITED):
                return None
            read_varint(&source, &field.value)
            if field.value != size - (source.at - view.data):
                return None
    except ValueError:
        return None
    return source.at - view.data


def encoded_size(items, str kind, int itemsize):
    """Return how many bytes the integers in `items` take as packed varints."""
    cdef Type type = integer_type(kind, itemsize)
    cdef View source = readable(items)
    cdef Py_ssize_t i, size = 0
    with nogil:
        for i in range(source.size // itemsize):
            size += fast_varint_size(load(source.data, i, type))
    return size


def encode(items, str kind, int itemsize, out):
    """Write `items` as packed varints at the start of `out`, and return the bytes written.

    `out` must have room for ten bytes per item.
    """
    cdef Type type = integer_type(kind, itemsize)
    cdef View source = readable(items), target = writable(out)
    cdef Py_ssize_t i, count = source.size // itemsize
    cdef uint8_t* at = target.data
    if target.size < count * MAX_VARINT_SIZE:
        raise ValueError("the output buffer is too small")
    with nogil:
        for i in range(count):
            at = fast_put_varint(at, load(source.data, i, type))
    return at - target.data


def count_complete(data):
    """Return how many varints end within `data`, and how many bytes they take."""
    cdef View source = readable(data)
    cdef const uint8_t* at = source.data
    cdef Py_ssize_t i, count = 0, size = source.size
    cdef uint64_t word
    with nogil:
        while size and at[size - 1] >= 0x80:
            size -= 1
        for i in range(size // 8):
            memcpy(&word, at + 8 * i, 8)
            count += ((~word & TOP_BITS) >> 7) * 0x0101010101010101ULL >> 56
        for i in range(size - size % 8, size):
            count += at[i] < 0x80
    return count, size


def decode(data, str kind, int itemsize, out):
    """Fill `out` with varints from the start of `data`, and return the bytes consumed."""
    cdef Type type = integer_type(kind, itemsize)
    cdef View source = readable(data), target = writable(out)
    cdef Cursor rest = cursor(source.data, source.size)
    cdef uint8_t* items = target.data
    cdef Py_ssize_t i, count = target.size // itemsize
    cdef uint64_t value
    with nogil:
        for i in range(decode_in_bulk(&rest, items, count, type), count):
            read_varint(&rest, &value)
            store(items, i, type, value)
    return rest.at - source.data


cdef Type integer_type(str kind, int itemsize) except *:
    return {
        ("b", 1): BOOL,
        ("i", 1): INT8,
        ("u", 1): UINT8,
        ("i", 2): INT16,
        ("u", 2): UINT16,
        ("i", 4): INT32,
        ("u", 4): UINT32,
        ("i", 8): ANY64,
        ("u", 8): ANY64,
    }[kind, itemsize]


cdef inline uint64_t load(const uint8_t* items, Py_ssize_t i, Type type) noexcept nogil:
    cdef uint16_t two
    cdef uint32_t four
    cdef uint64_t eight
    if type == BOOL:
        return items[i] != 0
    if type == INT8:
        return <int8_t>items[i]
    if type == UINT8:
        return items[i]
    if type == INT16 or type == UINT16:
        memcpy(&two, items + 2 * i, 2)
        return <uint64_t><int16_t>two if type == INT16 else <uint64_t>two
    if type == INT32 or type == UINT32:
        memcpy(&four, items + 4 * i, 4)
        return <uint64_t><int32_t>four if type == INT32 else <uint64_t>four
    memcpy(&eight, items + 8 * i, 8)
    return eight


cdef inline void store(uint8_t* items, Py_ssize_t i, Type type, uint64_t value) noexcept nogil:
    if type == BOOL:
        items[i] = value != 0
    elif type == INT8 or type == UINT8:
        items[i] = <uint8_t>value
    elif type == INT16 or type == UINT16:
        memcpy(items + 2 * i, &value, 2)
    elif type == INT32 or type == UINT32:
        memcpy(items + 4 * i, &value, 4)
    else:
        memcpy(items + 8 * i, &value, 8)


# Varint lengths are unpredictable, so the functions below work on whole words and do not branch.

cdef inline int fast_varint_size(uint64_t value) noexcept nogil:
    return (640 - 9 * leading_zeros(value | 1)) >> 6  # ceil(significant bits / 7)


cdef inline uint8_t* fast_put_varint(uint8_t* out, uint64_t value) noexcept nogil:
    """Write a varint and return its end. Always touches ten bytes, however short the varint."""
    cdef int size = fast_varint_size(value)
    cdef uint64_t word = value & 0x0FFFFFFFULL | (value & 0x00FFFFFFF0000000ULL) << 4
    word = word & 0x00003FFF00003FFFULL | (word & 0x0FFFC0000FFFC000ULL) << 2
    word = word & 0x007F007F007F007FULL | (word & 0x3F803F803F803F80ULL) << 1 | TOP_BITS
    memcpy(out, &word, 8)
    out[8], out[9] = value >> 56, value >> 63
    out[size - 1] &= 0x7F
    return out + size


cdef inline uint64_t fast_get_varint(const uint8_t* at) noexcept nogil:
    """Return the varint that starts at `at`. Always reads ten bytes, however short the varint."""
    cdef uint64_t word, ends, ninth = at[8], tenth = at[9]
    memcpy(&word, at, 8)
    ends = ~word & TOP_BITS
    word &= ends ^ (ends - 1)
    word = word & 0x007F007F007F007FULL | (word & 0x7F007F007F007F00ULL) >> 1
    word = word & 0x00003FFF00003FFFULL | (word & 0x3FFF00003FFF0000ULL) >> 2
    word = word & 0x0FFFFFFFULL | (word & 0x0FFFFFFF00000000ULL) >> 4
    return word | (ninth << 56 & (tenth << 63 | ~0ULL >> 1) & -<uint64_t>(ends == 0))


cdef inline uint64_t ends_in_64_bytes(const uint8_t* at) noexcept nogil:
    """Return a mask with a bit set for each of the next 64 bytes that ends a varint."""
    cdef uint64_t word, ends = 0
    cdef int i
    for i in range(8):
        memcpy(&word, at + 8 * i, 8)
        ends |= (~word & TOP_BITS) * 0x0002040810204081ULL >> 56 << 8 * i
    return ends


cdef inline Py_ssize_t decode_in_bulk(
    Cursor* source, uint8_t* items, Py_ssize_t count, Type type
) noexcept nogil:
    """Decode varints 64 bytes at a time, and return how many were decoded.

    Finding the ends first means that no varint waits for the one before it. The caller must decode
    the rest: this stops before the last few, and at a varint that is too long.
    """
    cdef const uint8_t* at = source.at
    cdef Py_ssize_t done = 0
    cdef uint64_t ends
    cdef int start = 1, stop
    while start and count - done >= 64 and source.end - at >= 64 + MAX_VARINT_SIZE:
        ends, start = ends_in_64_bytes(at), 0
        while ends:
            stop = trailing_zeros(ends) + 1
            if stop - start > MAX_VARINT_SIZE:
                break
            store(items, done, type, fast_get_varint(at + start))
            done, start, ends = done + 1, stop, ends & (ends - 1)
        at += start
    source.at = at
    return done
