"""Saves the states of PyTorch, JAX and NumPy, and opens checkpoints without their frameworks."""

from typing import TYPE_CHECKING

from tsckpt import _kernels, errors  # noqa: F401
from tsckpt._core.on_demand import importing_on_demand, is_the_command

__version__ = "0.2.0"
__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "Part",
    "Piece",
    "StoredTensor",
    "TensorSlice",
    "Variant",
    "Writer",
    "commit_parts",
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
    "save_part",
]

if TYPE_CHECKING:
    from tsckpt import compat as compat
    from tsckpt import dask as dask
    from tsckpt import data as data
    from tsckpt import jax as jax
    from tsckpt import lightning as lightning
    from tsckpt import ops
    from tsckpt import tensor_util as tensor_util
    from tsckpt import tools as tools
    from tsckpt import torch as torch
    from tsckpt._api.copy_slice import copy_slice
    from tsckpt._api.loading import load
    from tsckpt._api.parts import Part, commit_parts, save_part
    from tsckpt._api.reader import Checkpoint, open
    from tsckpt._api.stored import StoredTensor
    from tsckpt._api.writer import Writer, save
    from tsckpt._core.quantized import qint8, qint16, qint32, quint8, quint16
    from tsckpt._core.slices import TensorSlice
    from tsckpt._training.manager import CheckpointManager
    from tsckpt._values.pieces import Piece
    from tsckpt._values.variant import Variant
else:
    __getattr__, __dir__ = importing_on_demand(
        __name__,
        {
            "_api.copy_slice": "copy_slice",
            "_api.loading": "load",
            "_api.parts": "Part commit_parts save_part",
            "_api.reader": "Checkpoint open",
            "_api.stored": "StoredTensor",
            "_api.writer": "Writer save",
            "_core.quantized": "qint8 qint16 qint32 quint8 quint16",
            "_core.slices": "TensorSlice",
            "_training.manager": "CheckpointManager",
            "_values.pieces": "Piece",
            "_values.variant": "Variant",
        },
        "compat dask data jax lightning ops tensor_util tools torch",
    )
    # A program may later save in a signal's handler, or give up the right to read these files. So
    # only the command, which is soon over, waits until it needs them.
    if not is_the_command():
        from tsckpt import _eager  # noqa: F401
