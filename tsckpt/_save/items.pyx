"""Converts (name, tensor) pairs to the `WriteItem`s that a format's writer takes.

Compiled because for a small tensor, Python's work would cost more than moving the bytes.
"""

import numpy as np

cimport cython
from cpython.bytes cimport PyBytes_AsString, PyBytes_Size
from cpython.set cimport PySet_Add
from cpython.unicode cimport PyUnicode_AsEncodedString

from tsckpt._kernels.encoding._item cimport WriteItem, new_item

from tsckpt._core.dtypes import BY_NAME, STRING
from tsckpt._core.errors import WHILE_SAVING, CheckpointError, InvalidArgumentError, add_context
from tsckpt._core.limits import MAX_NAME_BYTES
from tsckpt._core.names import encode_name
from tsckpt._core.slices import box_of, extents_for, shape_of
from tsckpt._core.text import is_unicode
from tsckpt._formats.writer import name_is_taken
from tsckpt._transfer.workers import SMALL_BYTES
from tsckpt._values.arrays import is_copy, to_elements
from tsckpt._values.pieces import LazyTensor, Piece, Tie, box_of_piece, unwrap_array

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
    MAX_BUFFERED_BYTES = 512 << 10
    BYTES_PER_ITEM = 256  # the memory that an item takes beside its elements


class VerbatimSlice:
    """A slice as TensorFlow's ops take it. Unlike a `Piece`'s, its extents are stored as given."""

    def __init__(self, array, shape, extents):
        self.array, self.shape, self.extents = array, shape, extents


cdef tuple SLICE_TYPES = (Piece, VerbatimSlice)


