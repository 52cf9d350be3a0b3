"""`save` and `Writer`, the same for every format."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

from tsckpt._api.destination import UNSPECIFIED, choose_format
from tsckpt._api.draft import Draft, naming
from tsckpt._api.parts import commit_receipts, require_mergeable, write_together
from tsckpt._api.shares import share_of
from tsckpt._api.writing import stage, tracker_for, walk
from tsckpt._core.collective import Collective, Group
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Path
from tsckpt._formats.base import Format
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.flatten import Tensors
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging import new_staging
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.keys import to_name
from tsckpt._values.tree_spec import ARRAY, Branch, add_child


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
        metadata: Mapping[str, Any] | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._tracker = ProgressTracker(progress)
        options = WriteOptions(
            durable, threads, max_shard_bytes, checked_metadata(metadata), object_graph
        )
        fs, prefix = connect(path, storage_options)
        self._draft = Draft.at(
            fs, prefix, choose_format(fs, prefix, format), options, self._tracker
        )
        self._draft.tree_spec = self._tree_spec = Branch()
        weakref.finalize(self, self._draft.close)
        self._object_graph = object_graph
        self._lock = threading.RLock()
        self._state = "open"

    def add(self, name: str, value: Any) -> None:
        """Writes a tensor, a `Piece` or any other state, which may be changed once this returns.

        If it raises before any of the value is written, the writer stays usable. Otherwise it ends.
        """
        with self._lock:
            if self._state == "open" and not self._object_graph and self._draft.hold(name, value):
                self._tree_spec.children.setdefault(name, ARRAY)
                return
            self._require_open()
            revision = self._draft.revision
            try:
                to_name(name)
                tensors = walk(self._draft.path, {name: value}, self._object_graph)
                self._draft.add_state(tensors)
                add_child(self._tree_spec, name, tensors.tree_spec.children[name])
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
                    self._draft.flush()
                    self._tracker.finish()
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
    tensors: Any,
    *,
    format: str = UNSPECIFIED,
    durable: bool = True,
    max_shard_bytes: int | None = None,
    object_graph: bool = False,
    metadata: Mapping[str, Any] | None = None,
    group: Group | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Saves a state at `path`, a prefix or a file, replacing any checkpoint there in one step.

    `tensors` is a mapping or another container, an object with `state_dict()`, or an iterable of
    (name, value) pairs that is consumed one at a time. Containers nest with "/".
    `format` is "v2", "v1", "safetensors" or "npz". The last two write one file, which must have
    that ending, and the ending alone is enough to choose them.
    `durable=False` skips the syncs that guard against power loss.
    `max_shard_bytes` spreads V1 or V2 data over files of about that size at most.
    `object_graph` names and describes the tensors so that `tf.train.Checkpoint` can restore them.
    `metadata` is a JSON object of your own. With `group`, every rank makes this same call.
    `progress(done_bytes, total_bytes)` is called in this thread, with None for an unknown total.
    """
    ranks = Collective(group)

    def prepare() -> tuple[FileSystem, str, Format, WriteOptions, Tensors]:
        options = WriteOptions(
            durable, threads, max_shard_bytes, checked_metadata(metadata), object_graph
        )
        fs, prefix = connect(path, storage_options)
        chosen = choose_format(fs, prefix, format)
        if ranks.size > 1:
            require_mergeable(chosen, prefix)
        return fs, prefix, chosen, options, walk(prefix, tensors, object_graph)

    fs, prefix, chosen, options, given = ranks.each("save", prepare)
    if ranks.size > 1:
        share = share_of(ranks, "save: divide", prefix, given)
        commit = functools.partial(commit_receipts, fs, prefix, options)
        return write_together(ranks, fs, prefix, share, options, progress, commit)
    tracker = tracker_for(given, object_graph, progress)

    def write() -> None:
        with contextlib.closing(new_staging(fs, prefix, durable)) as staging:
            changes = stage(staging, prefix, chosen, given, options, tracker)
            with naming(prefix):
                staging.commit(changes)

    if given.in_memory is None:  # they may be made only once
        write()
    else:
        retry_save(write, prefix)
    tracker.finish()
