"""PyTorch helpers: `group` for distributed jobs, and `load`, which returns PyTorch tensors.

`tsckpt.save` and `tsckpt.load(into=...)` handle PyTorch's tensors and objects without this module.
"""

import contextlib
import datetime
import pickle
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from tsckpt._core.collective import TIMEOUT_SECONDS, Alone, Group
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._formats.opening import open_reader
from tsckpt._restore.nested import read_nested
from tsckpt._storage.connect import connect
from tsckpt._transfer.workers import Progress
from tsckpt._values import leaf_types
from tsckpt._values.keys import to_names

__all__ = ["group", "load"]


class _GlooGroup:
    """A `Group` over a process group's ranks, with its own Gloo connections for use in any thread.

    `dist.new_group` is avoided because it needs either all of the job's ranks to call it, or all
    members to belong to the same number of groups.
    """

    def __init__(self, process_group: Any) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        store = dist.PrefixStore("tsckpt", process_group.get_group_store())
        timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
        self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)

    def allgather(self, message: Any, /) -> list[Any]:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        sizes = self._exchange(torch.tensor([len(data)], device="cpu"), [1] * self.size)
        return [pickle.loads(one.numpy()) for one in self._exchange(data, list(map(int, sizes)))]

    def _exchange(self, own: Any, sizes: list[int]) -> list[Any]:
        """Send `own` to every rank, and return each rank's tensor. `sizes` are their lengths.

        This uses point-to-point transfers. A Gloo collective would free the tensors in one of its
        own threads, which aborts the process if it is exiting.
        """
        tensors = [own] * self.size
        pending: list[Any] = []
        for rank in set(range(self.size)) - {self.rank}:
            tensors[rank] = own.new_empty(sizes[rank])
            pending += self._gloo.recv([tensors[rank]], rank, 0), self._gloo.send([own], rank, 0)
        for transfer in pending:
            transfer.wait()
        return tensors

    def __repr__(self) -> str:
        return f"<group: rank {self.rank} of {self.size}>"


_groups: weakref.WeakKeyDictionary[Any, _GlooGroup] = weakref.WeakKeyDictionary()


def group(process_group: Any = None) -> Group:
    """Return the ranks of a `torch.distributed` job, to pass as `group=`.

    All ranks of the process group must make the first call for it together.

    Args:
        process_group: The process group, by default the whole job's.

    Returns:
        An object with `rank`, `size` and `allgather`. Outside a distributed job it is a group of
        one, so the same script runs in both.

    Raises:
        InvalidArgumentError: `process_group` is not a process group that this rank is in.

    Example:
        >>> import torch, tsckpt
        >>> tsckpt.save("model", {"w": torch.ones(2)}, group=tsckpt.torch.group())
    """
    if not dist.is_available() or not dist.is_initialized():
        return Alone()
    process_group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(process_group, dist.ProcessGroup):
        raise InvalidArgumentError(
            f"expected a process group that this rank is in, got {process_group!r:.100}"
        )
    if dist.get_world_size(process_group) == 1:
        return Alone()
    if process_group not in _groups:
        _groups[process_group] = _GlooGroup(process_group)
    return _groups[process_group]


def load(
    path: Path,
    names: Iterable[str] | str | None = None,
    *,
    device: Any = "cpu",
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Load a state as it was saved, with its arrays as new PyTorch tensors, like `torch.load`.

    Tied weights become one tensor again. An array whose dtype PyTorch lacks stays a NumPy array.

    Args:
        path: The checkpoint, as for `tsckpt.open`.
        names: The tensors, scopes or containers to load, by default all.
        device: The device for the tensors.
        verify: Whether to check tensor data against its checksums.
        threads: The most threads to read with. The default is the usable CPUs, up to 8.
        progress: Called as `progress(done_bytes, total_bytes)` in the calling thread.
        storage_options: Options for the fsspec file system, if `path` is a URL.

    Returns:
        The state, nested as by `tsckpt.load(nested=True)`.

    Raises:
        CheckpointNotFoundError: The checkpoint, or one of its files, does not exist.
        TensorNotFoundError: The checkpoint lacks one of `names`.
        DataLossError: A file is damaged, or is not a checkpoint.

    Example:
        >>> import torch, tsckpt
        >>> tsckpt.save("model", {"w": torch.ones(2), "step": 7})
        >>> tsckpt.torch.load("model")
        {'w': tensor([1., 1.]), 'step': 7}
    """
    paths = None if names is None else to_names(names)
    on_device = f"{leaf_types.TORCH}:{torch.device(device)}"
    fs, prefix = connect(path, storage_options)
    with contextlib.closing(open_reader(fs, prefix, verify, threads)) as reader:
        return read_nested(reader, paths, progress, lambda leaf_type: on_device)
