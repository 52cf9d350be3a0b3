"""A temporary file that holds bytes for a format that cannot write them as they arrive."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tsckpt._core.errors import Subject
from tsckpt._core.selection import Region
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._transfer import copying
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output, Stream
from tsckpt._transfer.workers import ONE_THREAD, SMALL_BYTES, ProgressTracker, Threads

_SPOOLED = Subject("the spooled values")
_BATCH_BYTES = 4 << 20


class Spool:
    """A temporary file, created on first use. All calls of `put` must precede the first read."""

    def __init__(
        self,
        staging: Staging,
        threads: Threads = ONE_THREAD,
        tracker: ProgressTracker | None = None,
    ) -> None:
        self._staging, self._threads, self._tracker = staging, threads, tracker

    def put(self, stream: Stream) -> "Spooled":
        offset = self._output.size
        self._output.stream(stream)
        return Spooled(self, offset, stream.size)

    def close(self) -> None:
        """Close the file if it was opened for reading, since Windows cannot remove an open one."""
        if "source" in vars(self):
            self.source.close()

    @functools.cached_property
    def _output(self) -> Output:
        return Output(self._staging.create_spool(), self._threads, self._tracker)

    @functools.cached_property
    def source(self) -> SourceFile:
        return SourceFile(self._output.file.fs, self._output.finish())


class Spooled(NamedTuple):
    """A range of bytes in a spool. They have been counted as progress already."""

    spool: Spool
    offset: int
    size: int

    def byte_range(self) -> ByteRange:
        return ByteRange(self.spool.source, self.offset, self.size, None, _SPOOLED)


def as_streams(contents: Iterable[Stream | Spooled]) -> Iterator[Stream]:
    """Yield a stream for each content.

    Small spooled ones are read back in batches. A large one is read only as it is written.
    """
    streams, copies, size = [], [], 0
    for content in contents:
        if isinstance(content, Stream):
            streams.append(content)
        elif not 0 < content.size < SMALL_BYTES:
            streams.append(Stream.from_file(content.byte_range()))
        else:
            out = np.empty(content.size, np.uint8)
            copies.append(content.byte_range().copy_to(Region.whole(out)))
            streams.append(Stream(content.size, out))
        size += content.size
        if size >= _BATCH_BYTES:
            copying.run(copies, False, ONE_THREAD)
            yield from streams
            streams, copies, size = [], [], 0
    copying.run(copies, False, ONE_THREAD)
    yield from streams
