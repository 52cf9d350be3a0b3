"""Checks a slice that is given to a draft, notes it down, and turns it into items for a sink."""

from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Extents, Shape, box_of, extents_for, shape_of
from tsckpt._formats.ledger import Ledger
from tsckpt._formats.writer import FormatWriter
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._transfer.workers import SMALL_BYTES
from tsckpt._values.arrays import is_copy, to_elements
from tsckpt._values.pieces import Elements, Piece, box_of_piece


class Sliced:
    """A slice as TensorFlow's ops give it. Unlike a `Piece`, it is stored just as it is spelt."""

    def __init__(self, array: Any, shape: Shape, extents: Extents) -> None:
        self.array, self.shape, self.extents = array, shape, extents


SLICE_TYPES = (Piece, Sliced)


def accept_slice(
    key: bytes, value: Piece | Sliced, writer: FormatWriter, ledger: Ledger, borrow: bool
) -> list[WriteItem]:
    array, dtype = to_elements(value.array)
    is_borrowed = borrow and is_worth_borrowing(array, value.array)
    item = WriteItem(key, dtype, value.shape, None, array, is_borrowed)
    if isinstance(value, Piece):
        return _accept_piece(item, value, writer, ledger)
    return _accept_sliced(item, value.extents, writer, ledger)


def is_worth_borrowing(array: Elements, value: Any) -> bool:
    """A framework that gives only copies would have all of its tensors in memory twice."""
    return array.nbytes < SMALL_BYTES or not is_copy(array, value)


def _accept_piece(
    item: WriteItem, piece: Piece, writer: FormatWriter, ledger: Ledger
) -> list[WriteItem]:
    shape, box = item.shape, box_of_piece(piece, item.array.shape)
    if 0 in shape:  # an empty tensor is stored whole, for the first of its pieces
        item = item.part(None, np.empty(shape, item.dtype.numpy))
        is_needed = item.name not in ledger.names
    else:
        item = item.part(extents_for(box, shape), item.array)
        is_needed = item.array.size > 0
    items = writer.prepare(item)
    ledger.record_slice(item.name, item.dtype.code, shape, box)
    return items if is_needed else []


def _accept_sliced(
    item: WriteItem, extents: Extents, writer: FormatWriter, ledger: Ledger
) -> list[WriteItem]:
    box, shape = box_of(extents, item.shape), item.array.shape
    if shape != shape_of(box):
        raise InvalidArgumentError(f"it has shape {shape}, but its slice has {shape_of(box)}")
    items = writer.prepare(item.part(extents, item.array))
    ledger.record_slice(item.name, item.dtype.code, item.shape, box)
    return items
