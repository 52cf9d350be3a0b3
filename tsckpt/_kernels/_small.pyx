"""Moves many small V2 payloads of plain numbers to or from one buffer.

Compiled because for them, Python's work on each tensor would cost far more than the bytes. Nothing
here reports an error: a tensor that is unusual in any way is left to the ordinary path.
"""

import numpy as np

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from cpython.buffer cimport PyBuffer_IsContiguous

from tsckpt._kernels._buffer cimport View, readable, strided, writable
from tsckpt._kernels._crc32c cimport extend, mask
from tsckpt._kernels._entry cimport Entry

from tsckpt._core.limits import MAX_ARRAY_RANK, MAX_NAME_BYTES


def survey(list entries not None, bytes itemsizes not None, int64_t max_size, places):
    """Fills a row of three int64s for each entry: shard, offset and size, or else three zeros.

    `itemsizes` has a byte for each dtype code, which is 0 if the dtype is not plain.
    """
    cdef View rows = writable(places)
    cdef int64_t row[3]
    cdef int64_t size, dim
    cdef Py_ssize_t i, max_rank = MAX_ARRAY_RANK
    cdef Entry entry
    if rows.size != len(entries) * <Py_ssize_t>sizeof(row):
        raise ValueError("expected a row for each entry")
    for i, entry in enumerate(entries):
        row[:] = [0, 0, 0]
        if entry is not None and not entry.slices and 0 <= entry.dtype < len(itemsizes):
            size = <uint8_t>itemsizes[entry.dtype] if len(entry.shape) <= max_rank else 0
            for dim in entry.shape:
                size = size * dim if size <= max_size and dim <= max_size else 0
            if size == entry.size and size <= max_size:
                row[:] = [entry.shard, entry.offset, size]
        memcpy(rows.data + i * sizeof(row), row, sizeof(row))


def unpack(
    data,
    int64_t offset,
    list entries not None,
    list chosen not None,
    dtype_of,
    bint verify,
    list arrays not None,
):
    """For each chosen entry, sets that item of `arrays` from `data`, which lay at `offset`."""
    cdef View source = readable(data), target
    cdef Entry entry
    cdef const uint8_t* payload
    cdef int last_code = 0
    empty, dtype = np.empty, None
    for i in chosen:
        entry = <Entry?>entries[i]
        if entry.offset < offset or not 0 <= entry.size <= source.size - (entry.offset - offset):
            continue
        payload = source.data + (entry.offset - offset)
        if verify and mask(extend(0, payload, entry.size)) != entry.masked_crc:
            continue
        if entry.dtype != last_code:
            last_code, dtype = entry.dtype, dtype_of(entry.dtype)
        array = empty(entry.shape, dtype)
        target = writable(array)
        if target.size == entry.size:
            memcpy(target.data, payload, entry.size)
            arrays[i] = array
