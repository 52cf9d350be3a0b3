"""Opens checkpoints for the commands, and reads their tensors in bounded memory.

Small tensors are read in batches. Large ones are read in blocks, where a block is a flat array of
consecutive elements in C order.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor, read_selection
from tsckpt._core.boxes import cut, split_flat_range, volume
from tsckpt._core.dtypes import BYTE, DType
from tsckpt._core.selection import Region, Selection
from tsckpt._core.slices import Box, shape_of, whole_box
from tsckpt._core.types import Array, Path
from tsckpt._formats.joining import FEW_COLUMNS, joined
from tsckpt._formats.locate import locate
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader, Location, OpaqueTensor
from tsckpt._formats.row_blocks import LONG_ROW_BLOCK_BYTES, RowBlocks, count_columns
from tsckpt._formats.shard_sets.names import ShardPattern, shard_pattern
from tsckpt._formats.spool import Spool, Spooled
from tsckpt._kernels.engine._engine import Request, whole_requests
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.connect import absolute, connect, options_for
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._transfer import reading
from tsckpt._transfer.output import raw_stream
from tsckpt._transfer.plan import Payload
from tsckpt._transfer.workers import ONE_THREAD, Progress, ProgressTracker, Scratch, Task
from tsckpt._values.pieces import LazyTensor

_MAX_BOX_ELEMENTS = 512 << 10
_BLOCK_BYTES = 4 << 20
_BATCH_BYTES = 2 << 20
_ARRAY_OVERHEAD_BYTES = 256  # the memory that an array takes besides its elements


def open_checkpoint(
    path: Path, storage_options: dict[str, Any] | None, single_shard: bool = False
) -> Checkpoint:
    """Open a checkpoint without warning of missing shards, which each command reports itself.

    With `single_shard`, a file of a sharded set is opened alone, without the rest of the set.
    """
    fs, own_path = connect(path, options_for(path, storage_options))
    return Checkpoint(open_reader(fs, own_path, locate=_locate_shard if single_shard else locate))


def _locate_shard(fs: ReadableFileSystem, file: str) -> Location:
    """Locate a file such as a safetensors shard alone. V1, V2 and DCP stay whole."""
    found = locate(fs, file)
    return Location(found.format, file, (file,)) if found.is_export else found


def shard_set_of(path: Path) -> ShardPattern | None:
    """Return the sharded set that a path belongs to, judging by its name alone."""
    return shard_pattern(absolute(path))


def new_tracker(
    source: Checkpoint, names: Iterable[str], progress: Progress | None
) -> ProgressTracker:
    """Return a progress tracker whose total is the size of those tensors as arrays."""
    return ProgressTracker(progress, reader_of(source).array_bytes(names) if progress else None)


def split_box(box: Box) -> Iterator[Box]:
    """Split a box into boxes that are small enough to read at once. An empty box yields none."""
    return cut(box, _MAX_BOX_ELEMENTS) if volume(box) else iter(())


def read_box(tensor: StoredTensor, box: Box) -> Array:
    shape = shape_of(box)
    return read_selection(tensor, None if shape == tensor.shape else Selection(box, shape))


class BlockReader:
    """Reads the numeric tensors of one checkpoint, in batches or in blocks.

    Whatever the stored layout, each byte is read at most twice.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.reader = reader_of(checkpoint)
        self.threads = self.reader.threads
        self._row_blocks = RowBlocks()
        self._spooled = functools.lru_cache(2)(functools.partial(_spool, self.reader))
        self._primed: set[str] = set()
        self._priming_lock = threading.Lock()

    def read_small(self, names: list[str]) -> list[Array]:
        """Read a batch of small tensors on the calling thread."""
        return self.reader.read_in_this_thread(whole_requests(names))

    def read_concatenated(self, names: list[str]) -> Array:
        """Read a batch of small tensors of one dtype into a single flat array."""
        arrays: list[Any] = self.read_small(names)
        return np.frombuffer(b"".join(arrays), arrays[0].dtype)

    def lazy_tensor(self, name: str) -> LazyTensor:
        """Return a large tensor whose blocks are cheap to read in roughly ascending order."""
        return self._row_blocks.wrap(*self.unbuffered_tensor(name))

    def unbuffered_tensor(self, name: str) -> tuple[LazyTensor, int]:
        """Return a large tensor and its number of column slices, with no buffer of row blocks.

        The caller should read it in row blocks of a size that suits that number. A very large
        tensor that has many column slices, or is stored transposed, is copied to a temporary file
        on its first read.

        This raises at once if the files cannot hold the tensor, before a writer reserves disk space
        for it.
        """
        shape, dtype = self.reader.entries[name].shape, self.reader.dtype(name)
        stored = self.reader.payloads(name, whole_box(shape))
        boxes = [box for box, _ in stored]
        tensor = LazyTensor(shape, dtype, functools.partial(self._read_range, name, boxes))
        columns = count_columns(boxes)
        if tensor.nbytes <= LONG_ROW_BLOCK_BYTES:
            return tensor, columns
        if any(itertools.starmap(_is_transposed, stored)):
            columns = max(count_columns(_contiguous_boxes(stored, dtype)), FEW_COLUMNS + 1)
        if columns > FEW_COLUMNS:
            tensor = LazyTensor(
                shape, dtype, lambda start, out: self._spooled(name).fill(start, out)
            )
        return tensor, columns

    def _read_range(self, name: str, boxes: list[Box], start: int, out: Array) -> None:
        """Fill `out` with the tensor's elements from `start` on. `boxes` are its stored slices."""
        shape = self.reader.entries[name].shape
        if len(out) == math.prod(shape):
            requests = [Request(name, None, out.reshape(shape))]
        else:
            self._prime_slices(name, boxes, out.itemsize)
            parts = split_flat_range(shape, start, out)
            requests = [Request(name, Selection(box, part.shape), part) for box, part in parts]
        self.reader.read_in_this_thread(requests)

    def _prime_slices(self, name: str, boxes: list[Box], itemsize: int) -> None:
        """Read one element of each large slice of a tensor, once, while other threads wait.

        The first partial read of a slice can cost a pass over all of it. Without this, every thread
        would make that pass.
        """
        with self._priming_lock:
            if name not in self._primed:
                large = (box for box in boxes if volume(box) * itemsize > _BLOCK_BYTES)
                corners = (tuple(axis[:1] for axis in box) for box in large)
                self.reader.read([Request(name, Selection.of(corner)) for corner in corners])
                self._primed.add(name)