@cython.final
cdef class ItemConverter:
    """Views each tensor as an array, has the writer check it, and adds it to the validator.

    Errors name the checkpoint `path`. A tensor that is refused leaves the validator as it was.
    """

    cdef object path, writer, validator
    cdef bint borrow
    cdef set names
    cdef list buffered
    cdef Py_ssize_t buffered_bytes
    cdef object last_numpy_dtype, last_dtype  # of the last array of numbers
    cdef object last_limit  # the writer's `max_unprepared_bytes` for that

    def __init__(self, path, writer, validator, bint borrow):
        self.path, self.writer, self.validator, self.borrow = path, writer, validator, borrow
        self.names, self.buffered = validator.names, []

    def items(self, pairs):
        """Return an iterator of the items for (name, value) pairs.

        It takes each pair only when the last one's items have been used, and holds on to nothing,
        so that a generator's tensors need not fit in memory together.
        """
        cdef Items items = Items.__new__(Items)
        items.converter, items.pairs, items.pending = self, iter(pairs), []
        return items

    def try_buffer(self, name, value):
        """Buffer a copy of a small array of numbers if there is room, and return whether it did.

        The copies are later written as one batch. If this raises, the buffer is unchanged.
        """
        cdef bint is_full = self.buffered_bytes > MAX_BUFFERED_BYTES
        if is_full or type(value) is not ndarray or type(name) is not str:
            return False
        cdef Py_ssize_t size = value.nbytes
        dtype = value.dtype
        if size >= small_bytes or (dtype is not self.last_numpy_dtype and dtype.hasobject):
            return False
        converted = self.convert(name, value.copy())
        if type(converted) is WriteItem:
            self.buffered.append(converted)
        else:
            self.buffered += converted
        self.buffered_bytes += size + BYTES_PER_ITEM
        return True

    def take_buffered(self):
        """Return the buffered items, and empty the buffer."""
        buffered, self.buffered, self.buffered_bytes = self.buffered, [], 0
        return buffered

    cdef convert(self, name, value):
        """Return a tensor's one item, or a list of items. Errors name the tensor."""
        try:
            return self.convert_by_type(name, key_of(name), value)
        except CheckpointError as error:
            add_context(error, self.path, name, WHILE_SAVING)
            raise

    cdef convert_by_type(self, name, bytes key, value):
        cdef WriteItem item
        if type(value) is ndarray and value.dtype is self.last_numpy_dtype:
            item = new_item(key, self.last_dtype, value.shape, value, self.borrow)
        elif type(value) in SCALAR_DTYPES:
            item = self.scalar_item(key, value)
        elif isinstance(value, SLICE_TYPES):
            return self.convert_slice(key, value)
        elif type(value) is Tie:
            return self.convert_tie(name, key, value)
        else:
            item = self.whole_item(key, value)
        if item.dtype is self.last_dtype and size_of(item) <= self.last_limit:
            if is_ordinary(name, key):
                self.add_name(key)
                return item
        items = self.writer.prepare(item)
        self.add_name(key)
        return items

    cdef convert_slice(self, bytes key, value):
        array, dtype = to_elements(value.array)
        shape, is_needed = value.shape, True
        is_borrowed = self.borrow and is_worth_borrowing(array, value.array)
        if not isinstance(value, Piece):
            extents = value.extents
            box = box_of(extents, shape)
            if array.shape != shape_of(box):
                reason = f"it has shape {array.shape}, but its slice has {shape_of(box)}"
                raise InvalidArgumentError(reason)
        elif 0 in shape:  # an empty tensor is stored whole, for the first of its pieces
            box, extents = box_of_piece(value, array.shape), None
            array, is_needed = empty(shape, dtype.numpy), key not in self.names
        else:
            box = box_of_piece(value, array.shape)
            extents, is_needed = extents_for(box, shape), array.size > 0
        items = self.writer.prepare(WriteItem(key, dtype, shape, extents, array, is_borrowed))
        self.validator.add_slice(key, dtype.code, shape, box)
        return items if is_needed else []

    cdef convert_tie(self, name, bytes key, tie):
        if key in self.names:
            raise name_is_taken()
        if not self.writer.tie(key, key_of(tie.first), unwrap_array(tie).nbytes):
            return self.convert_by_type(name, key, tie.value)
        self.add_name(key)
        return []

    cdef int add_name(self, bytes key) except -1:
        """Do what `Validator.add_whole` does, without the cost of calling into Python."""
        cdef Py_ssize_t count = len(self.names)
        PySet_Add(self.names, key)
        if len(self.names) == count:
            raise name_is_taken()

    cdef WriteItem scalar_item(self, bytes key, value):
        """Return what `whole_item` would for a Python scalar, at a fraction of the cost."""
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
    cdef ItemConverter converter
    cdef object pairs
    cdef list pending  # with the next one last

    def __iter__(self):
        return self

    def __next__(self):
        while not self.pending:
            name, value = next(self.pairs)
            converted = self.converter.convert(name, value)
            if type(converted) is WriteItem:
                return converted
            self.pending, converted, value = converted[::-1], None, None
        return self.pending.pop()


cdef bint is_worth_borrowing(array, value) except -1:
    """Return False for a large temporary copy: keeping those would double the state in memory."""
    return array.nbytes < small_bytes or not is_copy(array, value)


cdef inline size_of(WriteItem item):
    return 8 if type(item.value) is float or type(item.value) is int else item.value.nbytes


cdef bint is_ordinary(name, bytes key) except -1:
    """Return whether a name is ordinary, as `FormatWriter.max_unprepared_bytes` defines that."""
    cdef const char* text = PyBytes_AsString(key)
    cdef Py_ssize_t i, size = PyBytes_Size(key)
    if not 0 < size <= MAX_ORDINARY_NAME_BYTES or (text[0] == text[1] == ord("_")):
        return False
    for i in range(size):
        if <signed char>text[i] <= 0:
            return name.isprintable()  # and so has no zero byte, and no invalid UTF-8
    return True


cdef bytes key_of(name):
    """Encode a name as `encode_name` does. That is slower, so it is called only for its errors."""
    cdef bytes key
    try:
        key = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return encode_name(name)
    return key if len(key) <= max_name_bytes else encode_name(name)
