"""Tensor checkpoints for NumPy, in TensorFlow's V1 and V2 formats, without TensorFlow."""

from tsckpt import errors, ops
from tsckpt._dtypes import qint8, qint16, qint32, quint8, quint16
from tsckpt._reader import Checkpoint, load, open
from tsckpt._slices import TensorSlice, copy_slice
from tsckpt._stored import StoredTensor
from tsckpt._values import Piece
from tsckpt._variant import Variant
from tsckpt._writer import Writer, save

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Piece",
    "StoredTensor",
    "TensorSlice",
    "Variant",
    "Writer",
    "copy_slice",
    "errors",
    "load",
    "open",
    "ops",
    "qint8",
    "qint16",
    "qint32",
    "quint8",
    "quint16",
    "save",
]
