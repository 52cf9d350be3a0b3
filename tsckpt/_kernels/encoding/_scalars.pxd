from libc.stdint cimport uint8_t, uint32_t


cdef Py_ssize_t put_number(uint8_t* out, object number, uint32_t* crc) except -1
cdef Py_ssize_t put_string(uint8_t* out, const uint8_t* text, uint32_t size, uint32_t* crc) noexcept
