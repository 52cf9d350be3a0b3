"""PyTorch helpers: `group` for distributed jobs, `RNG`, and `load`, which returns tensors.

`tsckpt.save` and `tsckpt.load(into=...)` handle PyTorch's tensors and objects without this module.
"""

import contextlib
import copy
import datetime
import itertools
import pickle
import weakref
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import torch
import torch.distributed as dist

from tsckpt._core.collective import TIMEOUT_SECONDS, Alone, Group
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._core.versions import require_supported
from tsckpt._formats.opening import open_reader
from tsckpt._restore.nested import read_nested
from tsckpt._storage.connect import connect
from tsckpt._transfer.workers import Progress
from tsckpt._values import leaf_types
from tsckpt._values.handlers.pytorch.rng import GlobalGenerators
from tsckpt._values.keys import to_names

__all__ = ["RNG", "group", "load"]

_UNUSED_TAG = 0


class RNG(GlobalGenerators):
    """Stands in a state for the global random generators, so that a run resumes exactly.

    Those are the generators of `random`, of `numpy.random`, and of PyTorch on the CPU and on the
    current accelerator. Each rank gets back its own, and a rank that saved none keeps its seeds.

    Example:
        >>> import torch, tsckpt
        >>> state = {"rng": tsckpt.torch.RNG()}
        >>> tsckpt.save("run/rng", state)
        >>> first = torch.rand(1)
        >>> state = tsckpt.load("run/rng", into=state)
        >>> bool(torch.rand(1) == first)
        True
    """


class _GlooGroup:
    """A `Group` over a process group's ranks, with its own Gloo connections for use in any thread.

    `dist.new_group` is avoided because it needs either all of the job's ranks to call it, or all
    members to belong to the same number of groups. All transfers are point-to-point, since a Gloo
    collective frees its tensors in a thread of its own, which aborts a process that is exiting.
    """

    def __init__(self, process_group: Any) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        self._tags = itertools.count(_UNUSED_TAG + 1)  # shared with its side channels
        self._tag = next(self._tags)
        # `ProcessGroup.get_group_store` came only with PyTorch 2.9.
        store = dist.distributed_c10d._get_process_group_store(process_group)
        timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
        try:
            self._gloo = dist.ProcessGroupGloo(
                dist.PrefixStore("tsckpt", store), self.rank, self.size, timeout
            )
        except RuntimeError as error:
            error.add_note(
                "tsckpt: its ranks talk over Gloo, even in a job that uses NCCL; set "
                "GLOO_SOCKET_IFNAME to a network interface over which the hosts reach each other"
            )
            raise

    def gather(self, message: Any, /) -> list[Any] | None:
        if self.rank:
            self._send({0: message})
            return None
        return [message, *self._receive(range(1, self.size))]

    def scatter(self, messages: Any, /) -> Any:
        if self.rank:
            return self._receive([0])[0]
        self._send({rank: messages[rank] for rank in range(1, self.size)})
        return messages[0]

    def allgather(self, message: Any, /) -> list[Any]:
        return list(self.scatter([self.gather(message)] * self.size))

    def side_channel(self) -> "_GlooGroup":
        """Return a group over the same connections, whose messages have another tag."""
        channel = copy.copy(self)
        channel._tag = next(self._tags)
        return channel

    def disconnect(self) -> None:
        """Fail every pending and later transfer with this rank.

        Gloo has no call for that, but it closes all connections when a wait times out.
        """
        for rank in [0] if self.rank else range(1, self.size):  # any one that is still connected
            with contextlib.suppress(RuntimeError):
                unsent = self._gloo.recv([_size(())], rank, _UNUSED_TAG)
                unsent.wait(datetime.timedelta(milliseconds=1))

    def _send(self, messages: dict[int, Any]) -> None:
        """Send each rank the size of its pickled message, and then the message."""
        pickled: dict[int, Any] = {}  # by id, as many ranks may get the same
        pending: list[Any] = []
        for rank, message in messages.items():
            if (data := pickled.get(id(message))) is None:
                data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
                pickled[id(message)] = data
            pending += (self._gloo.send([one], rank, self._tag) for one in (_size(data), data))
        for transfer in pending:
            transfer.wait()

    def _receive(self, ranks: Sequence[int]) -> list[Any]:
        sizes = self._fill([_size(()) for _ in ranks], ranks)
        buffers = [torch.empty(int(size), dtype=torch.uint8, device="cpu") for size in sizes]
        return [pickle.loads(data.numpy()) for data in self._fill(buffers, ranks)]

    def _fill(self, tensors: list[Any], ranks: Sequence[int]) -> list[Any]:
        pairs = zip(tensors, ranks, strict=True)
        for transfer in [self._gloo.recv([one], rank, self._tag) for one, rank in pairs]:
            transfer.wait()
        return tensors

    def __repr__(self) -> str:
        return f"<group: rank {self.rank} of {self.size}>"


def _size(data: Sized) -> Any:
    return torch.tensor([len(data)], device="cpu")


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
        UnimplementedError: PyTorch is older than 2.5.

    Example:
        >>> import torch, tsckpt
        >>> tsckpt.save("model", {"w": torch.ones(2)}, group=tsckpt.torch.group())
    """
    require_supported("torch")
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
    require_supported("torch")
    paths = None if names is None else to_names(names)
    on_device = f"{leaf_types.TORCH}:{torch.device(device)}"
    fs, prefix = connect(path, storage_options)
    with contextlib.closing(open_reader(fs, prefix, verify, threads)) as reader:
        return read_nested(reader, paths, progress, lambda leaf_type: on_device)
