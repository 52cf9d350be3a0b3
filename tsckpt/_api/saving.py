"""`save` and `Writer`."""

import contextlib
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

from tsckpt._core.collective import Group
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Path
from tsckpt._formats.registry import choose_format
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.commit import commit
from tsckpt._save.flatten import FlatState, flatten
from tsckpt._save.pipeline import plan_save, ranks_of, require_format_for, write_and_commit
from tsckpt._save.write import CheckpointWriter, Destination
from tsckpt._storage.connect import connect
from tsckpt._storage.paths import name_of
from tsckpt._storage.retry import retry_save
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.keys import to_name
from tsckpt._values.tree_spec import ARRAY, Branch, add_child


def save(
    path: Path,
    tensors: Any,
    *,
    format: str | None = None,
    durable: bool = True,
    max_shard_bytes: int | None = None,
    object_graph: bool = False,
    metadata: Mapping[str, Any] | None = None,
    group: Group | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Save a state, replacing any checkpoint at the path atomically.

    Args:
        path: A local path or a URL. For V1 and V2 it is a prefix, to which the files add their
            suffixes. For the other formats it is the file.
        tensors: The state: a mapping or another container of arrays, tensors and plain values, or
            an object with `state_dict()`. Nested keys are joined with "/". It may also be an
            iterable of (name, value) pairs, which is consumed one pair at a time.
        format: "v2", "v1", "pytorch", "safetensors" or "npz". The last two need a path with that
            suffix, which also chooses them. The default for any other path is V2, even for ".pt".
        durable: Whether to sync the files, so that the save outlasts a power loss.
        max_shard_bytes: Spread the data over files of about this size at most. Not for npz or
            pytorch.
        object_graph: Whether to name and describe the tensors so that `tf.train.Checkpoint` can
            restore them. Only for V1 and V2.
        metadata: A JSON object of your own, which `Checkpoint.metadata` returns. Only for V2 and
            safetensors.
        group: The ranks that save together, such as `tsckpt.torch.group()`. Every rank makes this
            same call, and a failure on one raises on all. Only for V2.
        threads: The most threads to use. By default, one for each usable CPU, up to 8.
        progress: Called in this thread as `progress(done_bytes, total_bytes)`, with None for a
            total that is not known.
        storage_options: Passed to fsspec, for a URL.

    Raises:
        InvalidArgumentError: An option is wrong, a value cannot be saved, a name comes twice, or
            the pieces of a tensor overlap or leave a gap.
        UnimplementedError: The format cannot hold a tensor's dtype or name, or the metadata.
        OSError: The storage failed. A whole checkpoint is left at the path, if there was one.

    Example:
        >>> import numpy as np, tsckpt
        >>> tsckpt.save("run/model", {"layer": {"w": np.ones((2, 3))}, "step": 7})
        >>> list(tsckpt.load("run/model"))
        ['layer/w', 'step']
    """
    ranks = ranks_of(group)

    def check_and_flatten() -> tuple[Destination, FlatState]:
        options = WriteOptions(
            durable, threads, max_shard_bytes, checked_metadata(metadata), object_graph
        )
        destination = destination_at(path, format, options, storage_options)
        require_format_for(ranks, destination.format, destination.prefix)
        return destination, flatten(tensors, destination.prefix, object_graph)

    def attempt() -> None:
        with destination.staging() as staging:
            write_and_commit(ranks, staging, destination, plan, progress)

    with ranks.call():
        destination, state = ranks.each("save", check_and_flatten)
        plan = plan_save(ranks, f"save to {name_of(destination.prefix)!r}", "", destination, state)
        return retry_save(attempt, destination.prefix) if plan.can_restart else attempt()


def destination_at(
    path: Path, format: str | None, options: WriteOptions, storage_options: dict[str, Any] | None
) -> Destination:
    """Connect to the storage of a caller's path, and choose the format to write there."""
    fs, prefix = connect(path, storage_options)
    return Destination(fs, prefix, choose_format(fs, prefix, format), options)


class Writer:
    """Writes a checkpoint one value at a time, so that they need not all be in memory at once.

    As a context manager it commits on a clean exit. After an exception, or if it is never closed,
    it leaves nothing behind, and any checkpoint that was at the path stays.

    Args:
        path: A prefix or a file, local or as a URL, as for `save`.
        format: "v2", "v1", "pytorch", "safetensors" or "npz", as for `save`.
        durable: Whether to sync the files, so that the save outlasts a power loss.
        max_shard_bytes: Spread the data over files of about this size at most.
        object_graph: Whether to add what `tf.train.Checkpoint` needs to restore the tensors.
        metadata: A JSON object of your own, which `Checkpoint.metadata` returns.
        threads: The most threads to use. By default, one for each usable CPU, up to 8.
        progress: Called as `progress(done_bytes, None)`, and at the end with the total.
        storage_options: Passed to fsspec, for a URL.

    Raises:
        InvalidArgumentError: The path or an option is wrong, or does not suit the format.
        UnimplementedError: The format cannot hold the metadata.

    Example:
        >>> import numpy as np, tsckpt
        >>> with tsckpt.Writer("model") as writer:
        ...     for number in range(2):
        ...         writer.add(f"layer{number}", np.zeros(4))
        >>> list(tsckpt.load("model"))
        ['layer0', 'layer1']
    """

    def __init__(
        self,
        path: Path,
        *,
        format: str | None = None,
        durable: bool = True,
        max_shard_bytes: int | None = None,
        object_graph: bool = False,
        metadata: Mapping[str, Any] | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._tracker = ProgressTracker(progress)
        options = WriteOptions(
            durable, threads, max_shard_bytes, checked_metadata(metadata), object_graph
        )
        self._destination = destination_at(path, format, options, storage_options)
        self._cleanup = contextlib.ExitStack()
        self._staging = self._cleanup.enter_context(self._destination.staging())
        self._writer = CheckpointWriter(self._staging, self._destination, self._tracker)
        self._cleanup.callback(self._writer.close)
        weakref.finalize(self, self._cleanup.close)
        self._tree_spec, self._object_graph = Branch(), object_graph
        self._lock = threading.RLock()
        self._state = "open"

    def add(self, name: str, value: Any) -> None:
        """Write one value, which the caller may change as soon as this returns.

        If it raises before any of the value is written, the writer stays usable. Otherwise the
        writer fails, and removes its files.

        Args:
            name: The value's name. Several `Piece`s of one tensor have the same.
            value: A tensor, a `Piece`, or any other state that `save` takes.

        Raises:
            InvalidArgumentError: The name is taken, the value cannot be saved, or the writer is
                no longer open.
            UnimplementedError: The format cannot hold the value's dtype or name.
        """
        with self._lock:
            is_plain = self._state == "open" and not self._object_graph
            if is_plain and self._writer.try_buffer(name, value):
                self._tree_spec.children.setdefault(name, ARRAY)
                return
            self._require_open()
            revision = self._writer.revision
            try:
                to_name(name)
                state = flatten({name: value}, self._destination.prefix, self._object_graph)
                self._writer.write(state, state.tree_spec)
                assert state.tree_spec is not None
                add_child(self._tree_spec, name, state.tree_spec.children[name])
            except BaseException:
                if self._writer.revision != revision:
                    self._fail()
                raise

    def close(self) -> None:
        """Commit the checkpoint. After an earlier `close` or `abort`, this does nothing.

        Raises:
            InvalidArgumentError: The pieces of a tensor overlap or leave a gap, or the writer has
                failed.
            OSError: The storage failed.
        """
        with self._lock:
            if self._state not in ("committed", "aborted"):
                self._require_open()
                try:
                    result = self._writer.finish(self._tree_spec)
                    self._tracker.finish()
                    commit(self._staging, self._destination, [result])
                    self._cleanup.close()
                except BaseException:
                    self._fail()
                    raise
                self._state = "committed"

    def abort(self) -> None:
        """Throw away what was added, unless it has been committed."""
        with self._lock:
            self._cleanup.close()
            if self._state == "open":
                self._state = "aborted"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abort()

    def _require_open(self) -> None:
        if self._state != "open":
            reason = f"the writer has {self._state} already"
            raise InvalidArgumentError(reason, path=self._destination.prefix)

    def _fail(self) -> None:
        self._state = "failed"
        self._cleanup.close()
