"""What the tools ask of an open checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor, read_selection
from tsckpt._core.boxes import cut, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Box, shape_of
from tsckpt._core.types import Array, Path
from tsckpt._formats.locate import locate
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import Location
from tsckpt._formats.shard_sets.names import Numbered, set_of
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import absolute, connect, options_for

EDGE_ITEMS = 3  # that are shown at each end of a long axis
_PORTION_ELEMENTS = 512 << 10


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
