"""Encodes and decodes the blocks of a LevelDB-style sorted table: a V1 file or a V2 index.

    entry = varint shared, varint unshared, varint value size, unshared key bytes, value
    block = entries, uint32 offset of each restart, uint32 restart count

A key leaves out the `shared` bytes that it has in common with the key before it. At a restart it
shares nothing.
"""

cimport cython
from cpython.bytes cimport PyBytes_Size
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from tsckpt._kernels.arrays._buffer cimport View, readable
from tsckpt._kernels.encoding._wire cimport (
    MAX_VARINT_SIZE,
    Cursor,
    bytes_between,
    bytes_data,
    cursor,
    malformed,
    new_bytes,
    precedes,
    put_bytes,
    put_varint,
    read_varint,
    take,
)


def decode_block(block, uint64_t max_key_bytes):
    """Return the keys and the values of a block, as two lists.

    `max_key_bytes` limits the total size of the keys. Without it, a few kilobytes of entries that
    share one long key could expand into gigabytes.
    """
    cdef View view = readable(block)
    cdef uint32_t restarts
    if view.size < 4:
        malformed("the block is too short")
    memcpy(&restarts, view.data + view.size - 4, 4)
    if restarts > (view.size - 4) // 4:
        malformed("the block is smaller than its restart count")
    keys, values, _, truncated_size = decode_entries(
        cursor(view.data, view.size - 4 - 4 * <Py_ssize_t>restarts), max_key_bytes
    )
    if truncated_size:
        malformed("a value reaches past the end of the block")
    return keys, values


def decode_block_head(head, uint64_t max_key_bytes):
    """Decode the start of a block, up to the first value that `head` does not hold in full.

    Returns the keys, including that value's key; the values before it; and that value's start and
    stop offsets.
    """
    cdef View view = readable(head)
    keys, values, start, size = decode_entries(cursor(view.data, view.size), max_key_bytes)
    return keys, values, start, start + size


cdef tuple decode_entries(Cursor source, uint64_t key_budget):
    """Return the keys, the complete values, and the offset and size of a truncated last value.

    The size is 0 if no value is truncated.
    """
    cdef const uint8_t* start = source.at
    cdef uint64_t shared, unshared, value_size
    cdef uint64_t previous_size = 0
    cdef Cursor suffix, value
    cdef list keys = [], values = []
    cdef bytes key = b"", previous
    while source.at != source.end:
        read_varint(&source, &shared)
        read_varint(&source, &unshared)
        read_varint(&source, &value_size)
        take(&source, unshared, &suffix)
        if shared > previous_size:
            malformed("a key shares more bytes than the one before it has")
        if shared + unshared > key_budget:
            malformed("the keys are implausibly long for their block")
        key_budget -= shared + unshared

        previous, key = key, new_bytes(shared + unshared)
        put_bytes(put_bytes(bytes_data(key), bytes_data(previous), shared), suffix.at, unshared)
        if keys and not precedes(
            bytes_data(previous) + shared, previous_size - shared, suffix.at, unshared
        ):
            malformed("the keys are out of order")
        previous_size = shared + unshared
        keys.append(key)

        if value_size > <uint64_t>(source.end - source.at):
            return keys, values, source.at - start, value_size
        take(&source, value_size, &value)
        values.append(bytes_between(value.at, value.end))
    return keys, values, source.at - start, 0


@cython.final
cdef class BlockBuilder:
    """Builds one block from entries that are added in key order."""

    cdef uint8_t* data
    cdef Py_ssize_t size, capacity, count, restart_interval
    cdef list restarts
    cdef readonly bytes last_key

    def __cinit__(self, Py_ssize_t restart_interval):
        self.restart_interval = max(restart_interval, 1)
        self.restarts = [0]
        self.last_key = b""

    def __dealloc__(self):
        PyMem_Free(self.data)

    cpdef int add(self, bytes key, bytes value) except -1:
        cdef const uint8_t* new = bytes_data(key)
        cdef const uint8_t* old = bytes_data(self.last_key)
        cdef Py_ssize_t key_size = PyBytes_Size(key), value_size = PyBytes_Size(value)
        cdef Py_ssize_t old_size = PyBytes_Size(self.last_key), shared = 0
        cdef uint8_t* out = self.reserve(3 * MAX_VARINT_SIZE + key_size + value_size)
        if self.count and not precedes(old, old_size, new, key_size):
            raise ValueError("the keys are out of order")
        if self.count % self.restart_interval:
            while shared < min(key_size, old_size) and new[shared] == old[shared]:
                shared += 1
        elif self.count:
            self.restarts.append(self.size)
        out = put_varint(put_varint(put_varint(out, shared), key_size - shared), value_size)
        out = put_bytes(out, new + shared, key_size - shared)
        self.size = put_bytes(out, bytes_data(value), value_size) - self.data
        self.count += 1
        self.last_key = key
        return 0

    def fill(self, first, rest, Py_ssize_t block_size):
        """Add the entry `first`, then entries from the iterator `rest` until the block is full.

        Returns the entry that must start the next block, or None if `rest` ran out. An entry also
        starts a new block if it has at least twice `block_size` bytes, or if its value is not
        bytes.
        """
        self.add(first[0], first[1])
        for entry in rest:
            key, value = entry
            if (
                self.size + 4 * len(self.restarts) + 4 >= block_size
                or type(value) is not bytes
                or len(key) + len(value) >= 2 * block_size
            ):
                return entry
            self.add(key, value)
        return None

    def finish(self):
        """Append the restart offsets, and return the encoded block."""
        cdef uint8_t* out = self.reserve(4 * len(self.restarts) + 4)
        cdef uint32_t number
        for number in [*self.restarts, len(self.restarts)]:
            out = put_bytes(out, &number, 4)
        return bytes_between(self.data, out)

    cdef uint8_t* reserve(self, Py_ssize_t extra) except NULL:
        """Make room for `extra` more bytes, and return where they go."""
        cdef void* grown
        if self.size + extra > self.capacity:
            grown = PyMem_Realloc(self.data, 2 * self.size + extra)
            if grown == NULL:
                raise MemoryError
            self.data, self.capacity = <uint8_t*>grown, 2 * self.size + extra
        return self.data + self.size