def _spool(reader: FormatReader, name: str) -> LazyTensor:
    """Copy a tensor to a temporary file, and return a lazy tensor that reads the copy.

    The copy has no checksums, since verifying them would make each row block read whole chunks of
    every slice. The file is unlinked at once, and lasts as long as it is held open.
    """
    shape, dtype = reader.entries[name].shape, reader.dtype(name)
    boxes = _contiguous_boxes(reader.payloads(name, whole_box(shape)), dtype)
    with contextlib.closing(temporary_staging()) as staging:
        spool = Spool(staging)
        slices: list[Array | Spooled] = []
        scratch = Scratch()  # one buffer, since the allocator may keep several freed ones
        for box in boxes:
            array = scratch.array(volume(box), dtype.numpy).reshape(shape_of(box))
            reader.read([Request(name, Selection.of(box), array)])
            slices.append(spool.put(raw_stream(array, dtype)))
        return joined(shape, dtype, boxes, slices)


def _is_transposed(box: Box, payload: Payload) -> bool:
    """Return whether a slice's outermost axis in the file is not its first one.

    Any block of such a slice is spread over all of its bytes.
    """
    axes = [axis for axis in payload.stored_order(len(box)) if len(box[axis]) > 1]
    return bool(axes) and axes[0] != min(axes)


def _contiguous_boxes(stored: list[tuple[Box, Payload]], dtype: DType) -> list[Box]:
    """Split stored slices into boxes of bounded size, each contiguous in its file."""
    parts = []
    for box, payload in stored:
        order = payload.stored_order(len(box))
        for part in cut(tuple(box[axis] for axis in order), LONG_ROW_BLOCK_BYTES // dtype.itemsize):
            parts.append(tuple(part[order.index(axis)] for axis in range(len(box))))
    return parts


def raw_bytes_of(opaque: OpaqueTensor) -> LazyTensor:
    """Return the bytes of a tensor with an unsupported dtype, as a lazy tensor."""

    def make(start: int, out: Array) -> None:
        if len(out):
            wanted = Region((opaque.size,), (range(start, start + len(out)),), out)
            reading.run(opaque.payload.read(wanted, True), True, ONE_THREAD)

    return LazyTensor((opaque.size,), BYTE, make)


def batch_names(sizes: dict[str, int]) -> Iterator[tuple[list[str], int]]:
    """Group small tensors into batches to read together. Yield each one's names and byte size."""
    names, byte_counts = list(sizes), np.fromiter(sizes.values(), np.int64, len(sizes))
    batch_numbers = np.cumsum(byte_counts + _ARRAY_OVERHEAD_BYTES) // _BATCH_BYTES
    ends = [0, *(np.flatnonzero(np.diff(batch_numbers)) + 1), len(names)] if names else []
    for start, stop in itertools.pairwise(ends):
        yield names[start:stop], int(byte_counts[start:stop].sum())


def block_tasks(tensors: Sequence[LazyTensor], visit: Callable[..., None]) -> Iterator[Task]:
    """Return tasks that call `visit(start, *blocks)` for every block of tensors of one shape.

    `start` is the flat index of the first element, and there is one block for each tensor. The
    blocks are valid only during the call. Progress is counted in the first tensor's bytes.
    """

    def task(start: int, count: int, scratch: Scratch) -> int:
        blocks = []
        for tensor in tensors:
            blocks.append(scratch.array(count, tensor.dtype.numpy))
            tensor.fill(start, blocks[-1])
            scratch = scratch.second
        visit(start, *blocks)
        return blocks[0].nbytes

    size, step = tensors[0].size, _BLOCK_BYTES // sum(tensor.dtype.itemsize for tensor in tensors)
    return (functools.partial(task, at, min(step, size - at)) for at in range(0, size, step))
