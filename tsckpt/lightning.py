"""A checkpoint plug-in for the `Trainer` of both `lightning` and `pytorch_lightning`."""

import contextlib
import importlib
import importlib.util
import os
from typing import Any

import torch

from tsckpt._api.saving import save
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._core.versions import require_supported
from tsckpt._formats.opening import open_reader
from tsckpt._restore.nested import read_nested
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect
from tsckpt._storage.paths import join, split
from tsckpt._values import leaf_types

__all__ = ["CheckpointIO"]

_PREFIX = "state"  # the V2 prefix within a checkpoint's folder
_PLUGINS = {"lightning": "lightning.fabric.plugins", "lightning_fabric": "lightning_fabric.plugins"}
# Each package's `Trainer` requires its own base class, so inherit from all that are installed.
_INSTALLED = list(filter(importlib.util.find_spec, _PLUGINS)) or ["lightning"]
_BASES = [importlib.import_module(_PLUGINS[package]).CheckpointIO for package in _INSTALLED]


class CheckpointIO(*_BASES):  # type: ignore[misc]
    """A Lightning plug-in that saves with tsckpt. Use it as `Trainer(plugins=[CheckpointIO()])`.

    Lightning finds its checkpoints by name, so each is a folder, such as `last.ckpt/`, that holds a
    V2 checkpoint. The plug-in also loads Lightning's own `.ckpt` files.

    Args:
        durable: Whether to sync each save, so that it survives a power loss.
        threads: The most threads to read or write with. The default is the usable CPUs, up to 8.

    Raises:
        UnimplementedError: Lightning is older than 2.4, or PyTorch is older than 2.5.

    Example:
        >>> from tsckpt.lightning import CheckpointIO
        >>> plugin = CheckpointIO()
        >>> plugin.save_checkpoint({"epoch": 3}, "last.ckpt")  # a Trainer makes these calls
        >>> plugin.load_checkpoint("last.ckpt")
        {'epoch': 3}
    """

    def __init__(self, *, durable: bool = True, threads: int | None = None) -> None:
        for package in "torch", *_INSTALLED:
            require_supported(package)
        self._durable, self._threads = durable, threads

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None
    ) -> None:
        """Save a checkpoint, replacing any at `path`. A crash leaves the old or the new one intact.

        Args:
            checkpoint: Lightning's checkpoint dict.
            path: The folder to save it as.
            storage_options: Options for the fsspec file system, if `path` is a URL.

        Raises:
            InvalidArgumentError: A value, such as a class among the hyperparameters, would have to
                be pickled.
        """
        fs, folder = connect(path, storage_options)
        is_new = fs.abilities.rename and (os.path.islink(folder) or not fs.is_folder(folder))
        # A new folder is written under a hidden name, or Lightning could resume from an empty one.
        target = _hidden_name(folder) if is_new else folder
        save(
            fs.address(join(target, _PREFIX)),
            checkpoint,
            durable=self._durable,
            threads=self._threads,
            storage_options=storage_options,
        )
        if is_new:
            fs.remove(folder)  # a symbolic link, or a file that `torch.save` wrote
            fs.rename(target, folder)
            if self._durable:
                fs.sync_folder(split(folder)[0] or os.curdir)

    def load_checkpoint(
        self, path: Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint.

        Args:
            path: A folder that this plug-in saved, or one of Lightning's own files.
            map_location: The device for the tensors, by default the CPU.
            weights_only: Ignored, since no code from a file is ever run.

        Returns:
            Lightning's checkpoint dict.

        Raises:
            InvalidArgumentError: `map_location` is a function or a dict.
            CheckpointNotFoundError: There is no such checkpoint.
            DataLossError: A file is damaged.
        """
        if not isinstance(map_location, str | int | torch.device | None):
            raise InvalidArgumentError("map_location must be a device, not a function or a dict")
        device = torch.device("cpu" if map_location is None else map_location)

        def leaf_type_for(saved: str) -> str:
            is_torch = leaf_types.is_torch_leaf_type(saved)
            return f"{leaf_types.TORCH}:{device}" if is_torch else leaf_types.ARRAY

        with contextlib.closing(open_reader(*connect(path), True, self._threads)) as reader:
            checkpoint: dict[str, Any] = read_nested(reader, None, None, leaf_type_for)
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        """Remove a checkpoint, if it exists.

        Args:
            path: The checkpoint's folder or file.
        """
        fs, folder = connect(path)
        if os.path.islink(folder) or not fs.is_folder(folder):
            fs.remove(folder)
            return
        if fs.abilities.rename:  # so that Lightning never finds a half-removed checkpoint
            _remove_folder(fs, hidden := _hidden_name(folder))
            fs.rename(folder, hidden)
            folder = hidden
        _remove_folder(fs, folder)


def _hidden_name(folder: str) -> str:
    """Return the hidden name beside a folder that it has while it is being written or removed."""
    parent, name = split(folder.rstrip("/"))
    return join(parent, f".{name}.tsckpt")


def _remove_folder(fs: FileSystem, folder: str) -> None:
    for name in fs.names_in(folder):
        fs.remove(join(folder, name))
    with contextlib.suppress(FileNotFoundError):
        fs.remove_folder(folder)
