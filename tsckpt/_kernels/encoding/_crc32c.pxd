from libc.stdint cimport uint8_t, uint32_t, uint64_t


cdef uint32_t extend(uint32_t crc, const uint8_t* data, size_t size) noexcept nogil
cdef bint can_copy_with_crc() noexcept nogil
cdef uint32_t copy_with_crc(uint8_t* to, const uint8_t* data, size_t size) noexcept nogil
cpdef uint32_t combine(uint32_t head, uint32_t tail, uint64_t tail_size) noexcept nogil
cpdef uint32_t mask(uint32_t crc) noexcept nogil
cpdef uint32_t unmask(uint32_t masked) noexcept nogil
