from libc.stdint cimport int32_t, int64_t, uint32_t


cdef class Entry:
    cdef public int32_t dtype
    cdef public tuple shape
    cdef public int32_t shard
    cdef public int64_t offset
    cdef public int64_t size
    cdef public uint32_t masked_crc
    cdef public tuple slices
    cdef public bytes other_fields

    cpdef bytes encode(self)
