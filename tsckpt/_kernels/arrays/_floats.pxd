from libc.stdint cimport uint8_t


cdef bint round_floats(const uint8_t* source, uint8_t* out, Py_ssize_t count) noexcept nogil
