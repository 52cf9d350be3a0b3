"""What writes a checkpoint of one format, and the options that it is given."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import WHILE_SAVING, CheckpointError, add_context
from tsckpt._core.metadata import Metadata
from tsckpt._core.names import decode_name
from tsckpt._formats.spool import Spool
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging.base import Changes, Place, Staging
from tsckpt._storage.staging.file import StagedFile
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import ProgressTracker, Threads
from tsckpt._values.tree_spec import Branch


class WriteOptions(NamedTuple):
    """How a checkpoint is written. A format ignores the options that mean nothing to it."""

    durable: bool = True
    threads: int | None = None
    max_shard_bytes: int | None = None
    metadata: Metadata | None = None
    object_graph: bool = False  # for tensors that are all named by `object_graph.key_for`
    foreign_labels: Mapping[str, Any] | None = None  # of the tensors that come as bytes, by name
    borrow_arrays: bool = False  # they stay unchanged until the commit, so need no copy
    allow_gaps: bool = False  # between the slices of a tensor
    replace_other_formats: bool = True  # remove a checkpoint of another format at that prefix
    chunk_checksums: bool = True  # V2: let a part of a large tensor be checked by itself
    alignment: int = 64  # V2: of large payloads, so that they can be mapped
    split_large_slices: bool = True  # V1: do not refuse those that are over its limit
    isolate_tensor_list: bool = True  # V1: in a block of its own, to outlive damage to a tensor


class FormatWriter(abc.ABC):
    """Writes items to staged files, and says how to make those the checkpoint at a prefix."""

    def __init__(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> None:
        self._staging, self._prefix, self._options, self._tracker = (
            staging,
            prefix,
            options,
            tracker,
        )
        self._threads = Threads.chosen(options.threads)
        self._spool = Spool(staging, self._threads, tracker)  # has no file until it is used
        self._file_count = 0
        self._places: list[Place] | None = None

    def max_unprepared_bytes(self, dtype: DType) -> int:
        """Up to which a whole tensor with an ordinary name is sure to pass `prepare` unchanged.

        Such a name has 1 to 1,000 bytes of valid UTF-8, none zero, and does not begin with "__".
        """
        return -1

    @abc.abstractmethod
    def prepare(self, item: WriteItem) -> list[WriteItem]:
        """The items to store for this one. Raises, with nothing written, if it cannot be stored."""

    def write(self, items: Iterator[WriteItem]) -> None:
        """Takes prepared items. It is done with each by the next, unless that is borrowed."""
        while item := self._write_batch(items):
            try:
                self._write_item(item)
            except CheckpointError as error:
                add_context(error, None, decode_name(item.name), WHILE_SAVING)
                raise
            del item  # so that a generator's next tensor need not fit beside this one

    def tie(self, name: bytes, first: bytes, nbytes: int) -> bool:
        """Gives a tensor that has been prepared one more name, if the format can."""
        return False

    @abc.abstractmethod
    def finish(self, tree_spec: Branch | None) -> Changes:
        """Completes the files, and gives the changes that publish them. No two items overlap."""

    def close(self) -> None:
        """Comes before the staged files are removed."""
        self._spool.close()

    @abc.abstractmethod
    def _write_item(self, item: WriteItem) -> None:
        """Its errors need not name the tensor."""

    def _write_batch(self, items: Iterator[WriteItem]) -> WriteItem | None:
        """Writes the next items that can go together, and gives the one after those, if any."""
        return next(items, None)

    @abc.abstractmethod
    def _find_places(self) -> list[Place]:
        """Where its files of tensors can go without being staged, if that is known by now."""

    def _new_output(self) -> Output:
        return Output(self._new_file(), self._threads, self._tracker)

    def _new_file(self) -> StagedFile:
        number, self._file_count = self._file_count, self._file_count + 1

        def find_place() -> Place | None:
            if self._places is None:
                self._places = self._find_places()
            return self._places[number] if number < len(self._places) else None

        return self._staging.create(find_place)

    @property
    def _listed(self) -> FileSystem:
        return self._staging.listing.fs
