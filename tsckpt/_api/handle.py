"""One generation of a checkpoint, held open, with the options that it is read with."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tsckpt._core.errors import CheckpointError, CheckpointNotFoundError, InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._formats import registry
from tsckpt._formats.base import Location
from tsckpt._formats.catalog import Catalog
from tsckpt._formats.locate import locate
from tsckpt._kernels.engine._plan import Request, whole_requests
from tsckpt._storage.base import FileSystem
from tsckpt._transfer import reading
from tsckpt._transfer.workers import ONE_THREAD, Meter, Progress, Threads

_MAX_REPLACEMENTS = 1000
_LOOKS = 3  # a look takes several steps, so a writer that comes between them can spoil it

Locator = Callable[[FileSystem, str], Location]


class Handle:
    """What a `Checkpoint` and its tensors share. Every read goes through it."""

    def __init__(
        self,
        fs: FileSystem,
        path: str,
        verify: bool,
        threads: int | None,
        locate: Locator = locate,
    ) -> None:
        self._opened_with, self.address = (fs, verify, threads), fs.address
        self.threads = Threads.chosen(fs.abilities.reads_at_once if threads is None else threads)
        self.location, self.catalog = _open_one_generation(fs, path, verify, locate)
        self.format = registry.named(self.location.format)
        self.catalog.read_index()
        self._closed = False
        self._fingerprint: list[int] | None = None

    def close(self) -> None:
        self._closed = True
        self.catalog.close()

    def seen_through(self, catalog: Catalog) -> "Handle":
        """For a catalog that shows the same files in another way."""
        other = object.__new__(Handle)  # a copy would be made by opening them again
        vars(other).update(vars(self), catalog=catalog)
        return other

    def require_open(self) -> Catalog:
        if self._closed:
            raise InvalidArgumentError("the checkpoint is closed", path=self.catalog.prefix)
        return self.catalog

    def read(self, requests: list[Request], progress: Progress | None = None) -> list[Array]:
        """An array for each request."""
        catalog = self.require_open()
        meter = Meter(progress, catalog.array_bytes(requests) if progress else None)
        plan = catalog.plan(requests)
        reading.fill(plan, catalog.verify, self.threads, meter)
        meter.finish()
        return plan.arrays

    def read_in_this_thread(self, requests: list[Request]) -> list[Array]:
        """For a caller that is itself one of several threads."""
        plan = self.require_open().plan(requests)
        reading.fill(plan, self.catalog.verify, ONE_THREAD)
        return plan.arrays

    def array_bytes(self, names: Iterable[str]) -> int:
        """Of those tensors, whole."""
        return self.catalog.array_bytes(whole_requests(names))

    def find_problems(
        self, names: Collection[str], meter: Meter
    ) -> dict[str, list[CheckpointError]]:
        """Checks those tensors. Gives the problems of each that has any, in the same order."""
        plan, problems = self.require_open().plan_checks(names)
        by_name = defaultdict(list)
        for name, problem in (*problems, *reading.find_problems(plan, self.threads, meter)):
            by_name[name].append(problem)
        return {name: by_name[name] for name in names if name in by_name}

    def __reduce__(self) -> tuple[Any, ...]:
        fs, verify, threads = self._opened_with
        self.require_open()
        return _reopen, (fs, self.location, verify, threads, self.fingerprint())

    def fingerprint(self) -> list[int]:
        if self._fingerprint is None:
            self._fingerprint = self.catalog.fingerprint()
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
    misses, missed = 0, None
    for _ in range(_MAX_REPLACEMENTS):
        try:
            location = locate(fs, path)
            misses, missed = (misses if missed in (None, location) else 0), location
            catalog = registry.named(location.format).open(fs, location, verify)
        except (CheckpointNotFoundError, InvalidArgumentError):
            misses += 1
            if misses >= _LOOKS:
                raise
            continue
        if not all(source.is_in_place() for source in catalog.sources):
            continue
        if catalog.has_found_its_files:
            return location, catalog
        misses += 1  # a file that had gone before it was opened is "in place" as absent
        if misses >= _LOOKS:
            return location, catalog
    raise CheckpointNotFoundError(
        "the checkpoint is replaced faster than it can be opened", path=path
    )
