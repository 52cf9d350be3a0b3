"""Holds bytes on disk until a format that cannot write as it goes is ready for them."""

import functools
from collections.abc import Callable

from tsckpt._core.errors import Subject
from tsckpt._storage.source import Source
from tsckpt._storage.staging.base import Staging
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.output import Output
from tsckpt._transfer.stream import Stream
from tsckpt._transfer.workers import Meter

_SPOOLED = Subject("the spooled values")


class Spool:
    """A temporary file, made when it is first needed. Nothing can be put once any is read."""

    def __init__(self, staging: Staging, threads: int = 1, meter: Meter | None = None) -> None:
        self._staging, self._threads, self._meter = staging, threads, meter

    def put(self, stream: Stream) -> Callable[[], ByteRange]:
        """Gives a function that finds the bytes again."""
        offset, size = self._output.size, stream.size
        self._output.stream(stream)
        return lambda: ByteRange(self._source, offset, size, None, _SPOOLED)

    @functools.cached_property
    def _output(self) -> Output:
        return Output(self._staging.create_spool(), self._threads, self._meter)

    @functools.cached_property
    def _source(self) -> Source:
        return Source(self._output.file.fs, self._output.finish())
