"""Reads and writes single objects in a remote store."""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import Any

from tsckpt._core.errors import UnimplementedError, replaced_file_error
from tsckpt._storage.base import FileStat, FileSystem, ReadableFile, WritableFile
from tsckpt._storage.remote.errors import translated
from tsckpt._storage.remote.prefetch import Prefetcher
from tsckpt._storage.remote.stores import Store
from tsckpt._storage.retry import retried

_MAX_REQUEST_BYTES = 8 << 20
_MAX_WHOLE_FETCH_BYTES = 256 << 10


class Download(ReadableFile):
    """An object open for reading. Each range is checked to be from the opened version."""

    def __init__(
        self,
        fs: FileSystem,
        path: str,
        stat: FileStat,
        fetch: Callable[[int, int], bytes],
        prefetcher: Callable[[], Prefetcher],
    ) -> None:
        self._fs, self._path, self._stat, self._fetch_any_version = fs, path, stat, fetch
        self._prefetcher, self._identity = prefetcher, object()
        self._whole: bytes | None = None

    def stat(self) -> FileStat:
        return self._stat

    def is_cached(self, offset: int) -> bool:
        return False

    def read_some(self, offset: int, buffer: memoryview) -> int:
        size = self._stat.size
        stop = min(offset + min(len(buffer), _MAX_REQUEST_BYTES), size)
        if stop <= offset:
            return 0
        if size <= _MAX_WHOLE_FETCH_BYTES:  # opening an index takes several small reads
            self._whole = self._whole or self._fetch(0, size)
            data = self._whole[offset:stop]
        else:
            data = self._prefetcher().read(self._identity, offset, stop, self._fetch)
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, stop: int) -> bytes:
        return retried(lambda: self._try_to_fetch(start, min(stop, self._stat.size)))

    def _try_to_fetch(self, start: int, stop: int) -> bytes:
        """Fetch a range once. Raise if the object was replaced, or the reply has a wrong size."""
        try:
            data = self._fetch_any_version(start, stop)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno != errno.ERANGE:
                raise
            data = b""
        if self._fs.stat(self._path) != self._stat:  # checked last, so it covers the fetch
            raise replaced_file_error(self._path)
        if len(data) > stop - start:
            raise UnimplementedError("this server does not serve byte ranges", path=self._path)
        if not data or (len(data) < stop - start and self._stat.size <= _MAX_WHOLE_FETCH_BYTES):
            raise OSError(errno.EBUSY, "The store sent less of this file than it has", self._path)
        return data


class Upload(WritableFile):
    """An object being written, in order. It is complete and durable once it is closed."""

    def __init__(self, store: Store, stream: Any, path: str) -> None:
        self._store, self._stream, self._path = store, stream, path
        self._process = os.getpid()
        self._is_open = True

    def write_some(self, offset: int, data: memoryview) -> int:
        self._store.prepare_part(self._stream)
        with translated(self._path):
            self._stream.write(data)
        return len(data)

    def close(self) -> None:
        with translated(self._path):
            self._stream.close()
        self._is_open = False

    def abandon(self) -> None:
        was_open, self._is_open = self._is_open, False
        try:
            if was_open and os.getpid() == self._process:
                # Not every file system's streams can be discarded.
                with contextlib.suppress(AttributeError, RuntimeError), translated(self._path):
                    self._stream.discard()
        finally:
            with contextlib.suppress(AttributeError):
                self._stream.closed = True  # or its finaliser would publish the partial upload

    def __del__(self) -> None:
        self._is_open = False  # a finaliser may run in fsspec's own thread, which cannot block
        self.abandon()
