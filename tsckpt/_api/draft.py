"""The one path by which tensors are written, whatever the format and whoever the caller."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Self

from tsckpt._api.intake import Intake
from tsckpt._core.errors import (
    WHILE_SAVING,
    CheckpointError,
    InvalidArgumentError,
    UnimplementedError,
    add_context,
)
from tsckpt._core.names import decode_name
from tsckpt._formats.base import Format
from tsckpt._formats.ledger import Ledger
from tsckpt._formats.tensorflow import files
from tsckpt._formats.writer import WriteOptions
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._save.flatten import Tensors
from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Changes, Staging
from tsckpt._storage.staging.signs import HIDDEN_NAME
from tsckpt._transfer.workers import ProgressTracker
from tsckpt._values import object_graph
from tsckpt._values.tree_spec import Branch, constants_in

_GAP_HINT = "if other ranks hold the rest, save with group="


class Draft:
    """A checkpoint being written. Nothing is visible until `commit`, and `close` drops the rest."""

    def __init__(
        self,
        staging: Staging,
        prefix: str,
        format: Format,
        options: WriteOptions,
        tracker: ProgressTracker | None = None,
        shown_as: str | None = None,
    ) -> None:
        """Errors name `shown_as`, if the prefix would mean nothing to the user."""
        self.path, self._staging = shown_as or prefix, staging
        options = options._replace(max_shard_bytes=_checked_limit(options.max_shard_bytes))
        if options.max_shard_bytes is not None and not format.can_shard:
            raise InvalidArgumentError(f"{format.name} cannot be written in shards", path=prefix)
        _require_held(format, options, prefix)
        staging.inherit_access(lambda fs: files.paths_at(fs, prefix) + format.paths_at(fs, prefix))
        self._writer = format.new_writer(
            self._staging, prefix, options, tracker or ProgressTracker()
        )
        self._ledger, self._format, self._options = Ledger(), format, options
        self.tree_spec: Branch | None = None  # of the state, for a caller that has one
        self._intake = Intake(self.path, self._writer, self._ledger, options.borrow_arrays)
        self.hold = self._intake.hold  # with no method between, as it is called for every tensor
        self._unfinished_flushes = 0

    @classmethod
    def at(
        cls,
        fs: FileSystem,
        prefix: str,
        format: Format,
        options: WriteOptions,
        tracker: ProgressTracker | None = None,
        shown_as: str | None = None,
    ) -> Self:
        """With a staging of its own."""
        return cls(
            new_staging(fs, prefix, options.durable), prefix, format, options, tracker, shown_as
        )

    @property
    def revision(self) -> int:
        """If a call that raised has changed this, the draft cannot be committed."""
        return len(self._ledger) + self._unfinished_flushes

    def add(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """Accepts and writes tensors, taking each only when it is done with the last."""
        self.flush()
        self._write(self._intake.items(tensors))

    def add_state(self, tensors: Tensors) -> None:
        """As `add`, and refuses the values that would be lost with the structure."""
        self._require_no_constants(tensors.tree_spec)
        self.add(tensors)
        self._require_no_constants(tensors.tree_spec)  # a stream's is whole only by now

    def flush(self) -> None:
        """Gives the sink what `hold` has taken."""
        self._unfinished_flushes += 1
        if held := self._intake.release():
            self._write(iter(held))
        self._unfinished_flushes -= 1

    def refusals(self, tensors: Iterable[tuple[str, Any]]) -> Iterator[UnimplementedError]:
        """For those that the format cannot hold. Writes nothing, and ends the draft's use."""
        items = self._intake.items(tensors)
        while True:
            try:
                deque(items, 0)
                return
            except UnimplementedError as error:
                yield error

    def finish(self) -> Changes:
        """Completes the files, for a caller that commits them together with others."""
        if self._options.object_graph:
            graph = object_graph.graph_of(sorted(map(decode_name, self._ledger.names)))
            self.add([(object_graph.GRAPH_KEY, graph)])
        self.flush()
        self._ledger.check(self.path, self._options.allow_gaps, _GAP_HINT)
        with naming(self.path):
            changes = self._writer.finish(self.tree_spec)
        self._writer.close()
        return changes

    def commit(self) -> None:
        changes = self.finish()
        with naming(self.path):
            self._staging.commit(changes)
        self.close()

    def close(self) -> None:
        try:
            self._writer.close()
        finally:
            self._staging.close()

    def _require_no_constants(self, tree_spec: Branch) -> None:
        for name, value in () if self._format.holds_tree_spec else constants_in(tree_spec):
            raise InvalidArgumentError(
                f"{self._format.name} holds only tensors, and {value!r:.60} is none; use V2",
                path=self.path,
                tensor=name,
                wording=WHILE_SAVING,
            )

    def _write(self, items: Iterator[WriteItem]) -> None:
        with naming(self.path):
            self._writer.write(items)


@contextlib.contextmanager
def naming(checkpoint: str) -> Iterator[None]:
    """A sink names only the tensor, and a hidden file's name would tell the user nothing."""
    try:
        yield
    except CheckpointError as error:
        if error.tensor is not None:
            add_context(error, checkpoint)
        raise
    except OSError as error:
        if error.errno and HIDDEN_NAME.search(str(error.filename)):
            is_real = error.filename2 and not HIDDEN_NAME.search(str(error.filename2))
            error.filename = error.filename2 if is_real else checkpoint
            del error.filename2
        raise


def _require_held(format: Format, options: WriteOptions, prefix: str) -> None:
    if options.object_graph and not format.holds_object_graph:
        raise InvalidArgumentError(f"{format.name} cannot hold an object graph", path=prefix)
    for key, value in (options.metadata or {}).items():
        if not format.holds_metadata(key, value):
            reason = f"{format.name} cannot hold {value!r:.60} as the metadata {key!r}; use V2"
            raise UnimplementedError(reason, path=prefix)


def _checked_limit(max_shard_bytes: Any) -> int | None:
    if max_shard_bytes is None:
        return None
    if not hasattr(max_shard_bytes, "__index__") or max_shard_bytes < 1:
        raise InvalidArgumentError("max_shard_bytes must be a whole number from 1 up")
    return int(max_shard_bytes)
