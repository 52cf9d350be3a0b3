"""Object stores and other file systems, through fsspec.

An object appears whole or not at all, and durably, once it is put. But there is no rename, no hard
link and no lock, and an open object is not kept once it is replaced.
"""

import contextlib
import datetime
import mmap
import os
import posixpath
import tempfile
import time
import zlib
from collections.abc import Iterator
from typing import Any

from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError, UnimplementedError
from tsckpt._storage.local import File, FileSystem, Stamp
from tsckpt._storage.paths import join
from tsckpt._storage.source import Source
from tsckpt._storage.staging import STAGED_NAME, Staging, Transaction
from tsckpt._transfer.output import Output
from tsckpt._transfer.workers import Meter

_MAX_REQUEST_BYTES = 8 << 20
_FETCHED_WHOLE_BYTES = 256 << 10
_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600
_VERSION_KEYS = ("ETag", "etag", "generation", "ino")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")


class RemoteFileSystem(FileSystem):
    """Paths stay whole URLs. Of fsspec's calls, only those for one file leave globs alone."""

    is_remote = True

    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        self._protocol, self._options = protocol, options

    @property
    def store(self) -> Any:
        """Asked for on each use: fsspec keeps one per process, as it cannot cross a fork."""
        try:
            import fsspec
        except ImportError:
            raise UnimplementedError("URLs need the extra 'remote': pip install fsspec") from None
        try:
            return fsspec.filesystem(self._protocol, **self._options)
        except ImportError as error:
            raise UnimplementedError(f"{self._protocol}:// URLs need a package: {error}") from None
        except ValueError as error:
            raise InvalidArgumentError(f"{self._protocol}://: {error}") from None

    def stamp(self, path: str) -> Stamp | None:
        self.store.invalidate_cache(self.store._strip_protocol(path))
        try:
            info = self.store.info(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        version = zlib.crc32(repr([info.get(key) for key in _VERSION_KEYS]).encode())
        is_folder = info["type"] == "directory"
        return Stamp(0, version, info.get("size") or 0, _modified(info), not is_folder, is_folder)

    def is_within(self, path: str, folder: str) -> bool:
        return posixpath.normpath(path).startswith(posixpath.normpath(folder) + "/")

    def names_in(self, folder: str) -> list[str]:
        own = self.store._strip_protocol(folder)
        self.store.invalidate_cache(own)
        try:
            paths = [path.rstrip("/") for path in self.store.ls(folder, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [posixpath.basename(path) for path in paths if path != own.rstrip("/")]

    def glob(self, pattern: str) -> list[str]:
        self.store.invalidate_cache()
        return sorted(map(self.store.unstrip_protocol, self.store.glob(pattern)))

    def max_open_files(self) -> int:
        return 2**62

    def open(self, path: str) -> File | None:
        stamp = self.stamp(path)
        return None if stamp is None else _Download(self, path, stamp)

    def create(self, path: str) -> File:
        return _Upload(self.store.open(path, "wb"))

    def copy(self, source: str, target: str) -> None:
        """Within the store, without the bytes passing through this machine."""
        self.store.cp_file(source, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.store.rm_file(path)

    def remove_folder(self, folder: str) -> None:
        """Never a bucket. On an object store, other folders go with their last file anyway."""
        if "/" in self.store._strip_protocol(folder).strip("/") and self.is_folder(folder):
            self.store.rmdir(folder)

    def sync_folder(self, folder: str) -> None:
        """What has been put is durable already."""


def _modified(info: dict[str, Any]) -> int:
    when = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    return int(when * 1e9) if isinstance(when, int | float) else 0


class _Download(File):
    def __init__(self, fs: RemoteFileSystem, path: str, stamp: Stamp) -> None:
        self._fs, self._path, self._stamp = fs, path, stamp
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
            data: bytes = self._fs.store.cat_file(self._path, start=start, end=stop)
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

    def map(self) -> mmap.mmap:
        raise UnimplementedError("only local files can be mapped; use read()", path=self._path)


class _Upload(File):
    """Takes its bytes in order. `sync` completes the object, and closing it sooner abandons it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write_some(self, offset: int, data: memoryview) -> int:
        self._stream.write(data)
        return len(data)

    def reserve(self, offset: int, size: int) -> None:
        """A store allocates nothing ahead."""

    start_writeback = await_writeback = reserve

    def sync(self) -> None:
        self._stream.close()

    def close(self) -> None:
        if not self._stream.closed:
            self._stream.discard()
            with contextlib.suppress(AttributeError):
                self._stream.closed = True  # or its finaliser would upload the rest


class RemoteStaging(Staging):
    """Files are uploaded under hidden names, and take their real names by being copied."""

    fs: RemoteFileSystem

    def __init__(self, fs: RemoteFileSystem, folder: str, meter: Meter) -> None:
        super().__init__(fs, folder, True, 1, meter)  # one thread, since uploads go in order
        self._local = Staging(FileSystem(os.sep), tempfile.gettempdir(), False, 1, meter)

    def create(self, durable: bool = True) -> Output:
        return super().create()  # only syncing completes an upload

    def create_spool(self) -> Output:
        return self._local.create_spool()

    def open_spool(self, spool: Output) -> Source:
        return self._local.open_spool(spool)

    def duplicate(self, original: str) -> str:
        return original  # putting it will not use it up

    def adopt(self, original: str) -> str:
        if os.path.dirname(original) != self.folder:
            return original
        self.fs.copy(original, path := self.new_path())  # the commit may overwrite the original
        return path

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Undoing would mean copying the old data, and each step leaves a whole checkpoint."""
        yield _RemoteTransaction(self)

    def close(self) -> None:
        self._local.close()
        super().close()

    def _begin(self) -> None:
        self.sweep()

    def sweep(self) -> None:
        """There are no locks to tell the dead by, so this goes by age."""
        with contextlib.suppress(OSError):
            for name in filter(STAGED_NAME.fullmatch, self.fs.names_in(self.folder)):
                stamp = self.fs.stamp(path := join(self.folder, name))
                if stamp and 0 < stamp.modified / 1e9 < time.time() - _ABANDONED_AFTER_SECONDS:
                    self.fs.remove(path)


class _RemoteTransaction(Transaction):
    fs: RemoteFileSystem

    def put(self, staged: str, path: str) -> None:
        self.fs.copy(staged, path)

    def remove(self, path: str) -> None:
        self.fs.remove(path)
