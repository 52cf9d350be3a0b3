"""A checkpoint plug-in for the `Trainer` of both `lightning` and `pytorch_lightning`."""

import contextlib
import functools
import importlib
import importlib.util
from typing import Any

import torch

from tsckpt._core.errors import InvalidArgumentError, UnimplementedError, warn
from tsckpt._core.types import Path
from tsckpt._core.versions import require_supported
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.writer import WriteOptions
from tsckpt._restore.nested import read_nested
from tsckpt._storage.connect import absolute, connect
from tsckpt._trainers.files import PendingFile, torch_file
from tsckpt._trainers.lightning import folders
from tsckpt._trainers.lightning.callers import is_needed_at_once
from tsckpt._trainers.lightning.queue import SaveQueue
from tsckpt._values import leaf_types

__all__ = ["CheckpointIO"]

_PLUGINS = {"lightning": "lightning.fabric.plugins", "lightning_fabric": "lightning_fabric.plugins"}
# Each package's `Trainer` requires its own base class, so inherit from all that are installed.
_INSTALLED = list(filter(importlib.util.find_spec, _PLUGINS)) or ["lightning"]
_BASES = [importlib.import_module(_PLUGINS[package]).CheckpointIO for package in _INSTALLED]
# Only `load_from_checkpoint` reads these, and it never goes through a plug-in.
_HYPERPARAMETER_KEYS = (
    *("hyper_parameters", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_type"),
)


class CheckpointIO(*_BASES):  # type: ignore[misc]
    """A Lightning plug-in that writes ordinary `.ckpt` files atomically, and verifies them on load.

    Use it as `Trainer(plugins=[CheckpointIO()])`. It pickles a checkpoint as Lightning would, but
    its own loading runs nothing that a file names.

    Args:
        background: Whether a save returns once it has copied the tensors. A failure is then raised
            by a later call, at the latest when `fit` ends.
        durable: Whether to sync each save, so that it survives a power loss.
        threads: The most threads to read or write with. The default is the usable CPUs, up to 8.

    Raises:
        UnimplementedError: Lightning is older than 2.4, or PyTorch is older than 2.5.

    Example:
        >>> from tsckpt.lightning import CheckpointIO
        >>> plugin = CheckpointIO(background=True)
        >>> plugin.save_checkpoint({"epoch": 3}, "last.ckpt")  # a Trainer makes these calls
        >>> plugin.load_checkpoint("last.ckpt")
        {'epoch': 3}
    """

    def __init__(
        self, *, background: bool = False, durable: bool = True, threads: int | None = None
    ) -> None:
        for package in "torch", *_INSTALLED:
            require_supported(package)
        self._background, self._options = background, WriteOptions(durable, threads)
        self._queue = SaveQueue(threads)
        self._has_saved = False

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None
    ) -> None:
        """Save a checkpoint, replacing any at `path`. A crash leaves the old or the new one intact.

        Args:
            checkpoint: Lightning's checkpoint dict.
            path: The file to save it as.
            storage_options: Options for the fsspec file system, if `path` is a URL.

        Raises:
            OSError: The storage failed, now or in an earlier background save.
        """
        file = torch_file(checkpoint, *connect(absolute(path), storage_options), self._options)
        if self._background and not is_needed_at_once(file.path):
            self._queue.save(file, self._write)
        else:
            self._queue.finish()
            self._write(file)
            self._queue.wait()

    def load_checkpoint(
        self, path: Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint, and verify all of its file.

        A hyperparameter of a class that tsckpt does not know becomes a dict of its attributes, or
        None.

        Args:
            path: A file that this plug-in or Lightning itself saved.
            map_location: The device for the tensors, by default the CPU.
            weights_only: Ignored, since no code from a file is ever run.

        Returns:
            Lightning's checkpoint dict.

        Raises:
            InvalidArgumentError: `map_location` is a function or a dict.
            CheckpointNotFoundError: There is no such checkpoint.
            DataLossError: The file is damaged.
            UnimplementedError: Only its own code could rebuild a value that is no hyperparameter.
        """
        if not isinstance(map_location, str | int | torch.device | None):
            raise InvalidArgumentError("map_location must be a device, not a function or a dict")
        device = torch.device("cpu" if map_location is None else map_location)

        def leaf_type_for(saved: str) -> str:
            is_torch = leaf_types.is_torch_leaf_type(saved)
            return f"{leaf_types.TORCH}:{device}" if is_torch else leaf_types.ARRAY

        self.wait()
        fs, path = connect(path)
        reader = open_reader(fs, folders.live_path(fs, path), True, self._options.threads)
        with contextlib.closing(reader):
            for problem in reader.index_problems():
                raise problem
            if refusal := _refusal_to_resume(reader):
                raise refusal
            checkpoint: dict[str, Any] = read_nested(reader, None, None, leaf_type_for)
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        """Remove a checkpoint if it exists, but only once all earlier saves have succeeded.

        Args:
            path: The checkpoint's file or folder.
        """
        fs, path = connect(absolute(path))
        self._queue.after_saves(lambda: folders.remove(fs, path.rstrip("/")), path)

    def wait(self) -> None:
        """Wait until the background saves and removals are done.

        Raises:
            OSError: The storage failed in one of them.
        """
        self._queue.wait()

    def teardown(self) -> None:
        """Wait as `wait` does, and free the snapshots' memory. Lightning calls this after `fit`."""
        try:
            self.wait()
        finally:
            self._queue.free()

    def _write(self, file: PendingFile) -> None:
        fs, path = file.destination.fs, file.path
        file.write(functools.partial(folders.apply_over_folder, fs, path))
        folders.sweep(fs, path)
        if not self._has_saved:  # a run should not learn only after a crash that it cannot resume
            self._has_saved = True
            with contextlib.closing(open_reader(fs, path, True, 1)) as reader:
                if refusal := _refusal_to_resume(reader):
                    warn(f"this was saved, but the plug-in will refuse to load it: {refusal}")


def _refusal_to_resume(reader: FormatReader) -> UnimplementedError | None:
    """Return the error for the first value that a resume needs and tsckpt cannot rebuild."""
    for path, what in reader.unknown_objects.items():
        if path.partition("/")[0] not in _HYPERPARAMETER_KEYS:
            return UnimplementedError(
                f"{path!r:.200} is {what}, and tsckpt runs no code from a file; store tensors and "
                "plain values there, or if you trust the file, load it without the plug-in",
                path=reader.location.prefix,
            )
    return None
