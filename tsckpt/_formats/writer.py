"""What the writers of all formats share: their options, their result, and the checks on slices."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.boxes import BoxTree, cut, find_gap
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import (
    AS_SENTENCE,
    WHILE_SAVING,
    CheckpointError,
    InvalidArgumentError,
    add_context,
    error_context,
)
from tsckpt._core.limits import MAX_SHARDS
from tsckpt._core.metadata import Metadata
from tsckpt._core.names import decode_name
from tsckpt._core.slices import (
    Box,
    Shape,
    box_of,
    extents_for,
    format_extents,
    whole_box,
    whole_extents,
)
from tsckpt._core.types import Ranks
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import FindTarget, StagedFile, Staging, UploadTarget
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import ProgressTracker, Threads
from tsckpt._values.rank_trees import RankTrees
from tsckpt._values.tree_spec import Branch


class ItemGroup(NamedTuple):
    """Items that get data files of their own, or that an existing data file holds already."""

    items: list[WriteItem]
    file: SourceFile | None = None
    entries: Sequence[Entry] = ()  # where each item lies in that file


class WriteOptions(NamedTuple):
    """How a checkpoint is written. A format ignores the options that mean nothing to it.

    Those from `allow_gaps` on differ from their defaults only for parts and TensorFlow's ops.
    """

    durable: bool = True
    threads: int | None = None
    max_shard_bytes: int | None = None
    metadata: Metadata | None = None
    object_graph: bool = False  # add one, for tensors that are all named by `object_graph.key_for`
    # V2: divides the items that stay in memory among the files, as an incremental save does.
    group_items: Callable[[list[WriteItem]], list[ItemGroup]] | None = None
    opaque_labels: Mapping[str, Any] | None = None  # the dtypes of opaque tensors, by name
    # pytorch: the pickle to store, in place of one of the tree spec. It refers to the tensors as
    # the storages "0", "1" and so on.
    pickle: bytes | None = None
    allow_gaps: bool = False  # between the slices of a tensor
    merge_replicas: bool = True  # in a merge, keep one of identical tensors and do not refuse them
    replace_other_formats: bool = True  # remove a checkpoint of another format at that prefix
    chunk_checksums: bool = True  # V2: let a part of a large tensor be checked by itself
    alignment: int = 64  # V2: of large payloads, so that they can be mapped
    split_large_slices: bool = True  # V1: split a slice that is over the limit, and do not refuse
    isolate_tensor_list: bool = True  # V1: in a block of its own, to outlive damage to a tensor


class WriteResult(NamedTuple):
    """The data files that one writer has finished, and what they hold. It can be pickled."""

    files: tuple[str, ...]  # staged paths, or for a part, names within its folder
    # Which tensor lies where: V2's `Index`, safetensors' `ShardIndex`, or None for the others.
    index: Any = None
    part: str | None = None  # the name of the part's folder, if another process may commit it


class RankResults(NamedTuple):
    """What all ranks of a group have written, and how their states differ."""

    rank_count: int
    results: list[tuple[int, WriteResult]]  # each with its writer, in the order of their files
    trees: RankTrees
    # The versions of tensors that are not the lowest rank's: by writer and name, who holds each.
    versions: dict[tuple[int, str], Ranks]


class Manifest(NamedTuple):
    """A whole checkpoint that is staged, and ready to be committed."""

    files: tuple[str, ...]  # the staged data files, in shard order
    index: Any = None  # as in `WriteResult`
    index_file: str | None = None  # the index, if it could be staged before the commit


class FormatWriter(abc.ABC):
    """Encodes tensors into staged data files. Publishing those is left to the commit."""

    def __init__(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> None:
        self._staging, self._prefix = staging, prefix
        self._options, self._tracker = options, tracker
        self._threads = Threads.chosen(options.threads)
        self._file_count = 0
        self._targets: list[UploadTarget] | None = None

    def max_unprepared_bytes(self, dtype: DType) -> int:
        """Return the size up to which a whole tensor with an ordinary name may skip `prepare`.

        Such a name has 1 to 1,000 bytes of valid UTF-8, none zero, and does not begin with "__".
        """
        return -1

    @abc.abstractmethod
    def prepare(self, item: WriteItem) -> list[WriteItem]:
        """Raise unless the format can store an item, and return it, split if it is too large."""

    def write(self, items: Iterator[WriteItem]) -> None:
        """Write prepared items.

        Unless an item is borrowed, its array is written or copied before the next is taken.
        """
        while item := self._write_batch(items):
            try:
                self._write_item(item)
            except CheckpointError as error:
                add_context(error, None, decode_name(item.name), WHILE_SAVING)
                raise
            del item  # so that a generator's next tensor need not fit beside this one

    def write_plain(self, name: str, value: Any) -> None:
        """Write a scalar, or nested lists of them. A format that `holds_plain_values` has this."""
        raise NotImplementedError

    def count_files(self, items: Iterable[WriteItem]) -> int:
        """Return the most files that those items need. A format that `can_merge` implements it."""
        raise NotImplementedError

    def tie(self, name: bytes, first: bytes, nbytes: int) -> bool:
        """Record a second name for the tensor `first`. Return False if the format cannot."""
        return False

    @abc.abstractmethod
    def finish(self, tree_spec: Branch | None) -> WriteResult:
        """Complete the data files. The caller has checked that no two items overlap."""

    def close(self) -> None:
        """Close any temporary file, so that the staging can remove it."""
        return None

    @abc.abstractmethod
    def _write_item(self, item: WriteItem) -> None:
        """Write one item. Errors need not name the tensor."""

    def _write_batch(self, items: Iterator[WriteItem]) -> WriteItem | None:
        """Write as many items as can go in one batch, and return the one after those, if any."""
        return next(items, None)

    @abc.abstractmethod
    def _upload_targets(self) -> list[UploadTarget]:
        """Return the final names of the data files, if those are known by now and safe to use."""

    def _new_output(self) -> Output:
        return Output(self._new_file(), self._threads, self._tracker)

    def _new_file(self) -> StagedFile:
        number, self._file_count = self._file_count, self._file_count + 1
        return self._staging.create(self._target_finder(number))

    def _reuse_files(self, originals: list[SourceFile]) -> list[str]:
        """Stage existing files as the next ones, and return the paths of as many as could be."""
        numbers = range(self._file_count, self._file_count + len(originals))
        paths = self._staging.reuse(originals, list(map(self._target_finder, numbers)))
        self._file_count += len(paths)
        return paths

    def _target_finder(self, number: int) -> FindTarget:
        def find_target() -> UploadTarget | None:
            if self._targets is None:
                self._targets = self._upload_targets()
            return self._targets[number] if number < len(self._targets) else None

        return find_target


def split(item: WriteItem, cost: Callable[[WriteItem], int], limit: int) -> Iterator[WriteItem]:
    """Cut an item into slices that each cost at most `limit`, or have just one element."""
    array, total = item.array, cost(item)
    if total <= limit or array.size <= 1:
        yield item
        return
    count = max(array.size * limit // total, 1)
    if item.dtype.kind == "O":  # strings differ in cost, so halving bounds the recursion
        count = min(count, (array.size + 1) // 2)
    outer = box_of(item.extents or whole_extents(item.shape), item.shape)
    for box in cut(whole_box(array.shape), count):
        index = tuple(slice(axis.start, axis.stop) for axis in box)
        extents = extents_for(
            tuple(axis[i] for axis, i in zip(outer, index, strict=True)), item.shape
        )
        yield from split(item.with_array(extents, array[index]), cost, limit)


def check_shard_count(count: int) -> None:
    if count > MAX_SHARDS:
        raise InvalidArgumentError(
            f"it would take more than the limit of {MAX_SHARDS} shards; raise max_shard_bytes"
        )


def name_is_taken() -> InvalidArgumentError:
    return InvalidArgumentError("that name is taken already")


class _SlicedTensor(NamedTuple):
    dtype: int
    shape: Shape
    boxes: dict[Box, None]  # an ordered set

    def __str__(self) -> str:
        return f"{dtypes.name_of(self.dtype)} {self.shape}"

    def quote(self, box: Box) -> str:
        return repr(format_extents(extents_for(box, self.shape)))


class Validator:
    """Refuses duplicate names, and slices that conflict, overlap or leave gaps.

    TensorFlow would write such a checkpoint, and then be unable to read it. The `add` methods leave
    it to the caller to name the tensor in their errors.
    """

    def __init__(self) -> None:
        self.names: set[bytes] = set()
        self._sliced: dict[bytes, _SlicedTensor] = {}
        self._slice_count = 0

    def __len__(self) -> int:
        """Return the number of whole tensors and slices that have been added."""
        return len(self.names) - len(self._sliced) + self._slice_count

    def add_whole(self, name: bytes) -> None:
        if name in self.names:
            raise name_is_taken()
        self.names.add(name)

    def add_slice(
        self, name: bytes, dtype: int, shape: Shape, box: Box, may_repeat: bool = False
    ) -> None:
        if name in self.names and name not in self._sliced:
            raise InvalidArgumentError("that name is taken already, by a whole tensor")
        self.names.add(name)
        this = _SlicedTensor(dtype, shape, {})
        tensor = self._sliced.setdefault(name, this)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise InvalidArgumentError(f"this slice is of {this}, but an earlier one of {tensor}")
        if all(box) and box in tensor.boxes and not may_repeat:
            raise InvalidArgumentError(f"the slice {tensor.quote(box)} is given twice")
        tensor.boxes[box] = None
        self._slice_count += 1

    def check_coverage(self, path: str, allow_gaps: bool, gap_hint: str = "") -> None:
        """Raise if any tensor's slices overlap, or leave a gap."""
        for name, tensor in self._sliced.items():
            with error_context(path, decode_name(name), AS_SENTENCE):
                boxes = list(tensor.boxes)
                if len(boxes) > 1 and (overlap := BoxTree.of(boxes).find_overlap()):
                    first, second = (tensor.quote(boxes[i]) for i in overlap)
                    raise InvalidArgumentError(f"has slices that overlap: {first} and {second}")
                if not allow_gaps and (gap := find_gap(boxes, whole_box(tensor.shape))):
                    reason = f"has a gap: no slice covers {tensor.quote(gap)}"
                    raise InvalidArgumentError(reason, hint=gap_hint)
