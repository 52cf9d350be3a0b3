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
_OPTIMIZER = "optimizer.pt"
_OPTIONS = WriteOptions(durable=False)  # the whole folder is synced once it is complete


class DeferredFiles:
    """Takes snapshots in place of writing files, and keeps their memory for the next checkpoint."""

    def __init__(self) -> None:
        self._snapshots: dict[Path, Snapshots] = defaultdict(functools.partial(Snapshots, None))

    @contextlib.contextmanager
    def under(self, folder: Path) -> Iterator[dict[Path, PendingFile]]:
        """Defer the large files that are saved under a folder, and collect them by their paths."""
        deferred: dict[Path, PendingFile] = {}

        def defer(file: PendingFile) -> None:
            (path := Path(file.path)).unlink(missing_ok=True)
            deferred[path] = file.detached(self._snapshots[path.relative_to(folder)])

        def is_within(file: Any) -> bool:
            return isinstance(file, str | os.PathLike) and Path(file).is_relative_to(folder)

        def save_pickle(original: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
            match arguments:
                case value, file if (
                    is_within(file) and Path(file).name == _OPTIMIZER and not options
                ):
                    defer(torch_file(value, *connect(file), _OPTIONS))
                case _:
                    original(*arguments, **options)

        def save_tensors(
            original: Callable[..., None], /, tensors: Any, filename: Any, metadata: Any = None
        ) -> None:
            if is_within(filename) and all(map(_is_ordinary, tensors.values())):
                options = _OPTIONS._replace(metadata=dict(metadata or {}))
                defer(safetensors_file(tensors, *connect(filename), options))
            else:
                original(tensors, filename, metadata)

        with contextlib.ExitStack() as stack:
            stack.enter_context(_wrapping(torch, "save", save_pickle))
            for module, name in _SAFETENSORS_WRITERS:
                if hasattr(sys.modules.get(module), name):
                    stack.enter_context(_wrapping(sys.modules[module], name, save_tensors))
            yield deferred
        for path in list(filter(Path.exists, deferred)):  # other code has written it since
            del deferred[path]

    def free(self) -> None:
        self._snapshots.clear()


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
