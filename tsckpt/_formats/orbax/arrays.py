"""Opens and reads Zarr arrays through TensorStore, and translates its errors."""

import contextlib
import functools
import math
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from tsckpt._core.boxes import cut, volume
from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    MissingFileError,
    Subject,
    UnimplementedError,
    replaced_file_error,
)
from tsckpt._core.selection import Region
from tsckpt._core.slices import Box, Shape, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.orbax.tree import ZarrArray
from tsckpt._storage.paths import folder_of, join
from tsckpt._transfer.plan import Payload, Work

_INDEX_CACHE_BYTES = 64 << 20  # for the B-tree of an OCDBT database
_CACHED_ARRAYS = 2
_FILE_IN_ERROR = re.compile(r'local file "((?:[^"\\]|\\.)*)"')
_process_of_threads: list[int] = []  # the process in which TensorStore has started its threads


class ZarrArrays:
    """The arrays of one checkpoint. Those of one folder share its key-value store."""

    def __init__(self, prefix: str) -> None:
        try:
            import tensorstore
        except ImportError:
            reason = "an Orbax checkpoint needs the extra 'orbax': pip install tensorstore"
            raise UnimplementedError(reason, path=prefix) from None
        self._tensorstore: Any = tensorstore
        self._prefix, self._working_folder = prefix, os.getcwd()
        self._stores: dict[str, Any] = {}
        self.caching = functools.lru_cache(_CACHED_ARRAYS)(self._open_caching)

    def start_opening(self, array: ZarrArray, cache_bytes: int = 0) -> Any:
        """Return a future for the `TensorStore` of an array. Call it within `translated`."""
        spec = {
            "driver": "zarr3" if array.is_zarr3 else "zarr",
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            # In Zarr 2, Orbax sets no fill value, and then every chunk is stored.
            "fill_missing_data_reads": array.is_zarr3 and not array.has_all_chunks,
            "cache_pool": {"total_bytes_limit": cache_bytes},
        }
        store = (self._store(array) / f"{array.key}/").spec(retain_context=True)
        return self._tensorstore.open(spec, kvstore=store, read=True)

    def _open_caching(self, array: ZarrArray, cache_bytes: int) -> Any:
        return self.start_opening(array, cache_bytes).result()

    def _store(self, array: ZarrArray) -> Any:
        if (folder := folder_of(array.tree.path)) not in self._stores:
            spec = {"driver": "file", "path": os.fsencode(self._absolute(folder)).decode() + "/"}
            pool = {"total_bytes_limit": _INDEX_CACHE_BYTES}
            database = {"driver": "ocdbt", "base": spec, "cache_pool": pool}
            opening = self._tensorstore.KvStore.open(database if array.is_ocdbt else spec)
            self._stores[folder] = opening.result()
        return self._stores[folder]

    def _absolute(self, folder: str) -> str:
        return os.path.realpath(os.path.join(self._working_folder, folder))

    @contextlib.contextmanager
    def translated(self, array: ZarrArray, name: str) -> Iterator[None]:
        """Guard calls of TensorStore for a tensor, and raise their errors as tsckpt's."""
        _process_of_threads[:] = _process_of_threads or [os.getpid()]
        if _process_of_threads != [os.getpid()]:  # it would abort the process
            reason = "TensorStore cannot be used after a fork; start the process by 'spawn'"
            raise UnimplementedError(reason, path=self._prefix)
        try:
            yield
        except ValueError as error:
            if isinstance(error, CheckpointError):
                raise
            if array.tree.is_unchanged():
                raise self._error(array, name, str(error)) from None
        if not array.tree.is_unchanged():
            raise replaced_file_error(array.tree.path)

    def _error(self, array: ZarrArray, name: str, message: str) -> CheckpointError:
        """Return the error for a message of TensorStore's, whose last path is the file at fault."""
        message, folder = re.split(r" \[[a-z_ ]+='", message)[0], folder_of(array.tree.path)
        path, subject = folder, Subject(tensor=name)
        for quoted in _FILE_IN_ERROR.findall(message)[-1:]:
            own = os.fsdecode(quoted.encode().decode("unicode_escape").encode("latin-1"))
            within = os.path.relpath(own, self._absolute(folder))
            path = join(folder, self._faulty_in_database(folder) if within == "." else within)
        if not os.path.exists(self._absolute(path)):
            wording = "{reason}, and {subject} cannot be read"
            return subject.error(MissingFileError, path, "this file is missing", wording)
        return subject.error(DataLossError, path, f"cannot be read: {message:.500}")

    def _faulty_in_database(self, folder: str) -> str:
        """Return an OCDBT database's first file that is missing or too short, or else its manifest.

        For a value in a data file, TensorStore's errors name only the database.
        """
        dump = functools.partial(self._tensorstore.ocdbt.dump, self._stores[folder].base)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            pending = [dump().result()["versions"][-1]["root"]["location"]]
            while pending:
                kind, base, name, offset, size = (location := pending.pop()).split(":")
                path = self._absolute(join(folder, file := urllib.parse.unquote(base + name)))
                if not os.path.isfile(path) or os.path.getsize(path) < int(offset) + int(size):
                    return file
                for entry in dump(location).result()["entries"] if kind == "btreenode" else ():
                    pending += filter(None, map(entry.get, ("location", "indirect_value")))
        return "manifest.ocdbt"


def chunk_shape(store: Any) -> Shape:
    """Return the shape of the parts of a `TensorStore` that are compressed each by itself."""
    return tuple(store.chunk_layout.read_chunk.shape or ())


class ZarrPayload(Payload):
    """One array. TensorStore decodes a chunk whole, whatever part of it is wanted."""

    def __init__(self, arrays: ZarrArrays, array: ZarrArray, store: Any, name: str) -> None:
        self._arrays, self._array, self._store, self._name = arrays, array, store, name
        # The chunks that one row lies in, which a read by rows needs over and over.
        self._band_elements = max(math.prod([*chunk_shape(store)[:1], *store.shape[1:]]), 1)

    def read(self, region: Region, verify: bool) -> Work:
        def task(_: object) -> int:
            region.out[...] = self._read(region.ranges, is_cached=not region.is_whole)
            return region.out.nbytes

        yield task

    def verify(self) -> Work:
        if volume(whole := whole_box(self._store.shape)):
            for box in cut(whole, self._band_elements):
                self._read(box, is_cached=False)
        yield 0

    def _read(self, ranges: Box, is_cached: bool) -> Array:
        with self._arrays.translated(self._array, self._name):
            store = self._store
            if is_cached:
                size = 2 * self._band_elements * store.dtype.numpy_dtype.itemsize
                store = self._arrays.caching(self._array, size + _INDEX_CACHE_BYTES // 64)
            index = tuple(slice(axis[0], axis[-1] + 1, axis.step) for axis in ranges)
            elements: Array = store[index].read().result()
        return elements
