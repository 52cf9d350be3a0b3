"""The `FileSystem` for URLs, on top of fsspec."""

import contextlib
import errno
import functools
import os
import posixpath
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tsckpt._core.errors import (
    CheckpointError,
    InvalidArgumentError,
    UnimplementedError,
    add_context,
)
from tsckpt._storage.base import Abilities, FileStat, FileSystem
from tsckpt._storage.paths import URL
from tsckpt._storage.remote.address import Address
from tsckpt._storage.remote.errors import translated
from tsckpt._storage.remote.files import Download, Upload
from tsckpt._storage.remote.loop import keep_working_at_exit
from tsckpt._storage.remote.prefetch import Prefetcher
from tsckpt._storage.remote.stores import Store, stat_of, store_for
from tsckpt._storage.retry import retried

_COPY_BUFFER_BYTES = 8 << 20

_T = TypeVar("_T")


class RemoteFileSystem(FileSystem):
    """A remote store. Its paths include the protocol and host, and `address` adds the rest.

    `any_path` is any path in the store. fsspec needs one to choose and configure a client.
    """

    def __init__(self, address: Address, any_path: str, options: dict[str, Any]) -> None:
        self._address, self._any_path, self._options = address, any_path, options
        self._stores: dict[tuple[int, int], Store] = {}
        self._prefetchers: dict[int, Prefetcher] = {}  # by process, as each has a lock

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFileSystem, (self._address, self._any_path, self._options)

    @property
    def abilities(self) -> Abilities:  # type: ignore[override]
        return Abilities(
            rename=False,
            link=False,
            lock=False,
            map=False,
            direct_io=False,
            write_in_any_order=False,
            create_whole=self.store.uploads_whole,
            publish_by_rename=self.store.can_rename,
            exact_names=True,
            follow_paths_outside=False,  # our credentials may reach more than the file's author
            reads_at_once=1 if self._address.is_chain else 8,
            min_threaded_bytes=0,
        )

    @property
    def store(self) -> Store:
        """The fsspec client for this process and thread.

        Clients are not fork-safe, and some, such as FTP's, are not thread-safe. But all threads
        share a chained file system, or each would fill its own cache or open its own archive.
        """
        key = os.getpid(), 0 if self._address.is_chain else threading.get_ident()
        if key not in self._stores:
            self._stores[key] = store_for(retried(self._connect))
        return self._stores[key]

    def _connect(self) -> Any:
        try:
            import fsspec.asyn
        except ImportError:
            raise UnimplementedError("URLs need the extra 'remote': pip install fsspec") from None
        url = self.address(self._any_path.partition("::")[0])  # fsspec would take that for a chain
        try:
            with translated(self._any_path):
                fs, _ = fsspec.core.url_to_fs(url, **self._options)
        except ImportError as error:
            reason = f"this URL needs a package: {error}"
            raise UnimplementedError(reason, path=self._any_path) from None
        except ValueError as error:
            raise InvalidArgumentError(str(error), path=self._any_path) from None
        if fs.async_impl:
            keep_working_at_exit(fsspec.asyn.get_loop())
        return fs

    def _resolve(self, path: str) -> str:
        """Return the path as the client expects it: without the protocol, and with any query."""
        return str(self.store.fs._strip_protocol(path)) + self._address.query

    def _request(self, path: str, call: Callable[[str], _T]) -> _T:
        """Call `call` with the client's form of `path`, translating errors and retrying."""

        def attempt() -> _T:
            with translated(path):
                return call(self._resolve(path))

        try:
            return retried(attempt)
        except CheckpointError as error:
            add_context(error, path)
            raise

    def address(self, path: str) -> str:
        return self._address.url(path)

    def serves(self, path: str) -> bool:
        return bool(URL.match(path))

    def stat(self, path: str) -> FileStat | None:
        try:
            return stat_of(self._request(path, self.store.info))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_within(self, path: str, folder: str) -> bool:
        return posixpath.normpath(path).startswith(posixpath.normpath(folder) + "/")

    def names_in(self, folder: str, starts: tuple[str, ...] = ("",)) -> list[str]:
        try:
            return self._request(folder, lambda name: self.store.names_in(name, starts))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def glob(self, pattern: str) -> list[str]:
        self.store.fs.invalidate_cache()
        name = str(self.store.fs._strip_protocol(pattern))
        matches = self._request(pattern, lambda _: self.store.fs.glob(name))
        # The client's paths lack the protocol, and may lack the host.
        root = pattern.rstrip("/").removesuffix(name.lstrip("/"))
        return sorted(root + match.lstrip("/") for match in matches)

    def open(self, path: str) -> Download | None:
        stat = self.stat(path)
        if stat is None:
            return None
        return Download(self, path, stat, functools.partial(self._fetch, path), self._prefetcher)

    def _prefetcher(self) -> Prefetcher:
        return self._prefetchers.setdefault(os.getpid(), Prefetcher())

    def _fetch(self, path: str, start: int, stop: int) -> bytes:
        return self._request(path, lambda name: self.store.fetch(name, start, stop))

    def read_start(self, path: str, size: int) -> bytes | None:
        def attempt() -> bytes | None:
            try:
                data = self._request(path, lambda name: self.store.fetch_start(name, size))
            except FileNotFoundError:
                data = None
            except OSError as error:
                if error.errno != errno.ERANGE:  # an empty file has no first byte to ask for
                    raise
                data = b""
            if data is not None and self.store.fetches_in_one_request:
                return data
            if (stat := self.stat(path)) is None or not stat.is_file:
                return None
            if data is None or len(data) < min(size, stat.size):
                raise OSError(errno.EBUSY, "The store lists this file, but withholds it", path)
            return data

        return retried(attempt)

    def create(self, path: str) -> Upload:
        return Upload(self.store, self._request(path, self.store.create), path)

    def put(self, path: str, content: bytes | bytearray) -> None:
        self._upload(path, lambda upload: upload.write_some(0, memoryview(content)))

    def touch(self, path: str) -> None:
        self.put(path, repr(time.time()).encode())  # changes the stat even without an mtime

    def copy(self, source: str, target: str) -> None:
        if (file := self.open(source)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
        size = file.stat().size

        def download_and_upload(upload: Upload) -> None:
            buffer, done = memoryview(bytearray(min(size, _COPY_BUFFER_BYTES))), 0
            while done < size:
                done += upload.write_some(done, buffer[: file.read_some(done, buffer)])

        if self.store.copies_on_server:
            self._request(target, lambda name: self.store.copy(self._resolve(source), name, size))
        else:
            self._upload(target, download_and_upload)

    def try_rename(self, source: str, target: str) -> bool:
        return self._request(
            target, lambda name: self.store.try_rename(self._resolve(source), name)
        )

    def _upload(self, path: str, write: Callable[[Upload], object]) -> None:
        """Create a file and have `write` fill it, starting again after a transient error."""

        def attempt() -> None:
            upload = self.create(path)
            try:
                write(upload)
                upload.close()
            finally:
                with contextlib.suppress(OSError):
                    upload.abandon()

        retried(attempt)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(path, self.store.fs.rm_file)

    def make_folder(self, folder: str) -> None:
        """Do nothing: a folder is created with its first file."""

    def remove_folder(self, folder: str) -> None:
        """Remove an empty folder, but never a bucket.

        On an object store, a folder disappears with its last file anyway.
        """
        if "/" in self._resolve(folder).strip("/") and self.is_folder(folder):
            self._request(folder, self.store.fs.rmdir)

    def sync_file(self, path: str) -> None:
        """Do nothing: an uploaded object is durable already."""

    def sync_folder(self, folder: str) -> None:
        """Do nothing: an uploaded object is durable already."""
