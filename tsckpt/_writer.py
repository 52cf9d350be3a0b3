"""`save` and `Writer`, the same for both formats."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from tsckpt import _tree
from tsckpt._formats import files
from tsckpt._formats.keys import encode_name
from tsckpt._formats.ledger import Ledger
from tsckpt._formats.sink import Item, Sink
from tsckpt._formats.v1_writer import V1Sink
from tsckpt._formats.v2_writer import V2Sink
from tsckpt._slices import Extents, Shape, box_of, extents_for, shape_of
from tsckpt._storage.local import connect
from tsckpt._storage.staging import Staging
from tsckpt._storage.workers import Meter, Progress, thread_count
from tsckpt._typing import Path
from tsckpt._values import Piece, box_of_piece, describe, to_array
from tsckpt.errors import CheckpointError, InvalidArgumentError


class Draft:
    """A checkpoint being written. Nothing is visible until `commit`."""

    def __init__(
        self,
        path: Path,
        format: str,
        *,
        durable: bool = True,
        max_shard_bytes: int | None = None,
        threads: int | None = None,
        meter: Meter | None = None,
        storage_options: dict[str, Any] | None = None,
        borrow: bool = False,  # arrays stay unchanged until the commit
        like_tensorflow: bool = False,  # its exact bytes, and its tolerance of gaps
    ) -> None:
        fs, self.path = connect(path, storage_options)
        folder, name = os.path.split(self.path)
        if name in ("", ".", "..") and not like_tensorflow:
            raise InvalidArgumentError(
                f"{self.path}: this names a folder; add a prefix for the files, as in "
                f"{os.path.join(self.path, 'model')!r}"
            )
        if (suffix := files.V2_SUFFIX.search(self.path)) and not like_tensorflow:
            raise InvalidArgumentError(
                f"{self.path}: this names one file of a checkpoint; save to its prefix, "
                f"{self.path[: suffix.start()]!r}"
            )
        if max_shard_bytes is not None:
            if not hasattr(max_shard_bytes, "__index__") or max_shard_bytes < 1:
                raise InvalidArgumentError("max_shard_bytes must be a whole number from 1 up")
            max_shard_bytes = int(max_shard_bytes)
        self._staging = Staging(fs, folder, durable, thread_count(threads), meter or Meter())
        self._ledger, self._allow_gaps = Ledger(), like_tensorflow
        options = self._staging, self.path, max_shard_bytes, like_tensorflow
        if format not in ("v1", "v2"):
            raise InvalidArgumentError(f"format must be 'v1' or 'v2', not {format!r}")
        self._sink: Sink = V1Sink(*options, borrow) if format == "v1" else V2Sink(*options)
        self.discard = weakref.finalize(self, self._staging.discard)

    def add_all(self, tensors: Iterator[tuple[str, Any]]) -> None:
        while pair := self._next_for_the_long_way(tensors):
            self.write(pair[0], self.accept(*pair))
            del pair  # so that a generator's next tensor need not fit beside this one

    def _next_for_the_long_way(self, tensors: Iterator[tuple[str, Any]]) -> tuple[str, Any] | None:
        try:
            return self._sink.write_small(tensors, self._ledger.names)
        except OSError as error:
            self._name_the_checkpoint(error)
            raise

    def accept(
        self, name: str, value: Any, spec: tuple[Shape, Extents] | None = None
    ) -> list[Item]:
        """Checks a tensor and notes it down. If this raises, the draft is as it was."""
        try:
            return self._accept(encode_name(name), value, spec)
        except CheckpointError as error:
            raise self._about(name, error) from error.__cause__

    def write(self, name: str, items: list[Item]) -> None:
        try:
            for item in items:
                self._sink.write(item)
        except CheckpointError as error:
            raise self._about(name, error) from error.__cause__
        except OSError as error:
            self._name_the_checkpoint(error)
            raise

    def commit(self) -> None:
        self._ledger.check(self.path, self._allow_gaps)
        try:
            self._sink.commit()
        except OSError as error:
            self._name_the_checkpoint(error)
            raise
        self.discard()

    def _accept(self, key: bytes, value: Any, spec: tuple[Shape, Extents] | None) -> list[Item]:
        array, dtype = to_array(value.array if isinstance(value, Piece) else value)
        if isinstance(value, Piece):
            shape, box = value.shape, box_of_piece(value, array.shape)
            item = Item(key, dtype, shape, extents_for(box, shape), array)
            if 0 in shape:  # its first piece says all that there is to say
                item = Item(key, dtype, shape, None, np.empty(shape, dtype.numpy))
            items = self._sink.prepare(item)
            if not array.size and (0 not in shape or key in self._ledger.names):
                items = []
        elif spec:
            shape, box = spec[0], box_of(spec[1], spec[0])
            if array.shape != shape_of(box):
                raise InvalidArgumentError(
                    f"it has shape {array.shape}, but its slice has {shape_of(box)}"
                )
            items = self._sink.prepare(Item(key, dtype, shape, spec[1], array))
        else:
            items = self._sink.prepare(Item(key, dtype, array.shape, None, array))
            self._ledger.record_whole(key)
            return items
        self._ledger.record_slice(key, dtype.code, shape, box)
        return items

    def _about(self, name: str, error: CheckpointError) -> CheckpointError:
        return type(error)(f"{self.path}: cannot save tensor {name[:200]!r}: {error}")

    def _name_the_checkpoint(self, error: OSError) -> None:
        """The name of a hidden file would tell the user nothing."""
        if error.errno and ".tsckpt" in str(error.filename):
            error.filename = error.filename2 or self.path
            del error.filename2


class Writer:
    """Writes a checkpoint one tensor at a time. The options are those of `save`.

    As a context manager it commits on a clean exit. Otherwise, or if it is never closed, it leaves
    nothing behind, and any checkpoint that was at `path` stays.
    """

    def __init__(
        self,
        path: Path,
        *,
        format: str = "v2",
        durable: bool = True,
        max_shard_bytes: int | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._meter = Meter(progress)
        self._draft = Draft(
            path,
            format,
            durable=durable,
            max_shard_bytes=max_shard_bytes,
            threads=threads,
            meter=self._meter,
            storage_options=storage_options,
        )
        self._lock = threading.RLock()
        self._state = "open"

    def add(self, name: str, value: Any) -> None:
        """Writes a tensor, a `Piece` or a nest of them, which may be changed once this returns.

        If it raises before any of the value is written, the writer stays usable. Otherwise it ends.
        """
        with self._lock:
            self._require_open()
            with contextlib.ExitStack() as after_the_first:
                for i, (leaf_name, leaf) in enumerate(_tree.leaves(_tree.key_to_name(name), value)):
                    items = self._draft.accept(leaf_name, leaf)
                    if i == 0:
                        after_the_first.enter_context(self._failing_for_good())
                    self._draft.write(leaf_name, items)

    def close(self) -> None:
        """Commits the checkpoint. Does nothing after an earlier `close` or `abort`."""
        with self._lock:
            if self._state not in ("committed", "aborted"):
                self._require_open()
                with self._failing_for_good():
                    self._meter.finish()
                    self._draft.commit()
                self._state = "committed"

    def abort(self) -> None:
        """Throws away what was added, unless it has been committed."""
        with self._lock:
            self._draft.discard()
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
            raise InvalidArgumentError(f"{self._draft.path}: the writer has {self._state} already")

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._state = "failed"
            self._draft.discard()
            raise


def save(
    path: Path,
    tensors: Mapping[Any, Any] | Iterable[tuple[Any, Any]],
    *,
    format: str = "v2",
    durable: bool = True,
    max_shard_bytes: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Saves tensors under the prefix `path`, replacing any checkpoint there in one step.

    `tensors` is a mapping, or an iterable of (name, value) pairs that is consumed one at a time.
    Containers nest with "/". `durable=False` skips the syncs that guard against power loss.
    `max_shard_bytes` spreads the data over files of about that size at most.
    `progress(done_bytes, total_bytes)` is called in this thread, with None for an unknown total.
    """
    in_memory = (
        isinstance(tensors, dict)
        and (format == "v1" or progress is not None)
        and _tree.is_in_memory(tensors)
    )
    meter = Meter(progress, _total_bytes(tensors) if progress and in_memory else None)
    draft = Draft(
        path,
        format,
        durable=durable,
        max_shard_bytes=max_shard_bytes,
        threads=threads,
        meter=meter,
        storage_options=storage_options,
        borrow=in_memory,
    )
    try:
        draft.add_all(_tree.flatten(tensors))
        draft.commit()
    finally:
        draft.discard()
    meter.finish()


def _total_bytes(tensors: Any) -> int | None:
    try:
        values = (
            leaf.array if isinstance(leaf, Piece) else leaf for _, leaf in _tree.flatten(tensors)
        )
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in map(describe, values))
    except CheckpointError:  # saving it will raise this again, with the tensor's name
        return None
