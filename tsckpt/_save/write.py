"""The write stage: encodes tensors into staged data files, whatever the format and the caller."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tsckpt._core.dtypes import STRING
from tsckpt._core.errors import (
    WHILE_SAVING,
    CheckpointError,
    InvalidArgumentError,
    UnimplementedError,
    add_context,
    error_context,
)
from tsckpt._core.names import decode_name, encode_name
from tsckpt._formats.base import Format
from tsckpt._formats.writer import Validator, WriteOptions, WriteResult, name_is_taken
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._save.flatten import FlatState
from tsckpt._save.items import ItemConverter
from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.locks import HIDDEN_NAME
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values import object_graph
from tsckpt._values.arrays import describe
from tsckpt._values.leaf_types import SCALAR_TYPES
from tsckpt._values.pieces import Tie, unwrap_array
from tsckpt._values.tree_spec import Branch, constants_in

_GAP_HINT = "if other ranks hold the rest, save with group="


class Destination(NamedTuple):
    """Where a checkpoint is to be saved, and how."""

    fs: FileSystem
    prefix: str
    format: Format
    options: WriteOptions

    def staging(self) -> contextlib.closing[Staging]:
        """Return a context with a new staging, which removes on exit what was not committed."""
        return contextlib.closing(new_staging(self.fs, self.prefix, self.options.durable))

    def for_one_of_many_writers(self) -> "Destination":
        """Return a copy that allows gaps and leaves metadata and the object graph to the commit."""
        options = self.options._replace(allow_gaps=True, metadata=None, object_graph=False)
        return self._replace(options=options)

    def check_options(self) -> None:
        """Raise now for any option that a save would refuse. This touches no file."""
        with self.staging() as staging:
            CheckpointWriter(staging, self, ProgressTracker()).close()


def write(
    staging: Staging, destination: Destination, state: FlatState, tracker: ProgressTracker
) -> WriteResult:
    """Write a state's tensors to staged files, which no reader sees until they are committed."""
    writer = CheckpointWriter(staging, destination, tracker, borrow_arrays=state.is_in_memory)
    with contextlib.closing(writer):
        writer.write(state, state.tree_spec)
        result = writer.finish(state.tree_spec)
    tracker.finish()
    return result


