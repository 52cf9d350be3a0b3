"""Fast paths for the names and V2 payloads of Python scalars. A container may hold 100,000.

A number's payload is its bytes. A string's payload is its length as a varint, the masked CRC of
that length as a uint32, and its bytes. `_formats/tensorflow/v2/strings.py` has the general case.
"""

from numpy import empty

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from tsckpt._kernels.arrays._buffer cimport View, readable, writable
from tsckpt._kernels.encoding._crc32c cimport extend, mask
from tsckpt._kernels.encoding._index cimport Entry
from tsckpt._kernels.encoding._wire cimport (
    bytes_between,
    bytes_data,
    new_bytes,
    put_bytes,
    put_varint,
    varint_size,
)


cdef enum:  # TensorFlow's dtype codes
    FLOAT64 = 2
    STRING = 7
    INT64 = 9
    BOOL = 10

cdef enum:
    MAX_SIZE = 1 << 16  # the largest string payload that takes the fast path


cdef Py_ssize_t put_number(uint8_t* out, object number, uint32_t* crc) except -1:
    """Write the payload of a float or 64-bit int, set `crc` to its CRC, and return its size."""
    cdef double real
    cdef int64_t integer
    if type(number) is float:
        real = number
        memcpy(out, &real, 8)
    else:
        integer = number
        memcpy(out, &integer, 8)
    crc[0] = extend(0, out, 8)
    return 8


cdef Py_ssize_t put_string(
    uint8_t* out, const uint8_t* text, uint32_t size, uint32_t* crc
) noexcept:
    """Write a string's payload, set `crc`, and return the size, which is at most `size + 9`."""
    cdef uint32_t length_crc = checksum_length(size, crc)
    crc[0] = extend(crc[0], text, size)
    return put_bytes(put_bytes(put_varint(out, size), &length_crc, 4), text, size) - out


cdef inline uint32_t checksum_length(uint32_t size, uint32_t* crc) noexcept:
    """Return the masked CRC of a string's length. Set `crc` to cover the length and that result."""
    crc[0] = extend(0, <uint8_t*>&size, 4)
    cdef uint32_t length_crc = mask(crc[0])
    crc[0] = extend(crc[0], <uint8_t*>&length_crc, 4)
    return length_crc


def locate_scalars(list entries not None):
    """Return a (shard, start, end) row for each entry. The shard is -1 for a non-scalar."""
    places = empty((len(entries), 3), "int64")
    cdef View view = writable(places)
    cdef int64_t* row = <int64_t*>view.data
    cdef Entry entry
    for item in entries:
        entry = <Entry?>item
        row[0], row[1], row[2] = -1, 0, 0
        if is_scalar(entry):
            row[0], row[1], row[2] = entry.shard, entry.offset, entry.offset + entry.size
        row += 3
    return places


cdef inline bint is_scalar(Entry entry) except -1:
    if len(entry.shape) or len(entry.slices) or not 0 <= entry.offset < 1LL << 62:
        return False
    if entry.dtype == STRING:
        return 5 <= entry.size <= MAX_SIZE
    if entry.dtype == BOOL:
        return entry.size == 1
    return entry.size == 8 and (entry.dtype == FLOAT64 or entry.dtype == INT64)


def decode(data, int64_t offset, list entries not None, list numbers not None, list out not None):
    """Decode the scalar `entries[n]` into `out[n]`, for each `n` in `numbers`.

    `data` holds their shard's bytes from `offset` on. An entry outside `data` is skipped, and one
    that `decode_value` rejects decodes to None.
    """
    cdef View view = readable(data)
    cdef Entry entry
    cdef Py_ssize_t n
    for n in numbers:
        entry = <Entry?>entries[n]
        if is_scalar(entry) and 0 <= entry.offset - offset <= view.size - entry.size:
            out[n] = decode_value(entry, view.data + (entry.offset - offset))


cdef object decode_value(Entry entry, const uint8_t* payload):
    """Return the scalar in a payload, or None if it is damaged or has an unusual encoding."""
    cdef double real
    cdef int64_t integer
    if entry.dtype == STRING:
        return decode_string(entry, payload)
    if mask(extend(0, payload, entry.size)) != entry.masked_crc:
        return None
    if entry.dtype == BOOL:
        return payload[0] != 0
    if entry.dtype == INT64:
        memcpy(&integer, payload, 8)
        return integer
    memcpy(&real, payload, 8)
    return real


cdef object decode_string(Entry entry, const uint8_t* payload):
    cdef uint8_t head[9]
    cdef uint32_t crc, length_crc, size = entry.size - 5
    while varint_size(<uint64_t>size) + 4 + size > entry.size:
        size -= 1
    length_crc = checksum_length(size, &crc)
    cdef Py_ssize_t head_size = put_bytes(put_varint(head, size), &length_crc, 4) - head
    if head_size + size != entry.size or memcmp(head, payload, head_size):
        return None
    if mask(extend(crc, payload + head_size, size)) != entry.masked_crc:
        return None
    return bytes_between(payload + head_size, payload + entry.size)


def numbered(str prefix not None, Py_ssize_t count):
    """Return `[f"{prefix}{n}" for n in range(count)]`, in a third of the time."""
    cdef bytes head = prefix.encode("utf-8", "surrogatepass")
    cdef Py_ssize_t start = len(head), n, rest, size = start + 1, limit = 10, at
    cdef bytes scratch = new_bytes(start + 20)
    cdef uint8_t* text = bytes_data(scratch)
    cdef list names = []
    put_bytes(text, bytes_data(head), start)
    for n in range(count):
        if n == limit:
            size, limit = size + 1, limit * 10
        rest = n
        for at in range(size - 1, start - 1, -1):
            text[at], rest = ord("0") + rest % 10, rest // 10
        names.append(PyUnicode_DecodeUTF8(<char*>text, size, "surrogatepass"))
    return names
