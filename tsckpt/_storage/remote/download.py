"""Reads single objects from a remote store."""

import errno
from collections.abc import Callable

from tsckpt._core.errors import UnimplementedError, replaced_file_error
from tsckpt._storage.base import FileStat, FileSystem, ReadableFile
from tsckpt._storage.remote.prefetch import Prefetcher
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
