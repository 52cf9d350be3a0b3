"""Single varints and field frames, for Python code that puts messages together by hand."""

from libc.stdint cimport uint8_t, uint64_t

from tsckpt._kernels._buffer cimport View, readable


def encode_varint(uint64_t value):
    cdef uint8_t out[MAX_VARINT_SIZE]
    return bytes_between(out, put_varint(out, value))


def decode_varint(data, size_t position):
    """The number at `position`, and the position after it."""
    cdef View view = readable(data)
    cdef Cursor source = cursor(view.data, view.size), skipped
    cdef uint64_t value
    take(&source, position, &skipped)
    read_varint(&source, &value)
    return value, source.at - view.data


def decode_fields(bytes message not None):
    """The last value of each field by number: bytes if it is delimited, else an unsigned int."""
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
    """The bytes that precede the body of a delimited field."""
    cdef uint8_t out[2 * MAX_VARINT_SIZE]
    return bytes_between(out, put_varint(put_varint(out, tag(number, DELIMITED)), size))


def delimited(uint64_t number, bytes body not None):
    """A whole delimited field."""
    return field_head(number, len(body)) + body


def find_final_field(head, uint64_t size, path):
    """Where the body of a nested field starts, if it occurs once and runs to the message's end.

    `path` has a field number for each level. The message has `size` bytes, of which `head` need
    hold only those before that body. Any other layout gives None.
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
