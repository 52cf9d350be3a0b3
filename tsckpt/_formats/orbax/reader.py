"""Reads an Orbax checkpoint on a local disk."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import DataLossError, Subject, UnimplementedError
from tsckpt._core.limits import MAX_NESTING, MAX_REPEATED_BYTES, MAX_ZSTD_EXPANSION
from tsckpt._core.metadata import Metadata
from tsckpt._core.slices import Box
from tsckpt._formats.orbax.arrays import ZarrArrays, ZarrPayload, chunk_shape
from tsckpt._formats.orbax.tree import SCALAR, OrbaxTree
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import URL, join
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.plan import Payload
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Branch, Leaf, TreeSpec, copy_tree

_PYTHON_TYPES = {"bool": "bool", "int64": "int", "float64": "float", "complex128": "complex"}


class OrbaxReader(FormatReader):
    """Opening reads the tree, and the dtype and shape of each array."""

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        super().__init__(fs, location, options)
        if URL.match(fs.address(self.prefix)):
            reason = "tsckpt reads an Orbax checkpoint only from a disk; copy or mount it"
            raise UnimplementedError(reason, path=self.prefix)
        self._arrays = ZarrArrays(self.prefix)
        self.sources = SourceFile.many(fs, list(_files_in(fs, [self.prefix])), hold=False)
        self._file_bytes = sum(source.size for source in self.sources)

    def read_index(self) -> None:
        self._tree = tree = OrbaxTree(self.fs, self.prefix)
        self._notes += tree.notes
        self._stores: dict[str, Any] = {}
        self.entries = {}
        for name, array in tree.arrays.items():  # all at once, as each is a read or two
            with self._arrays.translated(array, name):
                self._stores[name] = self._arrays.start_opening(array)
        for name, array in sorted(tree.arrays.items()):
            with self._arrays.translated(array, name):
                self._stores[name] = store = self._stores[name].result()
            dtype = dtypes.from_numpy(store.dtype.numpy_dtype)
            code = dtype.code if dtype and dtype.kind != "O" else 0
            self.entries[name] = Entry(code, tuple(store.shape))

    def close(self) -> None:
        super().close()
        self._arrays.caching.cache_clear()

    def dtype_name(self, name: str) -> str:
        return super().dtype_name(name) if self.entry(name).dtype else self._stores[name].dtype.name

    def stored_bytes(self, name: str) -> int:
        """Return the size of the array, since that of its compressed chunks is slow to find."""
        return self.array_bytes([name])

    def file_of(self, name: str, number: int) -> str:
        return self._tree.arrays[name].tree.path

    def read_metadata(self) -> Metadata:
        return copy.deepcopy(self._tree.metadata)

    def read_tree_spec(self) -> Branch:
        return self._with_scalar_types(copy_tree(self._tree.root))

    def _with_scalar_types(self, branch: Branch) -> Branch:
        """Give each scalar the leaf type of a Python number, or else of a NumPy scalar."""

        def typed(node: TreeSpec) -> TreeSpec:
            if isinstance(node, Branch):
                return self._with_scalar_types(node)
            if not isinstance(node, Leaf) or node.leaf_type != SCALAR:
                return node
            entry, dtype = self.entries[name := node.tensor or ""], self.dtype_name(name)
            if entry.shape or not entry.dtype:
                return Leaf(leaf_types.ARRAY, name)
            return Leaf(_PYTHON_TYPES.get(dtype, leaf_types.NUMPY + dtype), name)

        return replace(branch, children={key: typed(c) for key, c in branch.children.items()})

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        store = self._stores[name]
        sizes = map(math.prod, (store.shape, chunk_shape(store)))
        if not self._can_hold(max(sizes), dtype):
            fault = "has more elements than its files could hold"
            raise Subject(tensor=name).error(DataLossError, self.file_of(name, 0), fault)
        return ZarrPayload(self._arrays, self._tree.arrays[name], store, name)

    def _can_hold(self, count: int, dtype: DType) -> bool:
        limit = max(self._file_bytes * MAX_ZSTD_EXPANSION, MAX_REPEATED_BYTES)
        return count * dtype.itemsize <= limit


def _files_in(fs: ReadableFileSystem, folders: list[str]) -> Iterator[str]:
    """Yield all files below the last of `folders`. The others are its ancestors."""
    for path in sorted(join(folders[-1], name) for name in fs.names_in(folders[-1])):
        if fs.is_file(path):
            yield path
        elif fs.is_folder(path) and len(folders) < MAX_NESTING:
            is_loop = any(fs.is_within(join(ancestor, "_"), path) for ancestor in folders)
            yield from () if is_loop else _files_in(fs, [*folders, path])
