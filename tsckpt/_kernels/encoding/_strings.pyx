"""Converts between object arrays of bytes and flat buffers. These loops hold the GIL.

V2 stores strings back to back, with their lengths elsewhere. V1 stores each in a length-delimited
protobuf field. All arrays must be C-contiguous, and lengths and offsets are uint64.
"""

from cpython.bytes cimport PyBytes_AsStringAndSize
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

from tsckpt._kernels.arrays._buffer cimport View, objects, readable, writable
from tsckpt._kernels.encoding._wire cimport (
    DELIMITED,
    MAX_VARINT_SIZE,
    Cursor,
    Field,
    bytes_between,
    bytes_data,
    cursor,
    malformed,
    new_bytes,
    next_field,
    put_bytes,
    put_varint,
    read_varint,
    tag,
    varint_size,
)


cdef extern from "Python.h":
    # These take borrowed pointers: an incref would write to each of millions of objects.
    bint is_exactly_bytes "PyBytes_CheckExact"(PyObject*)
    Py_ssize_t Py_SIZE(PyObject*)


def all_bytes(array):
    """Return whether every element is exactly of type `bytes`."""
    cdef View items = objects(array, False)
    cdef Py_ssize_t i
    for i in range(count(items)):
        if not is_bytes(slots(items)[i]):
            return False
    return True


def to_bytes(array):
    """Convert every element to plain `bytes`, in place. A `str` is encoded as UTF-8."""
    cdef View items = objects(array, True)
    cdef Py_ssize_t i
    for i in range(count(items)):
        value = item(items, i)
        if isinstance(value, str):
            set_item(items, i, str.encode(value))
        elif isinstance(value, (bytes, bytearray)):
            set_item(items, i, bytes(memoryview(value)))
        else:
            raise TypeError(f"it holds an object of type {type(value).__name__}")


def measure(array, lengths):
    """Fill `lengths` with the length of each string."""
    cdef View items = objects(array, False), out = writable(lengths)
    cdef Py_ssize_t i
    cdef uint64_t length
    check_same_length(items, out)
    for i in range(count(items)):
        length = length_at(items, i)
        memcpy(out.data + 8 * i, &length, 8)


def join(array, uint64_t field=0):
    """Concatenate the strings. If `field` is not 0, encode each as that protobuf field."""
    cdef View items = objects(array, False)
    cdef Py_ssize_t i, length, size = 0
    cdef char* data
    cdef uint64_t field_tag = tag(field, DELIMITED)
    for i in range(count(items)):
        length = length_at(items, i)
        size += length + (varint_size(field_tag) + varint_size(length) if field else 0)
    cdef bytes joined = new_bytes(size)
    cdef uint8_t* out = bytes_data(joined)
    for i in range(count(items)):
        PyBytes_AsStringAndSize(item(items, i), &data, &length)
        if field:
            out = put_varint(put_varint(out, field_tag), length)
        out = put_bytes(out, data, length)
    return joined


def split(data, uint64_t base, starts, stops, out):
    """Fill the array `out` with `data[start - base : stop - base]` for each start and stop."""
    cdef View source = readable(data), items = objects(out, True)
    cdef View lows = readable(starts), highs = readable(stops)
    cdef Py_ssize_t i
    cdef uint64_t start, stop
    check_same_length(items, lows)
    check_same_length(items, highs)
    for i in range(count(items)):
        memcpy(&start, lows.data + 8 * i, 8)
        memcpy(&stop, highs.data + 8 * i, 8)
        if not base <= start <= stop or stop - base > <uint64_t>source.size:
            malformed("a string lies outside the data")
        set_item(items, i, bytes_between(source.data + (start - base), source.data + (stop - base)))


def count_fields(head, uint64_t number):
    """Return the count and total size of the complete fields `number` at the start of `head`.

    Counting stops at any other field. The first field counts even if it is truncated, so that the
    caller learns how much to read.
    """
    cdef View source = readable(head)
    cdef Cursor rest = cursor(source.data, source.size)
    cdef Py_ssize_t found = 0, size = 0
    cdef uint64_t length
    while rest.at != rest.end and rest.at[0] == tag(number, DELIMITED):
        if found and rest.end - rest.at <= MAX_VARINT_SIZE:
            break
        rest.at += 1
        read_varint(&rest, &length)
        if length > <uint64_t>(rest.end - rest.at):
            return (found, size) if found else (1, <object>length + (rest.at - source.data))
        rest.at += length
        found, size = found + 1, rest.at - source.data
    return found, size


def split_fields(message, uint64_t number, out):
    """Fill the array `out` with the bodies of the fields `number`. Raise if the counts differ."""
    cdef View source = readable(message), items = objects(out, True)
    cdef Cursor rest = cursor(source.data, source.size)
    cdef Field field
    cdef Py_ssize_t found = 0
    while next_field(&rest, &field):
        if field.tag == tag(number, DELIMITED):
            if found == count(items):
                malformed("there are more strings than the shape allows")
            set_item(items, found, bytes_between(field.body.at, field.body.end))
            found += 1
    if found < count(items):
        malformed("there are fewer strings than the shape needs")


cdef inline PyObject** slots(View view) noexcept:
    return <PyObject**>view.data


cdef inline Py_ssize_t count(View items) noexcept:
    return items.size // <Py_ssize_t>sizeof(PyObject*)


cdef inline bint is_bytes(PyObject* value) noexcept:
    return value != NULL and is_exactly_bytes(value)


cdef inline Py_ssize_t length_at(View items, Py_ssize_t i) except -1:
    if not is_bytes(slots(items)[i]):
        raise TypeError("expected an array of bytes")
    return Py_SIZE(slots(items)[i])


cdef inline object item(View items, Py_ssize_t i):
    cdef PyObject* value = slots(items)[i]
    return None if value == NULL else <object>value  # NumPy reads a null slot as None


cdef inline void set_item(View items, Py_ssize_t i, object value) noexcept:
    cdef PyObject* old = slots(items)[i]
    Py_INCREF(value)
    slots(items)[i] = <PyObject*>value
    Py_XDECREF(old)


cdef int check_same_length(View items, View numbers) except -1:
    if numbers.size != 8 * count(items):
        raise ValueError("expected one uint64 for each string")
    return 0
