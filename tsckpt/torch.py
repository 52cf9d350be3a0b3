"""For PyTorch programs. `tsckpt.save` and `into=` take their tensors and objects by themselves."""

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


class _Ranks:
    """A process group's ranks, with Gloo connections of their own that any thread can use.

    `new_group` would want the job's other ranks too, or all of these to be in equally many groups.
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
        """A collective would free the tensors in a thread that aborts a process that is exiting."""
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


_groups: weakref.WeakKeyDictionary[Any, _Ranks] = weakref.WeakKeyDictionary()


def group(process_group: Any = None) -> Group:
    """For `group=`: the ranks of a process group, by default the job's, or outside a job, just one.

    All of those ranks must make the first call for a process group together.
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
        _groups[process_group] = _Ranks(process_group)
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
    """As `tsckpt.load` with `nested=True`, but its arrays are PyTorch tensors on that device.

    Tied weights are one tensor again. An array whose dtype PyTorch lacks stays NumPy's.
    """
    paths = None if names is None else to_names(names)
    wanted = f"{leaf_types.TORCH}:{torch.device(device)}"
    with contextlib.closing(
        open_reader(*connect(path, storage_options), verify, threads)
    ) as reader:
        return read_nested(reader, paths, progress, lambda leaf_type: wanted)
