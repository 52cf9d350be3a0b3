"""Writes the files that `torch.save` and safetensors' `save_file` would, now or from a snapshot."""

import contextlib
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tsckpt._core.collective import Alone
from tsckpt._formats import registry
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.commit import Apply
from tsckpt._save.flatten import FlatState
from tsckpt._save.pipeline import SavePlan, write_and_commit
from tsckpt._save.write import Destination
from tsckpt._storage.base import FileSystem
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging.base import Transaction
from tsckpt._training.snapshot import Snapshot, Snapshots


class PendingFile(NamedTuple):
    """A file that is yet to be written, and the tensors that go into it."""

    destination: Destination
    state: FlatState
    snapshot: tuple[Snapshots, Snapshot] | None = None  # where the tensors lie, if they are copies

    @property
    def path(self) -> str:
        return self.destination.prefix

    def detached(self, snapshots: Snapshots) -> "PendingFile":
        """Return the same file with copies of the tensors, so that training may change them."""
        snapshot = snapshots.take(self.path, self.state)
        return PendingFile(self.destination, snapshot.state, (snapshots, snapshot))

    def write(self, apply: Apply = Transaction.apply) -> None:
        """Write the file, and replace any at its path atomically. See `commit` for `apply`."""

        def attempt() -> None:
            with self.destination.staging() as staging:
                plan = SavePlan(self.state)
                write_and_commit(Alone(), staging, self.destination, plan, None, apply)

        with self._using_snapshot():
            retry_save(attempt, self.path)

    @contextlib.contextmanager
    def _using_snapshot(self) -> Iterator[None]:
        if self.snapshot is None:
            yield
            return
        snapshots, snapshot = self.snapshot
        snapshot.require_same_process(self.path)
        yield
        snapshots.recycle(snapshot)


def torch_file(value: Any, fs: FileSystem, path: str, options: WriteOptions) -> PendingFile:
    """Pickle any value as `torch.save` does, and return the file that holds it."""
    (pickler := _Pickler(data := io.BytesIO())).dump(value)
    options = options._replace(pickle=data.getvalue())
    state = FlatState(list(map(str, range(len(pickler.storages)))), pickler.storages)
    return PendingFile(Destination(fs, path, registry.named("pytorch"), options), state)


def safetensors_file(
    tensors: Mapping[str, Any], fs: FileSystem, path: str, options: WriteOptions
) -> PendingFile:
    state = FlatState(list(tensors), list(tensors.values()))
    return PendingFile(Destination(fs, path, registry.named("safetensors"), options), state)


class _Pickler(pickle.Pickler):
    """Leaves the storages out of the pickle, and collects each as a tensor of bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.storages: list[Any] = []
        self._keys: dict[tuple[int, Any], str] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.storage.TypedStorage):
            storage, dtype = value._untyped_storage, value.dtype
            storage_class = getattr(torch, value._pickle_storage_type())
        elif isinstance(value, torch.UntypedStorage):
            storage, dtype, storage_class = value, torch.uint8, torch.UntypedStorage
        else:
            return None
        # A storage is loaded with one dtype. So one that is viewed with two is stored twice.
        if (key := self._keys.get(identity := (storage._cdata, dtype))) is None:
            key = self._keys[identity] = str(len(self.storages))
            self.storages.append(
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            )
        location = torch.serialization.location_tag(storage)
        return "storage", storage_class, key, location, storage.nbytes() // dtype.itemsize
