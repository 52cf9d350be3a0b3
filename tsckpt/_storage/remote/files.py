"""Reading and writing one object of a store."""

import contextlib
from collections.abc import Callable
from typing import Any

from tsckpt._core.errors import CheckpointNotFoundError, UnimplementedError
from tsckpt._storage.base import FileSystem, ReadableFile, Stamp, WritableFile

_MAX_REQUEST_BYTES = 8 << 20
_FETCHED_WHOLE_BYTES = 256 << 10


class Download(ReadableFile):
    """An object that is read in ranges, each of which is checked to be from the same version."""

    def __init__(
        self, fs: FileSystem, path: str, stamp: Stamp, fetch: Callable[[int, int], bytes]
    ) -> None:
        self._fs, self._path, self._stamp, self._fetch_any_version = fs, path, stamp, fetch
        self._whole: bytes | None = None

    def stamp(self) -> Stamp:
        return self._stamp

    def is_cached(self, offset: int) -> bool:
        return False

    def read_some(self, offset: int, buffer: memoryview) -> int:
        stop = min(offset + min(len(buffer), _MAX_REQUEST_BYTES), self._stamp.size)
        if stop <= offset:
            return 0
        if self._stamp.size <= _FETCHED_WHOLE_BYTES:  # opening an index takes several small reads
            self._whole = self._whole or self._fetch(0, self._stamp.size)
        data = self._whole[offset:stop] if self._whole else self._fetch(offset, stop)
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            data = self._fetch_any_version(start, stop)
        finally:  # if it is still the same object now, then these bytes were its own
            if self._fs.stamp(self._path) != self._stamp:
                raise CheckpointNotFoundError(
                    "this file was replaced or removed after the checkpoint was "
                    "opened; open the checkpoint again",
                    path=self._path,
                )
        if len(data) > stop - start:
            raise UnimplementedError("this server does not serve byte ranges", path=self._path)
        return data


class Upload(WritableFile):
    """An object that takes its bytes in order, and appears when it is closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write_some(self, offset: int, data: memoryview) -> int:
        self._stream.write(data)
        return len(data)

    def reserve(self, offset: int, size: int) -> None:
        """A store allocates nothing ahead."""

    def start_writeback(self, offset: int, size: int) -> None:
        """fsspec sends the bytes as they come."""

    def await_writeback(self, offset: int, size: int) -> None:
        """fsspec sends the bytes as they come."""

    def sync(self) -> None:
        """An object is durable as soon as it appears."""

    def close(self) -> None:
        self._stream.close()

    def abandon(self) -> None:
        if not self._stream.closed:
            self._stream.discard()
            with contextlib.suppress(AttributeError):
                self._stream.closed = True  # or its finaliser would upload the rest
