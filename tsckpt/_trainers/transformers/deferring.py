"""Lets the Trainer's own code save a checkpoint, but takes over the writing of its large files.

That code decides what the files hold: it drops tied weights, converts names, cuts shards and picks
adapters. It has no hook for the writing, so for the length of one save, the functions that it calls
are wrapped. Any call that is not taken over goes through to them, and only takes longer.
"""

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tsckpt._formats.safetensors.header import DTYPE_NAMES
from tsckpt._formats.writer import WriteOptions
from tsckpt._storage.connect import connect
from tsckpt._trainers.files import PendingFile, safetensors_file, torch_file
from tsckpt._training.snapshot import Snapshots

_SAFETENSORS_WRITERS = (  # each module that has a name for `save_file`, and that name
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
)
_OPTIONS = WriteOptions(durable=False)  # the whole folder is synced once it is complete


class DeferredFiles:
    """Takes snapshots in place of writing files, and keeps their memory for the next checkpoint."""

    def __init__(self) -> None:
        self._snapshots: dict[Path, Snapshots] = defaultdict(functools.partial(Snapshots, None))
        self._pending: dict[Path, PendingFile] = {}
        self._folder = Path()
        self._endings: tuple[str, ...] = ()

    @contextlib.contextmanager
    def under(self, folder: Path, endings: tuple[str, ...]) -> Iterator[None]:
        """Defer the files that are saved under a folder, and whose names have those endings."""
        self._pending, self._folder, self._endings = {}, folder, endings
        with contextlib.ExitStack() as stack:
            if endings:
                stack.enter_context(_wrapping(torch, "save", self._save_pickle))
                for module, name in _SAFETENSORS_WRITERS:
                    if hasattr(sys.modules.get(module), name):
                        stack.enter_context(
                            _wrapping(sys.modules[module], name, self._save_tensors)
                        )
            yield

    def write(self) -> None:
        """Write the deferred files, and defer no more in this save."""
        pending, self._pending, self._endings = self._pending, {}, ()
        for path, file in pending.items():
            if not path.exists():  # or other code has written it since
                file.write()

    def free(self) -> None:
        """Free the memory of the last snapshots."""
        self._pending = {}
        self._snapshots.clear()

    def _save_pickle(
        self, original: Callable[..., None], /, *arguments: Any, **options: Any
    ) -> None:
        if len(arguments) == 2 and not options and self._is_wanted(file := arguments[1]):
            self._defer(torch_file(arguments[0], *connect(file), _OPTIONS))
        else:
            original(*arguments, **options)

    def _save_tensors(
        self, original: Callable[..., None], /, tensors: Any, filename: Any, metadata: Any = None
    ) -> None:
        if self._is_wanted(filename) and all(map(_is_ordinary, tensors.values())):
            options = _OPTIONS._replace(metadata=dict(metadata or {}))
            self._defer(safetensors_file(tensors, *connect(filename), options))
        else:
            original(tensors, filename, metadata)

    def _is_wanted(self, file: Any) -> bool:
        if not isinstance(file, str | os.PathLike):
            return False
        return Path(file).is_relative_to(self._folder) and Path(file).name.endswith(self._endings)

    def _defer(self, file: PendingFile) -> None:
        (path := Path(file.path)).unlink(missing_ok=True)
        self._pending[path] = file.detached(self._snapshots[path.relative_to(self._folder)])


def _is_ordinary(tensor: Any) -> bool:
    """Return whether a tensor is of PyTorch's own class, and of a dtype that tsckpt writes."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and str(tensor.dtype).removeprefix("torch.") in DTYPE_NAMES
    )


@contextlib.contextmanager
def _wrapping(module: Any, name: str, wrapper: Callable[..., None]) -> Iterator[None]:
    """Replace a module's function with `wrapper`, which gets the original as its first argument."""
    original = getattr(module, name)
    try:
        setattr(module, name, functools.partial(wrapper, original))
        yield
    finally:
        setattr(module, name, original)
