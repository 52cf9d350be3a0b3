"""Checks a slice that is given to a draft, notes it down, and turns it into items for a sink."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Extents, Shape, box_of, extents_for, shape_of
from tsckpt._formats.ledger import Ledger
from tsckpt._formats.sink import Sink
from tsckpt._kernels._item import Item
from tsckpt._values.arrays import Piece, box_of_piece, to_array


@dataclass(frozen=True)
class Sliced:
    """A slice as TensorFlow's ops give it. Unlike a `Piece`, it is stored just as it is spelt."""

    array: Any
    shape: Shape
    extents: Extents


SLICE_TYPES = (Piece, Sliced)


def accept_slice(key: bytes, value: Piece | Sliced, sink: Sink, ledger: Ledger) -> list[Item]:
    if isinstance(value, Piece):
        return _accept_piece(key, value, sink, ledger)
    return _accept_sliced(key, value, sink, ledger)


def _accept_piece(key: bytes, piece: Piece, sink: Sink, ledger: Ledger) -> list[Item]:
    array, dtype = to_array(piece.array)
    shape, box = piece.shape, box_of_piece(piece, array.shape)
    if 0 in shape:  # an empty tensor is stored whole, for the first of its pieces
        item = Item(key, dtype, shape, None, np.empty(shape, dtype.numpy))
        is_needed = key not in ledger.names
    else:
        item = Item(key, dtype, shape, extents_for(box, shape), array)
        is_needed = array.size > 0
    items = sink.prepare(item)
    ledger.record_slice(key, dtype.code, shape, box)
    return items if is_needed else []


def _accept_sliced(key: bytes, sliced: Sliced, sink: Sink, ledger: Ledger) -> list[Item]:
    array, dtype = to_array(sliced.array)
    box = box_of(sliced.extents, sliced.shape)
    if array.shape != shape_of(box):
        raise InvalidArgumentError(f"it has shape {array.shape}, but its slice has {shape_of(box)}")
    items = sink.prepare(Item(key, dtype, sliced.shape, sliced.extents, array))
    ledger.record_slice(key, dtype.code, sliced.shape, box)
    return items
