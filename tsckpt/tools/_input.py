"""A checkpoint of any format that the tools read."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._api.stored import StoredTensor, stored_tensor
from tsckpt._core.boxes import boxes_of_run, cut, volume
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Box, shape_of, whole_box
from tsckpt._core.sniff import may_be_damaged_table, what_is
from tsckpt._core.types import Array, Path
from tsckpt._formats.locate import locate, only
from tsckpt._formats.safetensors.header import read_json
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.files import Location, format_named_by
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY, VALUE_SUFFIX, Graph
from tsckpt._kernels._plan import Request, whole_requests
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect, options_for
from tsckpt._storage.paths import join
from tsckpt._storage.source import Source
from tsckpt._values.lazy import Elements, Lazy

_BLOCK_ELEMENTS = 512 << 10
_SHARD_LIST_SUFFIX = ".safetensors.index.json"


def blocks(box: Box) -> Iterator[Box]:
    return cut(box, _BLOCK_ELEMENTS) if volume(box) else iter(())


class Input:
    def __init__(self, path: Path, storage_options: dict[str, Any] | None) -> None:
        fs, text = connect(path, options_for(path, storage_options))
        self._handle = Handle(fs, text, verify=True, threads=None, locate=_locate_any)
        self.catalog, self.threads = self._handle.catalog, self._handle.threads
        self.prefix, self.entries = self.catalog.prefix, self.catalog.entries

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.close()

    def __getitem__(self, name: str) -> StoredTensor:
        return stored_tensor(self._handle, name)

    def array_bytes(self, names: Iterable[str]) -> int:
        return self.catalog.array_bytes(whole_requests(names))

    def read(self, name: str, box: Box) -> Array:
        return self._handle.read([Request(name, Selection(box, shape_of(box)))])[0]

    def read_run(self, name: str, start: int, stop: int) -> Array:
        boxes = boxes_of_run(self.entries[name].shape, start, stop)
        parts = [self.read(name, box).reshape(-1) for box in boxes]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def elements(self, name: str) -> Elements | StoredTensor:
        """A value to save, which has not been read yet."""
        dtype, shape = self.catalog.dtype(name), self.entries[name].shape
        if dtype.kind == "O":
            return self[name]
        # A file that lies about a shape must not get as far as reserving the disk for it.
        self.catalog.payloads(name, whole_box(shape))
        return Lazy(shape, dtype, functools.partial(self.read_run, name))

    def graph(self) -> Graph:
        tensor = self[GRAPH_KEY]
        try:
            if (tensor.dtype_name, tensor.shape) != ("string", ()):
                raise ValueError("it is not one string")
            return Graph(tensor[()])
        except CheckpointError:
            raise
        except ValueError as error:
            raise DataLossError(
                f"its object graph is malformed: {error}", path=self.prefix
            ) from None

    def short_name(self, name: str) -> str:
        short = name.removesuffix(VALUE_SUFFIX)
        return name if not short or short in self.entries else short

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """By key, the names that the variables had in TensorFlow 2, if those can be read."""
        with contextlib.suppress(CheckpointError):
            if GRAPH_KEY in self.entries:
                return self.graph().variables()
        return {}

    def find(self, name: str) -> str:
        """The key of a tensor, given by any name that `ls` shows for it."""
        for key in name, name + VALUE_SUFFIX:
            if key in self.entries:
                return key
        keys = [key for key, variable in self.variables.items() if variable == name]
        if len(keys) > 1:
            raise InvalidArgumentError(
                f"{self.prefix}: {len(keys)} variables are called {name!r}; choose one of "
                + ", ".join(repr(self.short_name(key)) for key in keys[:10])
            )
        return self[keys[0] if keys else name].name


def _locate_any(fs: FileSystem, path: str) -> Location:
    if fs.is_folder(path) and not fs.is_file(files.index_path(path)):
        names = sorted(name for name in fs.names_in(path) if not name.startswith("."))
        lists = [name for name in names if name.endswith(_SHARD_LIST_SUFFIX)]
        paths = [join(path, name) for name in lists or filter(format_named_by, names)]
        if paths and not _has_tensorflow_checkpoint(fs, path):
            return only(path, [_locate_any(fs, inner) for inner in paths]) or locate(fs, path)
    if path.endswith(_SHARD_LIST_SUFFIX) and fs.is_file(path):
        return Location("safetensors", path, _listed_shards(Source(fs, path)))
    location = locate(fs, path)
    if location.format == "v2" or files.holds_table(fs, first := location.tables[0]):
        return location
    if format := format_named_by(first):
        is_one = len(location.tables) == 1 or format == "safetensors"
        only(path, [] if is_one else [Location(format, one, (one,)) for one in location.tables])
        return location._replace(format=format)
    if not may_be_damaged_table(head := Source(fs, first).head()):
        raise InvalidArgumentError(what_is(head, first), path=first)  # a mix-up, not damage
    return location


def _has_tensorflow_checkpoint(fs: FileSystem, folder: str) -> bool:
    try:
        return files.holds_table(fs, locate(fs, folder).tables[0])
    except InvalidArgumentError:  # it has several
        return True
    except CheckpointError:
        return False


def _listed_shards(source: Source) -> tuple[str, ...]:
    try:
        names = set(map(os.path.basename, read_json(source, 0, source.size)["weight_map"].values()))
        if not names or any("\0" in name for name in names):
            raise ValueError("it names no usable file")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataLossError(f"this is not a list of shards: {error}", path=source.path) from None
    return tuple(join(os.path.dirname(source.path), name) for name in sorted(names))
