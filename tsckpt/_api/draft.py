"""The one path by which tensors are written, whatever the format and whoever the caller."""

import os
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tsckpt._core.errors import (
    WHILE_SAVING,
    CheckpointError,
    InvalidArgumentError,
    add_context,
)
from tsckpt._core.slices import Extents, Shape, box_of, extents_for, shape_of
from tsckpt._core.types import Path
from tsckpt._formats.ledger import Ledger
from tsckpt._formats.sink import Item, Sink
from tsckpt._formats.tensorflow import files, object_graph
from tsckpt._formats.tensorflow.keys import decode_name, encode_name
from tsckpt._formats.tensorflow.v1.sink import V1Sink
from tsckpt._formats.tensorflow.v2.sink import V2Sink
from tsckpt._storage.connect import connect, new_staging
from tsckpt._storage.local import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.staging import STAGED_NAME, Staging
from tsckpt._transfer.workers import Meter
from tsckpt._values.arrays import Piece, box_of_piece, to_array
from tsckpt._values.lazy import Lazy

_BUCKET = re.compile(r"(s3|gs|az)://[^/]*")


def checked_destination(fs: FileSystem, path: str) -> str:
    """A checkpoint with a folder's name would hide those in the folder from `open`."""
    looks_like_folder = os.path.basename(path) in ("", ".", "..") or _BUCKET.fullmatch(path)
    if looks_like_folder or (fs.is_folder(path) and not files.find(fs, path)):
        raise InvalidArgumentError(
            f"this names a folder; add a prefix for the files, as in {join(path, 'model')!r}",
            path=path,
        )
    if suffix := files.V2_SUFFIX.search(path):
        raise InvalidArgumentError(
            f"this names one file of a checkpoint; save to its prefix, {path[: suffix.start()]!r}",
            path=path,
        )
    return path


def checked_prefix(fs: FileSystem, path: str) -> str:
    if format := files.format_named_by(path):
        raise InvalidArgumentError(
            f"this would be the prefix of a TensorFlow checkpoint; for {format}, save "
            "under another name and use tsckpt.tools.convert",
            path=path,
        )
    return checked_destination(fs, path)


class Draft:
    """A checkpoint being written. Nothing is visible until `commit`, and `close` drops the rest."""

    def __init__(
        self,
        path: Path,
        format: str | Callable[[Staging, str], Sink],  # or what makes the sink of another
        *,
        durable: bool = True,
        max_shard_bytes: int | None = None,
        threads: int | None = None,
        meter: Meter | None = None,
        storage_options: dict[str, Any] | None = None,
        borrow: bool = False,  # arrays stay unchanged until the commit
        like_tensorflow: bool = False,  # its exact bytes, and its tolerance of gaps
        part_of: str | None = None,  # the checkpoint whose other parts are to fill the gaps
    ) -> None:
        fs, prefix = connect(path, storage_options)
        if not (like_tensorflow or part_of or callable(format)):
            checked_prefix(fs, prefix)
        self.path = part_of or prefix
        if max_shard_bytes is not None:
            if not hasattr(max_shard_bytes, "__index__") or max_shard_bytes < 1:
                raise InvalidArgumentError("max_shard_bytes must be a whole number from 1 up")
            max_shard_bytes = int(max_shard_bytes)
        self._staging = new_staging(fs, os.path.dirname(prefix), durable, threads, meter)
        self._ledger, self._allow_gaps = Ledger(), like_tensorflow or part_of is not None
        options = self._staging, prefix, max_shard_bytes, like_tensorflow
        if callable(format):
            self._sink = format(self._staging, prefix)
        elif format in ("v1", "v2"):
            self._sink = V1Sink(*options, borrow) if format == "v1" else V2Sink(*options)
        else:
            raise InvalidArgumentError(f"format must be 'v1' or 'v2', not {format!r}")
        weakref.finalize(self, self._staging.close)

    def close(self) -> None:
        self._staging.close()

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
            add_context(error, self.path, name, WHILE_SAVING)
            raise

    def write(self, name: str, items: list[Item]) -> None:
        try:
            for item in items:
                self._sink.write(item)
        except CheckpointError as error:
            add_context(error, self.path, name, WHILE_SAVING)
            raise
        except OSError as error:
            self._name_the_checkpoint(error)
            raise

    def add_object_graph(self) -> None:
        """For tensors that were all named by `object_graph.key_for`."""
        graph = object_graph.graph_of(sorted(map(decode_name, self._ledger.names)))
        self.write(object_graph.GRAPH_KEY, self.accept(object_graph.GRAPH_KEY, graph))

    def commit(self) -> None:
        self._ledger.check(self.path, self._allow_gaps)
        try:
            self._sink.commit()
        except OSError as error:
            self._name_the_checkpoint(error)
            raise
        self.close()

    def _accept(self, key: bytes, value: Any, spec: tuple[Shape, Extents] | None) -> list[Item]:
        if isinstance(value, Lazy):
            return self._accept_whole(Item(key, value.dtype, value.shape, None, value))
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
            return self._accept_whole(Item(key, dtype, array.shape, None, array))
        self._ledger.record_slice(key, dtype.code, shape, box)
        return items

    def _accept_whole(self, item: Item) -> list[Item]:
        items = self._sink.prepare(item)
        self._ledger.record_whole(item.name)
        return items

    def _name_the_checkpoint(self, error: OSError) -> None:
        """The name of a hidden file would tell the user nothing."""
        if error.errno and STAGED_NAME.search(str(error.filename)):
            is_real = error.filename2 and not STAGED_NAME.search(str(error.filename2))
            error.filename = error.filename2 if is_real else self.path
            del error.filename2
