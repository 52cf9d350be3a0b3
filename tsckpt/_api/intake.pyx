"""Checks each tensor that is given to a draft, notes it down, and turns it into items for a sink.

Compiled because for a small tensor, Python's work would cost more than moving the bytes.
"""

import numpy as np

cimport cython
from cpython.set cimport PySet_Add
from cpython.unicode cimport PyUnicode_AsEncodedString

from tsckpt._kernels._item cimport Item, new_item

from tsckpt._api.slices import SLICE_TYPES, accept_slice
from tsckpt._core.errors import WHILE_SAVING, CheckpointError, add_context
from tsckpt._core.limits import MAX_NAME_BYTES
from tsckpt._core.names import encode_name
from tsckpt._formats.ledger import name_is_taken
from tsckpt._values.arrays import to_array
from tsckpt._values.lazy import Lazy

cdef object ndarray = np.ndarray
cdef Py_ssize_t max_name_bytes = MAX_NAME_BYTES


@cython.final
cdef class Intake:
    """An iterator of the items for (name, value) pairs, whose errors name the checkpoint `path`.

    It takes each pair only when the last one's items have been used, and holds on to nothing, so
    that a generator's tensors need not fit in memory together. A pair that is refused leaves the
    ledger as it was.
    """

    cdef object pairs, path, sink, ledger
    cdef object max_unprepared_bytes
    cdef set names
    cdef list waiting  # prepared items, with the next one last
    cdef object last_numpy_dtype, last_dtype  # of the last array of numbers

    def __init__(self, pairs, path, sink, ledger):
        self.pairs, self.path, self.sink, self.ledger = iter(pairs), path, sink, ledger
        self.names, self.waiting = ledger.names, []
        self.max_unprepared_bytes = sink.max_unprepared_bytes

    def __iter__(self):
        return self

    def __next__(self):
        while not self.waiting:
            name, value = next(self.pairs)
            try:
                item = self.accept(key_of(name), value)
            except CheckpointError as error:
                add_context(error, self.path, name, WHILE_SAVING)
                raise
            if item is not None:
                return item
            value = None
        return self.waiting.pop()

    cdef Item accept(self, bytes key, value):
        """Gives the tensor's item, unless the sink has prepared others, which then wait."""
        if type(value) is not ndarray and isinstance(value, SLICE_TYPES):
            self.waiting = accept_slice(key, value, self.sink, self.ledger)[::-1]
            return None
        item = self.whole_item(key, value)
        if len(key) and item.array.nbytes <= self.max_unprepared_bytes:
            self.record(key)
            return item
        items = self.sink.prepare(item)
        self.record(key)
        self.waiting = items[::-1]
        return None

    cdef int record(self, bytes key) except -1:
        """The ledger's `record_whole`, without the cost of calling into Python."""
        cdef Py_ssize_t count = len(self.names)
        PySet_Add(self.names, key)
        if len(self.names) == count:
            raise name_is_taken()

    cdef Item whole_item(self, bytes key, value):
        if type(value) is ndarray and value.dtype is self.last_numpy_dtype:
            array, dtype = value, self.last_dtype
        elif isinstance(value, Lazy):
            array, dtype = value, value.dtype
        else:
            array, dtype = to_array(value)
            if dtype.kind != "O":
                self.last_numpy_dtype, self.last_dtype = array.dtype, dtype
        return new_item(key, dtype, array.shape, array)


cdef bytes key_of(name):
    """What `encode_name` gives. That is called only to refuse a name, as calling it is slow."""
    cdef bytes key
    try:
        key = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return encode_name(name)
    return key if len(key) <= max_name_bytes else encode_name(name)
