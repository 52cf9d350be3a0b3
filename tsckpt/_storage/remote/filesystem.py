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
from tsckpt._storage.base import Abilities, FileStat, FileSystem, WritableFile
from tsckpt._storage.paths import URL
from tsckpt._storage.remote.address import Address
from tsckpt._storage.remote.download import Download
from tsckpt._storage.remote.errors import translated
from tsckpt._storage.remote.loop import keep_working_at_exit
from tsckpt._storage.remote.prefetch import Prefetcher
from tsckpt._storage.remote.stores import Store, client_options, stat_of, store_for
from tsckpt._storage.remote.uploads import Request, completing
from tsckpt._storage.retry import mark_as_final, retried

_COPY_BUFFER_BYTES = 8 << 20
_PROBE_SECONDS = 5

_T = TypeVar("_T")


class RemoteFileSystem(FileSystem):
    """A remote store. Its paths include the protocol and host, and `address` adds the rest.

    `any_path` is any path in the store. fsspec needs one to choose and configure a client.
    """

    def __init__(self, address: Address, any_path: str, options: dict[str, Any]) -> None:
        self._address, self._any_path, self._options = address, any_path, options
        self._stores: dict[tuple[int, int], Store] = {}
        self._prefetchers: dict[int, Prefetcher] = {}  # by process, as each has a lock
        self._is_silent = False  # the last request timed out, however often it was tried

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
            reads_at_once=1 if self._address.is_chain else self.store.reads_at_once,
            writes_at_once=self.store.writes_at_once,
            copy_on_server=self.store.copies_on_server,
            min_threaded_bytes=0,
        )

    @property
    def store(self) -> Store:
        """The fsspec client for this process and thread.

        Clients are not fork-safe, and some, such as FTP's, are not thread-safe. All threads share
        an asynchronous client, for its pool of connections. They also share a chained file system,
        or each would fill its own cache or open its own archive.
        """
        shared, own = (os.getpid(), 0), (os.getpid(), threading.get_ident())
        if (store := self._stores.get(shared) or self._stores.get(own)) is None:
            store = retried(self._connect)
            self._stores[shared if self._address.is_chain or store.fs.async_impl else own] = store
        return store

    def _connect(self) -> Store:
        try:
            import fsspec.asyn
        except ImportError:
            raise UnimplementedError("URLs need the extra 'remote': pip install fsspec") from None
        url = self.address(self._any_path.partition("::")[0])  # fsspec would take that for a chain
        protocol, given = self._any_path.partition("://")[0], self._options
        try:
            if self._address.before:  # then each file system's options are under its protocol
                options = given | {protocol: client_options(protocol, given.get(protocol, {}))}
            else:
                options = client_options(protocol, given.get(protocol, {}) | given)
            with translated(self._any_path):
                fs, _ = fsspec.core.url_to_fs(url, **options)
                store = store_for(fs, self._any_path)
        except ImportError as error:
            reason = f"this URL needs a package: {error}"
            raise UnimplementedError(reason, path=self._any_path) from None
        except ValueError as error:
            raise InvalidArgumentError(str(error), path=self._any_path) from None
        if fs.async_impl:
            keep_working_at_exit(fsspec.asyn.get_loop())
        return store

    def _resolve(self, path: str) -> str:
        """Return the path as the client expects it: without the protocol, and with any query."""
        return str(self.store.fs._strip_protocol(path)) + self._address.query

    def _request(self, path: str, call: Callable[[str], _T]) -> _T:
        """Call `call` with the client's form of `path`, translating errors and retrying."""
        has_timed_out = self._is_silent

        def attempt() -> _T:
            nonlocal has_timed_out
            try:
                with translated(path):
                    if has_timed_out:
                        self.store.reconnect()
                    return call(self._resolve(path))
            except TimeoutError:
                has_timed_out = True
                raise

        if self._is_silent:
            self._require_an_answer(path)
        try:
            return retried(attempt)
        except TimeoutError:
            self._is_silent = True
            raise
        except CheckpointError as error:
            add_context(error, path)
            raise

    def _requests_about(self, path: str) -> Request:
        return lambda call: self._request(path, lambda _: call())

    def _require_an_answer(self, path: str) -> None:
        """Raise soon if the store is still silent.

        Otherwise each step of cleaning up after a failed save would wait for minutes again.
        """
        try:
            if (fs := self.store.fs).async_impl:
                fs.invalidate_cache()
                with translated(path):
                    fs.info(self._resolve(path), timeout=_PROBE_SECONDS)
        except TimeoutError as error:
            mark_as_final(error)
            raise
        except OSError:
            pass  # which is an answer too
        self._is_silent = False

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

    def create(self, path: str) -> WritableFile:
        return self.store.create(self._resolve(path), path, self._requests_about(path))

    def put(self, path: str, content: bytes | bytearray) -> None:
        self._upload(path, lambda upload: upload.write_some(0, memoryview(content)))

    def touch(self, path: str) -> None:
        self.put(path, repr(time.time()).encode())  # changes the stat even without an mtime

    def copy(self, source: str, target: str) -> None:
        if (file := self.open(source)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
        size = file.stat().size

        def download_and_upload(upload: WritableFile) -> None:
            buffer, done = memoryview(bytearray(min(size, _COPY_BUFFER_BYTES))), 0
            while done < size:
                done += upload.write_some(done, buffer[: file.read_some(done, buffer)])

        if self.store.copies_on_server:
            names = self._resolve(source), self._resolve(target)
            self.store.copy(*names, size, self._requests_about(target))
        else:
            self._upload(target, download_and_upload)

    def try_rename(self, source: str, target: str) -> bool:
        return self._request(
            target, lambda name: self.store.try_rename(self._resolve(source), name)
        )

    def _upload(self, path: str, write: Callable[[WritableFile], object]) -> None:
        """Create a file and have `write` fill it, starting again after a transient error."""

        def attempt() -> None:
            with completing(upload := self.create(path)):
                write(upload)

        retried(attempt)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(path, self.store.remove)

    def make_folder(self, folder: str) -> None:
        """Do nothing: a folder is created with its first file."""

    def remove_folder(self, folder: str) -> None:
        """Remove an empty folder, but never a bucket.

        On an object store, a folder disappears with its last file anyway.
        """
        if "/" in self._resolve(folder).strip("/") and self.is_folder(folder):
            self._request(folder, self.store.fs.rmdir)

    def invalidate_listings(self, folder: str) -> None:
        self.store.invalidate_listings(self._resolve(folder))

    def sync_file(self, path: str) -> None:
        """Do nothing: an uploaded object is durable already."""

    def sync_folder(self, folder: str) -> None:
        """Do nothing: an uploaded object is durable already."""
