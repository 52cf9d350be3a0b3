"""Checks each tensor that is given to a draft, notes it down, and turns it into items for a sink.

Compiled because for a small tensor, Python's work would cost more than moving the bytes.
"""

import numpy as np

cimport cython
from cpython.bytes cimport PyBytes_AsString, PyBytes_Size
from cpython.set cimport PySet_Add
from cpython.unicode cimport PyUnicode_AsEncodedString

from tsckpt._kernels.encoding._item cimport WriteItem, new_item

from tsckpt._api.slices import SLICE_TYPES, accept_slice, is_worth_borrowing
from tsckpt._core.dtypes import BY_NAME, STRING
from tsckpt._core.errors import WHILE_SAVING, CheckpointError, add_context
from tsckpt._core.limits import MAX_NAME_BYTES
from tsckpt._core.names import encode_name
from tsckpt._core.text import is_unicode
from tsckpt._formats.ledger import name_is_taken
from tsckpt._transfer.workers import SMALL_BYTES
from tsckpt._values.arrays import to_elements
from tsckpt._values.pieces import LazyTensor, Tie, array_in

cdef object ndarray = np.ndarray, new_array = np.array, empty = np.empty
cdef object INT64_MIN = np.iinfo(np.int64).min, INT64_MAX = np.iinfo(np.int64).max
cdef dict SCALAR_DTYPES = {
    bool: BY_NAME["bool"],
    int: BY_NAME["int64"],
    float: BY_NAME["float64"],
    str: STRING,
    bytes: STRING,
}
cdef Py_ssize_t max_name_bytes = MAX_NAME_BYTES, small_bytes = SMALL_BYTES


cdef enum:
    MAX_ORDINARY_NAME_BYTES = 1000
    MAX_HELD_BYTES = 512 << 10
    BYTES_PER_ITEM = 256  # that one takes beside its elements


