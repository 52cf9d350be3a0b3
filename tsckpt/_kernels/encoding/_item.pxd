cimport cython


@cython.final
cdef class WriteItem:
    cdef readonly bytes name
    cdef readonly object dtype
    cdef readonly tuple shape
    cdef readonly tuple extents
    cdef object value  # an array, or a Python float or int that is not yet converted to one
    cdef readonly bint is_borrowed


cdef WriteItem new_item(bytes name, object dtype, tuple shape, object array, bint is_borrowed)
