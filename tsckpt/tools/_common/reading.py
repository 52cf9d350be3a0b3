"""What the tools ask of an open checkpoint.

Reads tensors of numbers in bounded memory: small ones in batches, large ones a run at a time.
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
from tsckpt._core.boxes import cut, parts_of_run, volume
from tsckpt._core.dtypes import BYTE, DType
from tsckpt._core.selection import Region, Selection
from tsckpt._core.slices import Box, shape_of, whole_box
from tsckpt._core.types import Array, Path
from tsckpt._formats.joining import FEW_COLUMNS, joined
from tsckpt._formats.locate import locate
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import Foreign, FormatReader, Location
from tsckpt._formats.row_blocks import LONG_ROW_BLOCK_BYTES, RowBlocks, count_columns
from tsckpt._formats.shard_sets.names import Numbered, set_of
from tsckpt._formats.spool import Spool, Spooled
from tsckpt._kernels.engine._plan import Request, whole_requests
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import absolute, connect, options_for
from tsckpt._storage.staging.renaming import temporary_staging
from tsckpt._transfer import reading
from tsckpt._transfer.plan import Payload
from tsckpt._transfer.stream import raw_stream
from tsckpt._transfer.workers import ONE_THREAD, Scratch, Task
from tsckpt._values.pieces import LazyTensor

EDGE_ITEMS = 3  # that are shown at each end of a long axis
_PORTION_ELEMENTS = 512 << 10
_RUN_BYTES = 4 << 20
_BATCH_BYTES = 2 << 20
_BYTES_PER_ARRAY = 256  # that a small one takes beside its elements


def open_checkpoint(path: Path, storage_options: dict[str, Any] | None) -> Checkpoint:
    """With no warning of missing shards, as each tool has its own way to report those."""
    return Checkpoint(open_reader(*connect(path, options_for(path, storage_options)), True, None))


def array_bytes(checkpoint: Checkpoint, names: Iterable[str]) -> int:
    """The progress that reading those tensors makes."""
    return reader_of(checkpoint).array_bytes(names)


def dtype_of(checkpoint: Checkpoint, name: str) -> DType:
    return reader_of(checkpoint).dtype(name)


def portions(box: Box) -> Iterator[Box]:
    return cut(box, _PORTION_ELEMENTS) if volume(box) else iter(())


def read_box(tensor: StoredTensor, box: Box) -> Array:
    shape = shape_of(box)
    return read_selection(tensor, None if shape == tensor.shape else Selection(box, shape))


def open_one_shard(path: Path, storage_options: dict[str, Any] | None) -> Checkpoint:
    """Without the rest of its set."""

    def alone(fs: FileSystem, file: str) -> Location:
        found = locate(fs, file)
        return Location(found.format, file, (file,)) if found.is_export else found

    return Checkpoint(
        open_reader(*connect(path, options_for(path, storage_options)), True, None, alone)
    )


def set_of_shard(path: Path) -> Numbered | None:
    """Going by its name alone."""
    return set_of(absolute(path))


class Runs:
    """The numbers in one checkpoint. Whatever their layout, each byte is read at most twice."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.reader = reader_of(checkpoint)
        self.threads = self.reader.threads
        self._row_blocks = RowBlocks()
        self._spooled = functools.lru_cache(2)(functools.partial(_spool, self.reader))
        self._surveyed: set[str] = set()
        self._survey_lock = threading.Lock()

    def read(self, names: list[str]) -> list[Array]:
        """A batch of small tensors."""
        return self.reader.read_in_this_thread(whole_requests(names))

    def read_as_one(self, names: list[str]) -> Array:
        """The elements of a batch of small tensors of one dtype, end to end."""
        arrays: list[Any] = self.read(names)
        return np.frombuffer(b"".join(arrays), arrays[0].dtype)

    def lazy(self, name: str) -> LazyTensor:
        """A large tensor, to be taken in runs that go roughly from first to last."""
        return self._row_blocks.of(*self.with_columns(name))

    def with_columns(self, name: str) -> tuple[LazyTensor, int]:
        """A large tensor and its count of columns, for a caller that takes it band by band.

        Raises now if the files cannot back it, before a writer reserves the disk for it.
        """
        shape, dtype = self.reader.entries[name].shape, self.reader.dtype(name)
        stored = self.reader.payloads(name, whole_box(shape))
        boxes = [box for box, _ in stored]
        tensor = LazyTensor(shape, dtype, functools.partial(self._read_run, name, boxes))
        columns = count_columns(boxes)
        if tensor.nbytes <= LONG_ROW_BLOCK_BYTES:
            return tensor, columns
        if any(itertools.starmap(_is_transposed, stored)):
            columns = max(count_columns(_parts_as_stored(stored, dtype)), FEW_COLUMNS + 1)
        if columns > FEW_COLUMNS:
            tensor = LazyTensor(
                shape, dtype, lambda start, out: self._spooled(name).fill(start, out)
            )
        return tensor, columns

    def _read_run(self, name: str, boxes: list[Box], start: int, out: Array) -> None:
        shape = self.reader.entries[name].shape
        if len(out) == math.prod(shape):
            requests = [Request(name, None, out.reshape(shape))]
        else:
            self._survey(name, boxes, out.itemsize)
            parts = parts_of_run(shape, start, out)
            requests = [Request(name, Selection(box, part.shape), part) for box, part in parts]
        self.reader.read_in_this_thread(requests)

    def _survey(self, name: str, boxes: list[Box], itemsize: int) -> None:
        """The first part of a slice can cost a pass over all of it, which only one thread makes."""
        with self._survey_lock:
            if name not in self._surveyed:
                large = (box for box in boxes if volume(box) * itemsize > _RUN_BYTES)
                corners = (tuple(axis[:1] for axis in box) for box in large)
                self.reader.read([_request(name, corner) for corner in corners])
                self._surveyed.add(name)