class CheckpointWriter:
    """Checks tensors as they come, and passes them to the format's writer.

    With `borrow_arrays`, the caller keeps its arrays unchanged until `finish`, so none need be
    copied. For a part, `file_prefix` is where its files go; errors still name the destination.
    """

    def __init__(
        self,
        staging: Staging,
        destination: Destination,
        tracker: ProgressTracker,
        borrow_arrays: bool = False,
        file_prefix: str | None = None,
    ) -> None:
        _, self._path, self._format, _ = destination
        self._options, prefix = _checked_options(destination), file_prefix or self._path
        self._writer = self._format.new_writer(staging, prefix, self._options, tracker)
        self._validator, self._tracker = Validator(), tracker
        self._converter = ItemConverter(self._path, self._writer, self._validator, borrow_arrays)
        self.try_buffer = self._converter.try_buffer  # bound directly, as it runs for every tensor
        self._unfinished_flushes = 0

    @property
    def revision(self) -> int:
        """A number that changes with each write. If a failed call changed it, nothing is usable."""
        return len(self._validator) + self._unfinished_flushes

    def write(self, tensors: Iterable[tuple[str, Any]], tree_spec: Branch | None = None) -> None:
        """Write (name, tensor) pairs, taking each only when it is done with the last.

        Raises if their `tree_spec` holds values that the format would lose.
        """
        self._require_no_lost_constants(tree_spec)
        self._flush()
        if self._format.holds_plain_values:
            tensors = itertools.filterfalse(self._try_write_plain, tensors)
        self._write_items(self._converter.items(tensors))
        self._require_no_lost_constants(tree_spec)  # a generator's tree spec is complete only now

    def count_files(self, tensors: Iterable[tuple[str, Any]]) -> int:
        """Return the most data files that those tensors need. Only `close` may follow."""
        return self._writer.count_files(self._converter.items(tensors))

    def refusals(self, tensors: Iterable[tuple[str, Any]]) -> Iterator[UnimplementedError]:
        """Yield an error for each tensor that the format cannot hold. Only `close` may follow."""
        items = self._converter.items(tensors)
        while True:
            try:
                deque(items, 0)
                return
            except UnimplementedError as error:
                yield error

    def finish(self, tree_spec: Branch | None) -> WriteResult:
        """Check that the slices fit together, and complete the files."""
        if self._options.object_graph:
            graph = object_graph.graph_of(sorted(map(decode_name, self._validator.names)))
            self.write([(object_graph.GRAPH_KEY, graph)])
        self._flush()
        self._validator.check_coverage(self._path, self._options.allow_gaps, _GAP_HINT)
        with errors_naming(self._path):
            return self._writer.finish(tree_spec)

    def close(self) -> None:
        self._writer.close()

    def _flush(self) -> None:
        """Write the small arrays that `try_buffer` has copied."""
        self._unfinished_flushes += 1
        if buffered := self._converter.take_buffered():
            self._write_items(iter(buffered))
        self._unfinished_flushes -= 1

    def _write_items(self, items: Iterator[WriteItem]) -> None:
        with errors_naming(self._path):
            self._writer.write(items)

    def _try_write_plain(self, pair: tuple[str, Any]) -> bool:
        """Write a pair if its value is a plain one and no array, and return whether it was."""
        name, value = pair
        if isinstance(value, Tie) or not isinstance(value, (*SCALAR_TYPES, list, tuple)):
            return False
        with error_context(self._path, name, WHILE_SAVING):
            if (key := encode_name(name)) in self._validator.names:
                raise name_is_taken()
            self._writer.write_plain(name, value)
            self._validator.add_whole(key)
        if self._tracker.has_callback:
            self._tracker.advance(_array_bytes(value))
        return True

    def _require_no_lost_constants(self, tree_spec: Branch | None) -> None:
        if tree_spec is None or self._format.holds_all_constants:
            return
        for name, constant in constants_in(tree_spec):
            with error_context(self._path, name, WHILE_SAVING):
                self._format.check_constant(constant)


def tracker_for(
    state: FlatState, options: WriteOptions, progress: Progress | None
) -> ProgressTracker:
    """Return a tracker for writing a state. It has a total if that needs no tensor to be loaded."""
    if progress is None or not state.is_in_memory:
        return ProgressTracker(progress)
    try:
        total = sum(map(_array_bytes, state.values))
    except CheckpointError:  # writing will raise this again, with the tensor's name
        return ProgressTracker(progress)
    return ProgressTracker(progress, total + STRING.itemsize if options.object_graph else total)


def _array_bytes(value: Any) -> int:
    shape, dtype = describe(unwrap_array(value))
    return math.prod(shape) * dtype.itemsize


@contextlib.contextmanager
def errors_naming(checkpoint: str) -> Iterator[None]:
    """Put the checkpoint's path into errors that name only a tensor, or a hidden file."""
    try:
        yield
    except CheckpointError as error:
        if error.tensor is not None:
            add_context(error, checkpoint)
        raise
    except OSError as error:
        if error.errno and HIDDEN_NAME.search(str(error.filename)):
            is_visible = error.filename2 and not HIDDEN_NAME.search(str(error.filename2))
            error.filename = error.filename2 if is_visible else checkpoint
            del error.filename2
        raise


def _checked_options(destination: Destination) -> WriteOptions:
    _, prefix, format, options = destination
    if (limit := options.max_shard_bytes) is not None:
        if not hasattr(limit, "__index__") or limit < 1:
            raise InvalidArgumentError("max_shard_bytes must be a whole number from 1 up")
        if not format.can_shard:
            raise InvalidArgumentError(f"{format.name} cannot be written in shards", path=prefix)
        options = options._replace(max_shard_bytes=int(limit))
    if options.object_graph and not format.holds_object_graph:
        raise InvalidArgumentError(f"{format.name} cannot hold an object graph", path=prefix)
    for key, value in (options.metadata or {}).items():
        if not format.holds_metadata(key, value):
            reason = f"{format.name} cannot hold {value!r:.60} as the metadata {key!r}; use V2"
            raise UnimplementedError(reason, path=prefix)
    return options
