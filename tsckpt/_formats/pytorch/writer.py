"""Writes the zip archive of `torch.save`, without PyTorch.

Each tensor is a storage of its own, and is written as it comes. The pickle comes last, since a
generator's tree spec is complete only then.
"""

import functools
from typing import Any

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.names import decode_name
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._formats.archive_writer import ArchiveWriter
from tsckpt._formats.export import ExportWriter
from tsckpt._formats.pytorch import pickling
from tsckpt._formats.spool import as_streams
from tsckpt._formats.writer import WriteResult
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._transfer.output import Stream, raw_stream
from tsckpt._transfer.workers import SMALL_BYTES
from tsckpt._values.tree_spec import ARRAY, Branch, Leaf, drop_nodes, tensor_name

_FOLDER = "archive"  # as when `torch.save` is given a file object
_VERSION = b"3\n"  # of the layout; PyTorch has written this one since 1.6


class PytorchWriter(ExportWriter):
    """Writes a whole tensor as it comes, and buffers one that comes in slices until the end."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._leaves: dict[str, bytes] = {}  # the pickle of each tensor and plain value, by name
        self._ties: dict[str, str] = {}
        self._storage_count = 0

    def max_unprepared_bytes(self, dtype: DType) -> int:
        return SMALL_BYTES if pickling.holds_dtype(dtype) else -1

    def _check(self, item: WriteItem) -> None:
        if not pickling.holds_dtype(item.dtype):
            raise UnimplementedError(f"pytorch cannot hold the dtype {item.dtype.name}")

    def _write_item(self, item: WriteItem) -> None:
        if item.array.shape == item.shape:
            stream = raw_stream(item.array, item.dtype)
            self._leaves[decode_name(item.name)] = self._store(item.dtype, item.shape, stream)
        else:
            self._buffer.add(item)

    def write_plain(self, name: str, value: Any) -> None:
        self._leaves[name] = pickling.encode_value(value)

    def tie(self, name: bytes, first: bytes, nbytes: int) -> bool:
        self._ties[decode_name(name)] = decode_name(first)
        self._tracker.advance(nbytes)
        return True

    def finish(self, tree_spec: Branch | None) -> WriteResult:
        for tensor in self._buffer:
            stream = next(as_streams([tensor.content()]))
            self._leaves[decode_name(tensor.name)] = self._store(tensor.dtype, tensor.shape, stream)
        self._leaves |= {name: self._leaves[first] for name, first in self._ties.items()}
        data = self._options.pickle or pickling.encode_state(
            self._with_each_leaf_once(tree_spec or Branch()), self._leaves, self._store_array
        )
        self._archive.add(f"{_FOLDER}/data.pkl", Stream.of(data))
        self._archive.add(f"{_FOLDER}/version", Stream.of(_VERSION))
        return WriteResult((self._archive.finish(),))

    @functools.cached_property
    def _archive(self) -> ArchiveWriter:
        archive = ArchiveWriter(self._new_output())
        # This comes first, so that even a file that is cut off is known for what it is.
        archive.add(f"{_FOLDER}/byteorder", Stream.of(b"little"))
        return archive

    def _store(self, dtype: DType, shape: Shape, stream: Stream) -> bytes:
        """Write the next storage, and return the pickle of the tensor that it is."""
        key, self._storage_count = str(self._storage_count), self._storage_count + 1
        self._archive.add(f"{_FOLDER}/data/{key}", stream)
        return pickling.encode_tensor(key, dtype, shape)

    def _store_array(self, array: Array) -> bytes:
        dtype = dtypes.resolve(array.dtype)
        return self._store(dtype, array.shape, raw_stream(array, dtype)._replace(array_bytes=0))

    def _with_each_leaf_once(self, tree_spec: Branch) -> Branch:
        """Return a tree spec that has exactly one leaf for each name that was written.

        Pieces of one tensor may have come under several keys, and a flat source has no leaves.
        """
        unplaced = dict.fromkeys(self._leaves, ARRAY)
        root = drop_nodes(
            tree_spec,
            lambda node, at: (
                isinstance(node, Leaf) and not unplaced.pop(tensor_name(node, at), None)
            ),
        )
        if unplaced:
            root = Branch("dict", root.children | unplaced, versions=root.versions)
        return root
