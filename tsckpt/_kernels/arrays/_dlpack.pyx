"""Lets NumPy import DLPack tensors whose element type it does not know, such as bfloat16."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, uint8_t


# The leading members of DLPack's DLManagedTensor.
cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t rank
    uint8_t type_code


cdef enum:
    UNSIGNED = 1


def type_code(capsule):
    """Return the DLPack type code of the tensor in `capsule`."""
    return (<Tensor*>PyCapsule_GetPointer(capsule, "dltensor")).type_code


def relabel_as_unsigned(capsule):
    """Mark the tensor in `capsule` as holding unsigned integers of the same width.

    Only the description changes, which belongs to the consumer. The elements are untouched.
    """
    (<Tensor*>PyCapsule_GetPointer(capsule, "dltensor")).type_code = UNSIGNED
