"""Opens the checkpoint at a path, even while a writer is replacing it."""

import functools
from collections.abc import Callable
from operator import methodcaller
from typing import TypeAlias

from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError
from tsckpt._core.future import map_on_threads
from tsckpt._formats import registry
from tsckpt._formats.locate import locate
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._transfer.workers import Threads

_MAX_REPLACEMENTS = 1000
_MAX_MISSES = 3  # locating takes several calls, so a concurrent commit can make it fail once

Locator: TypeAlias = Callable[[ReadableFileSystem, str], Location]


def open_reader(
    fs: ReadableFileSystem,
    path: str,
    verify: bool = True,
    threads: int | None = None,
    locate: Locator = locate,
    lazily: bool = False,
) -> FormatReader:
    """Find the checkpoint that a path means, open its files and read its index.

    For `lazily`, see `ReadOptions.opens_lazily`.
    """
    read_threads = Threads.chosen(threads, fs.abilities.reads_at_once)
    reader = _open_one_version(fs, path, ReadOptions(verify, read_threads, lazily), locate)
    reader.read_index()
    reader.reopen = functools.partial(_reopen, fs, reader.location, verify, threads)
    return reader


def _reopen(
    fs: ReadableFileSystem,
    location: Location,
    verify: bool,
    threads: int | None,
    fingerprint: list[int],
) -> FormatReader:
    """Open a pickled reader's files again, and raise if they have been replaced since."""
    path = location.prefix
    reader = open_reader(fs, path, verify, threads, lambda *_: location)
    if reader.fingerprint() != fingerprint:
        raise CheckpointNotFoundError("the checkpoint was replaced after it was pickled", path=path)
    return reader


def _open_one_version(
    fs: ReadableFileSystem, path: str, options: ReadOptions, locate: Locator
) -> FormatReader:
    """Open all the files, and start again if a writer replaced any of them meanwhile."""
    misses, previous = 0, None
    for _ in range(_MAX_REPLACEMENTS):
        try:
            location = locate(fs, path)
            misses, previous = (misses if previous in (None, location) else 0), location
            reader = registry.named(location.format).open(fs, location, options)
        except (CheckpointNotFoundError, InvalidArgumentError):
            misses += 1
            if misses >= _MAX_MISSES:
                raise
            continue
        at_once = fs.abilities.reads_at_once or 1
        if not all(map_on_threads(methodcaller("is_unchanged"), reader.sources, at_once)):
            continue
        if reader.found_all_files:
            return reader
        misses += 1  # `is_in_place` also holds for a file that was removed before it was opened
        if misses >= _MAX_MISSES:
            return reader
    raise CheckpointNotFoundError(
        "the checkpoint is replaced faster than it can be opened", path=path
    )