def _spool(reader: FormatReader, name: str) -> LazyTensor:
    """A copy with no checksums, which would have each band read whole chunks of every slice.

    Its file is removed at once, and lasts for as long as it is held open.
    """
    shape, dtype = reader.entries[name].shape, reader.dtype(name)
    boxes = _parts_as_stored(reader.payloads(name, whole_box(shape)), dtype)
    with contextlib.closing(temporary_staging()) as staging:
        spool = Spool(staging)
        slices: list[Array | Spooled] = []
        for box in boxes:
            (array,) = reader.read([_request(name, box)])
            slices.append(spool.put(raw_stream(array, dtype)))
        return joined(shape, dtype, boxes, slices)


def _is_transposed(box: Box, payload: Payload) -> bool:
    """Then each run of it in C order is spread over all of its bytes."""
    axes = [axis for axis in payload.stored_order(len(box)) if len(box[axis]) > 1]
    return bool(axes) and axes[0] != min(axes)


def _parts_as_stored(stored: list[tuple[Box, Payload]], dtype: DType) -> list[Box]:
    """Boxes of a bounded size, each of which lies together in its file."""
    parts = []
    for box, payload in stored:
        order = payload.stored_order(len(box))
        for part in cut(tuple(box[axis] for axis in order), LONG_ROW_BLOCK_BYTES // dtype.itemsize):
            parts.append(tuple(part[order.index(axis)] for axis in range(len(box))))
    return parts


def as_bytes(foreign: Foreign) -> LazyTensor:
    def make(start: int, out: Array) -> None:
        if len(out):
            wanted = Region((foreign.size,), (range(start, start + len(out)),), out)
            reading.run(foreign.payload.read(wanted, True), True, ONE_THREAD)

    return LazyTensor((foreign.size,), BYTE, make)


def batches(sizes: dict[str, int]) -> Iterator[tuple[list[str], int]]:
    """Names of small tensors that are to be read together, and the sum of their sizes."""
    names, counts = list(sizes), np.fromiter(sizes.values(), np.int64, len(sizes))
    numbers = np.cumsum(counts + _BYTES_PER_ARRAY) // _BATCH_BYTES
    ends = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(names)] if names else []
    for start, stop in itertools.pairwise(ends):
        yield names[start:stop], int(counts[start:stop].sum())


def visits(tensors: Sequence[LazyTensor], visit: Callable[..., None]) -> Iterator[Task]:
    """Tasks that call `visit(start, *runs)` all through tensors of one shape.

    The runs last only for the call. Progress is counted in the first tensor's bytes.
    """

    def task(start: int, count: int, scratch: Scratch) -> int:
        runs = []
        for tensor in tensors:
            runs.append(scratch.array(count, tensor.dtype.numpy))
            tensor.fill(start, runs[-1])
            scratch = scratch.second
        visit(start, *runs)
        return runs[0].nbytes

    size, step = tensors[0].size, _RUN_BYTES // sum(tensor.dtype.itemsize for tensor in tensors)
    return (functools.partial(task, at, min(step, size - at)) for at in range(0, size, step))


def _request(name: str, box: Box) -> Request:
    return Request(name, Selection.of(box))
