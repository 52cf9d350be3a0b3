"""Saves the states of PyTorch, JAX and NumPy, and opens checkpoints without their frameworks."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tsckpt import _kernels, errors, ops  # noqa: F401
from tsckpt._api.checkpoint import Checkpoint, open
from tsckpt._api.copy_slice import copy_slice
from tsckpt._api.loading import load
from tsckpt._api.parts import Part, commit_parts, save_part
from tsckpt._api.saving import Writer, save
from tsckpt._api.stored import StoredTensor
from tsckpt._core.dtypes import qint8, qint16, qint32, quint8, quint16
from tsckpt._core.slices import TensorSlice
from tsckpt._training.manager import CheckpointManager
from tsckpt._values.pieces import Piece
from tsckpt._values.variant import Variant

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

# These are imported on first use, since some need a framework that may not be installed.
_SUBMODULES = {
    "compat",
    "dask",
    "data",
    "jax",
    "lightning",
    "tensor_util",
    "tools",
    "torch",
    "transformers",
}

if TYPE_CHECKING:
    from tsckpt import compat as compat
    from tsckpt import dask as dask
    from tsckpt import data as data
    from tsckpt import jax as jax
    from tsckpt import lightning as lightning
    from tsckpt import tensor_util as tensor_util
    from tsckpt import tools as tools
    from tsckpt import torch as torch
    from tsckpt import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in _SUBMODULES:
            raise AttributeError(f"module 'tsckpt' has no attribute {name!r}")
        return importlib.import_module(f"tsckpt.{name}")
