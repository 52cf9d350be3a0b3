"""`save` and `Writer`, the same for every format."""

import contextlib
import itertools
import math
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tsckpt._api.destination import UNSPECIFIED, choose_format
from tsckpt._api.draft import Draft
from tsckpt._core.dtypes import STRING
from tsckpt._core.errors import CheckpointError, InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._formats.sink import WriteOptions
from tsckpt._formats.tensorflow.object_graph import escape, key_for
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect
from tsckpt._storage.retry import started_over
from tsckpt._transfer.workers import Meter, Progress
from tsckpt._values.arrays import Piece, describe
from tsckpt._values.tensors import Tensors


class Writer:
    """Writes a checkpoint one tensor at a time. The options are those of `save`.

    As a context manager it commits on a clean exit. Otherwise, or if it is never closed, it leaves
    nothing behind, and any checkpoint that was at `path` stays.
    """

    def __init__(
        self,
        path: Path,
        *,
        format: str = UNSPECIFIED,
        durable: bool = True,
        max_shard_bytes: int | None = None,
        object_graph: bool = False,
        threads: int | None = None,
        progress: Progress | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._meter = Meter(progress)
        options = WriteOptions(durable, threads, max_shard_bytes)
        fs, prefix = connect(path, storage_options)
        self._draft = _new_draft(fs, prefix, format, object_graph, options, self._meter)
        weakref.finalize(self, self._draft.close)
        self._object_graph = object_graph
        self._lock = threading.RLock()
        self._state = "open"

    def add(self, name: str, value: Any) -> None:
        """Writes a tensor, a `Piece` or a nest of them, which may be changed once this returns.

        If it raises before any of the value is written, the writer stays usable. Otherwise it ends.
        """
        with self._lock:
            if self._state == "open" and not self._object_graph and self._draft.hold(name, value):
                return
            self._require_open()
            revision = self._draft.revision
            try:
                tensors = _tensors([(name, value)], self._object_graph)
                self._draft.add(_keyed(tensors, self._object_graph))
            except BaseException:
                if self._draft.revision != revision:
                    self._fail()
                raise

    def close(self) -> None:
        """Commits the checkpoint. Does nothing after an earlier `close` or `abort`."""
        with self._lock:
            if self._state not in ("committed", "aborted"):
                self._require_open()
                try:
                    if self._object_graph:
                        self._draft.add_object_graph()
                    self._draft.flush()
                    self._meter.finish()
                    self._draft.commit()
                except BaseException:
                    self._fail()
                    raise
                self._state = "committed"

    def abort(self) -> None:
        """Throws away what was added, unless it has been committed."""
        with self._lock:
            self._draft.close()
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
            raise InvalidArgumentError(
                f"the writer has {self._state} already", path=self._draft.path
            )

    def _fail(self) -> None:
        self._state = "failed"
        self._draft.close()


def save(
    path: Path,
    tensors: Mapping[Any, Any] | Iterable[tuple[Any, Any]],
    *,
    format: str = UNSPECIFIED,
    durable: bool = True,
    max_shard_bytes: int | None = None,
    object_graph: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Saves tensors at `path`, a prefix or a file, replacing any checkpoint there in one step.

    `tensors` is a mapping, or an iterable of (name, value) pairs that is consumed one at a time.
    Containers nest with "/". `format` is "v2", "v1", "safetensors" or "npz". The last two write one
    file, which must have that ending, and the ending alone is enough to choose them.
    `durable=False` skips the syncs that guard against power loss.
    `max_shard_bytes` spreads V1 or V2 data over files of about that size at most.
    `object_graph` names and describes the tensors so that `tf.train.Checkpoint` can restore them.
    `progress(done_bytes, total_bytes)` is called in this thread, with None for an unknown total.
    """
    given = _tensors(tensors, object_graph)
    total = _total_bytes(given, object_graph) if progress else None
    meter = Meter(progress, total)
    options = WriteOptions(
        durable, threads, max_shard_bytes, borrow_arrays=given.in_memory is not None
    )
    fs, prefix = connect(path, storage_options)

    def write() -> None:
        meter.restart()
        draft = _new_draft(fs, prefix, format, object_graph, options, meter)
        with contextlib.closing(draft):
            draft.add(_keyed(given, object_graph))
            if object_graph:
                draft.add_object_graph()
            draft.commit()

    if given.in_memory is None:  # they may be made only once
        write()
    else:
        started_over(write, prefix)
    meter.finish()


def _new_draft(
    fs: FileSystem,
    prefix: str,
    format_name: str,
    object_graph: bool,
    options: WriteOptions,
    meter: Meter,
) -> Draft:
    format = choose_format(fs, prefix, format_name)
    if object_graph and not format.holds_object_graph:
        raise InvalidArgumentError(f"{format.name} cannot hold an object graph", path=prefix)
    return Draft.at(fs, prefix, format, options, meter)


def _tensors(given: Any, object_graph: bool) -> Tensors:
    if isinstance(given, Tensors):
        return given
    return Tensors(given, escape if object_graph else str)


def _keyed(tensors: Tensors, object_graph: bool) -> Iterable[tuple[str, Any]]:
    if not object_graph:
        return tensors
    return itertools.starmap(lambda path, leaf: (key_for(path), leaf), tensors)


def _total_bytes(tensors: Tensors, object_graph: bool) -> int | None:
    """None unless it can be known without making any tensor."""
    if tensors.in_memory is None:
        return None
    values = (leaf.array if isinstance(leaf, Piece) else leaf for leaf in tensors.in_memory)
    try:
        total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in map(describe, values))
    except CheckpointError:  # saving it will raise this again, with the tensor's name
        return None
    return total + STRING.itemsize if object_graph else total
