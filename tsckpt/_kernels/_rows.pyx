"""The keys and encoded entries of a V2 index that is being written.

They lie in one block of memory, since sorting and freeing so many small objects would take longer
than writing the tensors.
"""

cimport cython
from cpython.bytes cimport PyBytes_Size
from libc.stdint cimport uint8_t
from libc.string cimport memcmp, memcpy

from tsckpt._kernels._entry cimport Entry
from tsckpt._kernels._records cimport Records
from tsckpt._kernels._wire cimport bytes_between, bytes_data, put_bytes


cdef struct Row:  # places in the text
    Py_ssize_t key
    Py_ssize_t entry
    Py_ssize_t end


@cython.final
cdef class Rows:
    """Takes them in any order."""

    def __cinit__(self):
        self.text, self.rows = Records(1), Records(sizeof(Row))

    cpdef int add(self, bytes key, Entry entry) except -1:
        if key is None or entry is None:
            raise TypeError("a row needs a key and an entry")
        cdef Py_ssize_t start = self.text.count, key_size = PyBytes_Size(key)
        cdef uint8_t* out = <uint8_t*>self.text.add(key_size + entry.max_size())
        self.text.count = entry.put(put_bytes(out, bytes_data(key), key_size)) - self.text.data
        (<Row*>self.rows.add(1))[0] = Row(start, start + key_size, self.text.count)
        return 0

    def in_key_order(self):
        cdef Records spare = Records(sizeof(Row))
        cdef Row row
        cdef const uint8_t* text
        cdef Py_ssize_t i, count = self.rows.count
        sort(<Row*>self.rows.data, <Row*>spare.add(count // 2), count, self.text.data)
        for i in range(count):
            row, text = (<Row*>self.rows.data)[i], self.text.data
            yield (
                bytes_between(text + row.key, text + row.entry),
                bytes_between(text + row.entry, text + row.end),
            )


cdef void sort(Row* rows, Row* spare, Py_ssize_t count, const uint8_t* text) noexcept:
    """A merge sort, which unlike `qsort` gains from the long runs that real names come in."""
    cdef Py_ssize_t half = count // 2, left = 0, right = half
    if count < 2:
        return
    sort(rows, spare, half, text)
    sort(rows + half, spare, count - half, text)
    if precedes(rows[half - 1], rows[half], text):
        return
    memcpy(spare, rows, half * sizeof(Row))
    while left < half:
        if right < count and precedes(rows[right], spare[left], text):
            rows[left + right - half] = rows[right]
            right += 1
        else:
            rows[left + right - half] = spare[left]
            left += 1


cdef inline bint precedes(Row a, Row b, const uint8_t* text) noexcept:
    cdef int order = memcmp(text + a.key, text + b.key, min(a.entry - a.key, b.entry - b.key))
    return order < 0 or (order == 0 and a.entry - a.key < b.entry - b.key)