@cython.final
cdef class Intake:
    """Its errors name the checkpoint `path`. A refused tensor leaves the ledger as it was."""

    cdef object path, writer, ledger
    cdef bint borrow
    cdef set names
    cdef list held
    cdef Py_ssize_t held_bytes
    cdef object last_numpy_dtype, last_dtype  # of the last array of numbers
    cdef object last_limit  # the sink's `max_unprepared_bytes` for that

    def __init__(self, path, writer, ledger, bint borrow):
        self.path, self.writer, self.ledger, self.borrow = path, writer, ledger, borrow
        self.names, self.held = ledger.names, []

    def items(self, pairs):
        """An iterator of the items for (name, value) pairs.

        It takes each pair only when the last one's items have been used, and holds on to nothing,
        so that a generator's tensors need not fit in memory together.
        """
        cdef Items items = Items.__new__(Items)
        items.intake, items.pairs, items.waiting = self, iter(pairs), []
        return items

    def hold(self, name, value):
        """Takes a copy of a small array of numbers, unless enough wait. Says whether it did.

        The copies are later written as one batch. If this raises, nothing is lost.
        """
        if type(value) is not ndarray or type(name) is not str or self.held_bytes > MAX_HELD_BYTES:
            return False
        cdef Py_ssize_t size = value.nbytes
        dtype = value.dtype
        if size >= small_bytes or (dtype is not self.last_numpy_dtype and dtype.hasobject):
            return False
        taken = self.take(name, value.copy())
        if type(taken) is WriteItem:
            self.held.append(taken)
        else:
            self.held += taken
        self.held_bytes += size + BYTES_PER_ITEM
        return True

    def release(self):
        """Gives the items that `hold` has taken."""
        held, self.held, self.held_bytes = self.held, [], 0
        return held

    cpdef take(self, name, value):
        """Gives the tensor's one item, or a list of those that the sink has prepared."""
        try:
            return self.accept(name, key_of(name), value)
        except CheckpointError as error:
            add_context(error, self.path, name, WHILE_SAVING)
            raise

    cdef accept(self, name, bytes key, value):
        cdef WriteItem item
        if type(value) is ndarray and value.dtype is self.last_numpy_dtype:
            item = new_item(key, self.last_dtype, value.shape, value, self.borrow)
        elif type(value) in SCALAR_DTYPES:
            item = self.scalar_item(key, value)
        elif isinstance(value, SLICE_TYPES):
            return accept_slice(key, value, self.writer, self.ledger, self.borrow)
        elif type(value) is Tie:
            return self.accept_tie(name, key, value)
        else:
            item = self.whole_item(key, value)
        if item.dtype is self.last_dtype and size_of(item) <= self.last_limit:
            if is_ordinary(name, key):
                self.record(key)
                return item
        items = self.writer.prepare(item)
        self.record(key)
        return items

    cdef accept_tie(self, name, bytes key, tie):
        if key in self.names:
            raise name_is_taken()
        if not self.writer.tie(key, key_of(tie.first), array_in(tie).nbytes):
            return self.accept(name, key, tie.value)
        self.record(key)
        return []

    cdef int record(self, bytes key) except -1:
        """The ledger's `record_whole`, without the cost of calling into Python."""
        cdef Py_ssize_t count = len(self.names)
        PySet_Add(self.names, key)
        if len(self.names) == count:
            raise name_is_taken()

    cdef WriteItem scalar_item(self, bytes key, value):
        """What `whole_item` gives, at a fraction of its cost."""
        dtype = SCALAR_DTYPES[type(value)]
        if dtype is STRING:
            if type(value) is str and not is_unicode(value):
                return self.whole_item(key, value)
            array = empty((), object)
            array[()] = value.encode() if type(value) is str else value
        elif type(value) is int and not INT64_MIN <= value <= INT64_MAX:
            return self.whole_item(key, value)
        else:
            array = new_array(value) if type(value) is bool else value
            if dtype is not self.last_dtype:
                self.note_dtype(dtype)
        return new_item(key, dtype, (), array, self.borrow)

    cdef note_dtype(self, dtype):
        self.last_numpy_dtype, self.last_dtype = dtype.numpy, dtype
        self.last_limit = self.writer.max_unprepared_bytes(dtype)

    cdef WriteItem whole_item(self, bytes key, value):
        if isinstance(value, LazyTensor):
            array, dtype, is_borrowed = value, value.dtype, True
        else:
            array, dtype = to_elements(value)
            is_borrowed = self.borrow and is_worth_borrowing(array, value)
        if dtype is not self.last_dtype and dtype.kind != "O":
            self.note_dtype(dtype)
        return new_item(key, dtype, array.shape, array, is_borrowed)


@cython.final
cdef class Items:
    cdef Intake intake
    cdef object pairs
    cdef list waiting  # with the next one last

    def __iter__(self):
        return self

    def __next__(self):
        while not self.waiting:
            name, value = next(self.pairs)
            taken = self.intake.take(name, value)
            if type(taken) is WriteItem:
                return taken
            self.waiting, taken, value = taken[::-1], None, None
        return self.waiting.pop()


cdef inline size_of(WriteItem item):
    return 8 if type(item.value) is float or type(item.value) is int else item.value.nbytes


cdef bint is_ordinary(name, bytes key) except -1:
    """As `FormatWriter.max_unprepared_bytes` defines it. A printable name has no zero and no stray byte."""
    cdef const char* text = PyBytes_AsString(key)
    cdef Py_ssize_t i, size = PyBytes_Size(key)
    if not 0 < size <= MAX_ORDINARY_NAME_BYTES or (text[0] == text[1] == ord("_")):
        return False
    for i in range(size):
        if <signed char>text[i] <= 0:
            return name.isprintable()
    return True


cdef bytes key_of(name):
    """What `encode_name` gives. That is called only to refuse a name, as calling it is slow."""
    cdef bytes key
    try:
        key = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return encode_name(name)
    return key if len(key) <= max_name_bytes else encode_name(name)
