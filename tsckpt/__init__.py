"""Checkpoints for PyTorch, JAX and NumPy, in TensorFlow's formats, safetensors and npz."""

import importlib
from typing import TYPE_CHECKING

from tsckpt import _kernels, errors, ops  # noqa: F401
from tsckpt._api.copy_slice import copy_slice
from tsckpt._api.parts import Part, commit_parts, save_part
from tsckpt._api.reader import Checkpoint, load, open
from tsckpt._api.stored import StoredTensor
from tsckpt._api.writer import Writer, save
from tsckpt._core.dtypes import qint8, qint16, qint32, quint8, quint16
from tsckpt._core.slices import TensorSlice
from tsckpt._training.manager import CheckpointManager
from tsckpt._values.arrays import Piece
from tsckpt._values.variant import Variant

__version__ = "0.1.0"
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
    from tsckpt import tensor_util as tensor_util
    from tsckpt import tools as tools
    from tsckpt import torch as torch
else:

    def __getattr__(name):
        """Imports the modules with heavier dependencies on first use."""
        if name in ("compat", "dask", "data", "jax", "lightning", "tensor_util", "tools", "torch"):
            return importlib.import_module(f"tsckpt.{name}")
        raise AttributeError(f"module 'tsckpt' has no attribute {name!r}")
