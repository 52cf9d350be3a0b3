"""Memory helpers for the kernels: views of Python buffers, and a growable array of C structs.

`View` stands in for Cython's typed memoryviews, which need a format string that bfloat16 and float8
arrays cannot provide.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_C_CONTIGUOUS,
    PyBUF_FORMAT,
    PyBUF_SIMPLE,
    PyBUF_STRIDES,
    PyBUF_WRITABLE,
    PyBuffer_FillInfo,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset, strcmp


@cython.final
cdef class View:
    """An acquired Python buffer. The memory stays valid for as long as the view is alive."""

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)


cdef View acquire(object owner, int flags):
    cdef View view = View.__new__(View)
    PyObject_GetBuffer(owner, &view.buffer, flags)
    view.data = <uint8_t*>view.buffer.buf
    view.size = view.buffer.len
    return view


cdef View readable(object source):
    """Return a read-only view of a contiguous buffer."""
    return acquire(source, PyBUF_SIMPLE)


cdef View writable(object target):
    """Return a writable view of a contiguous buffer."""
    return acquire(target, PyBUF_WRITABLE)


cdef View strided(object array, bint write):
    """Return a view of an array with any strides."""
    return acquire(array, PyBUF_STRIDES | (PyBUF_WRITABLE if write else 0))


cdef View objects(object array, bint write):
    """Return a view of the object pointers in a C-contiguous array of dtype `object`."""
    cdef int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (PyBUF_WRITABLE if write else 0)
    cdef View view = acquire(array, flags)
    if strcmp(view.buffer.format, "O") != 0:
        raise TypeError("expected an array of objects")
    return view


@cython.final
cdef class OwnedMemory:
    """Exposes the bytes at an address as a writable buffer, and keeps their owner alive."""

    cdef void* data
    cdef Py_ssize_t size
    cdef object owner

    def __cinit__(self, size_t address, Py_ssize_t size, owner):
        self.data, self.size, self.owner = <void*>address, size, owner

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.data, self.size, False, flags)


cdef object memoryview_at(const uint8_t* data, Py_ssize_t size, object owner):
    """Return a view that stays valid even in a traceback that outlives the caller."""
    return memoryview(OwnedMemory(<size_t>data, size, owner))


@cython.final
cdef class Records:
    """A growable array of fixed-size C records."""

    def __cinit__(self, Py_ssize_t record_size):
        self.record_size = record_size

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef void* add(self, Py_ssize_t count) except NULL:
        """Append `count` zeroed records and return the first. Earlier records may move."""
        cdef Py_ssize_t capacity = 2 * self.count + count + 1
        cdef void* grown
        if self.count + count >= self.capacity:
            grown = PyMem_Realloc(self.data, capacity * self.record_size)
            if grown == NULL:
                raise MemoryError
            self.data, self.capacity = <uint8_t*>grown, capacity
        self.count += count
        return memset(
            self.data + (self.count - count) * self.record_size, 0, count * self.record_size
        )


cdef extern from "system.h":
    void advise_huge_pages(size_t address, size_t size)


def prefer_huge_pages(size_t address, size_t size):
    """Ask for huge pages in new memory, as NumPy does, so that it is quicker to fill."""
    advise_huge_pages(address, size)


# NumPy refuses a DLPack tensor of a type that it does not know, such as bfloat16. These two
# functions let it import one as unsigned integers.


cdef struct DlpackTensor:  # the leading members of DLPack's DLManagedTensor
    void* data
    int32_t device_type
    int32_t device_id
    int32_t rank
    uint8_t type_code


cdef enum:
    DLPACK_UNSIGNED = 1


def dlpack_type_code(capsule):
    """Return the DLPack type code of the tensor in `capsule`."""
    return (<DlpackTensor*>PyCapsule_GetPointer(capsule, "dltensor")).type_code


def relabel_as_unsigned(capsule):
    """Mark the tensor in `capsule` as holding unsigned integers of the same width.

    Only the description changes, which belongs to the consumer. The elements are untouched.
    """
    (<DlpackTensor*>PyCapsule_GetPointer(capsule, "dltensor")).type_code = DLPACK_UNSIGNED
