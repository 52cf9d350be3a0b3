"""One generation of a checkpoint, held open, with the options that it is read with."""

from collections.abc import Callable
from typing import Any

from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError
from tsckpt._core.selection import Selection
from tsckpt._core.types import Array
from tsckpt._formats.catalog import Catalog, Parts
from tsckpt._formats.locate import locate
from tsckpt._formats.tensorflow.files import Location
from tsckpt._formats.tensorflow.v1.catalog import V1Catalog
from tsckpt._formats.tensorflow.v2.catalog import V2Catalog
from tsckpt._storage.base import FileSystem
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Meter, Progress

_MAX_REPLACEMENTS = 1000
_LOOKS = 3  # a look takes several steps, so a writer that comes between them can spoil it

Locator = Callable[[FileSystem, str], Location]


class Handle:
    def __init__(
        self,
        fs: FileSystem,
        path: str,
        verify: bool,
        threads: int | None,
        locate: Locator = locate,
    ) -> None:
        self._opened_with = fs, verify, threads
        self.threads = workers.thread_count(
            fs.abilities.reads_at_once if threads is None else threads
        )
        self.location, self.catalog = _open_one_generation(fs, path, verify, locate)
        self.catalog.read_index()
        self._closed = False
        self._fingerprint: list[int] | None = None

    def close(self) -> None:
        self._closed = True
        self.catalog.close()

    def require_open(self) -> Catalog:
        if self._closed:
            raise InvalidArgumentError("the checkpoint is closed", path=self.catalog.prefix)
        return self.catalog

    def read(self, name: str, selection: Selection, out: Array | None = None) -> Array:
        out, work = self.require_open().read(name, selection, out)
        workers.run(work, self.threads)
        return out

    def read_many(
        self, names: list[str], parts: Parts, progress: Progress | None = None
    ) -> list[Array]:
        """In one transfer, so that small tensors are batched."""
        catalog = self.require_open()
        meter = Meter(progress, catalog.weight(names, parts) if progress else None)
        arrays: list[Any] = [None] * len(names)
        workers.run(catalog.read_many(names, parts, arrays), self.threads, meter)
        meter.finish()
        return arrays

    def __reduce__(self) -> tuple[Any, ...]:
        fs, verify, threads = self._opened_with
        self.require_open()
        return _reopen, (fs, self.location, verify, threads, self.fingerprint())

    def fingerprint(self) -> list[int]:
        if self._fingerprint is None:
            self._fingerprint = [table.fingerprint() for table in self.catalog.tables]
        return self._fingerprint


def _reopen(
    fs: FileSystem, location: Location, verify: bool, threads: int | None, fingerprint: list[int]
) -> Handle:
    path = location.prefix
    handle = Handle(fs, path, verify, threads, lambda *_: location)
    if handle.fingerprint() != fingerprint:
        raise CheckpointNotFoundError("the checkpoint was replaced after it was pickled", path=path)
    return handle


def _open_one_generation(
    fs: FileSystem, path: str, verify: bool, locate: Locator
) -> tuple[Location, Catalog]:
    """Opens all files, then checks that no writer replaced any meanwhile."""
    misses = 0
    for _ in range(_MAX_REPLACEMENTS):
        try:
            location = locate(fs, path)
            catalog = _new_catalog(fs, location, verify)
        except (CheckpointNotFoundError, InvalidArgumentError):
            misses += 1
            if misses >= _LOOKS:
                raise
            continue
        # V1 shards that went before they were opened are absent, and so count as in place.
        is_there = location.format == "v2" or all(source.exists for source in catalog.sources)
        if all(source.is_in_place() for source in catalog.sources):
            misses += not is_there
            if is_there or misses >= _LOOKS:
                return location, catalog
    raise CheckpointNotFoundError(
        "the checkpoint is replaced faster than it can be opened", path=path
    )


def _new_catalog(fs: FileSystem, location: Location, verify: bool) -> Catalog:
    """Only the tools locate other formats than TensorFlow's, so those are imported on use."""
    format, prefix, paths = location
    if format == "safetensors":
        from tsckpt._formats.safetensors.catalog import SafetensorsCatalog

        return SafetensorsCatalog(fs, prefix, paths, verify)
    if format == "npz":
        from tsckpt._formats.npz.catalog import NpzCatalog

        return NpzCatalog(fs, prefix, paths, verify)
    return V2Catalog(fs, prefix, verify) if format == "v2" else V1Catalog(fs, prefix, paths, verify)
