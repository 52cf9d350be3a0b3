"""A store that fsspec reaches."""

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
from tsckpt._storage.remote.faults import translated
from tsckpt._storage.remote.files import Download, Upload
from tsckpt._storage.remote.loop import keep_working_at_exit
from tsckpt._storage.remote.prefetch import Prefetcher
from tsckpt._storage.remote.stores import Store, stat_of, store_for
from tsckpt._storage.retry import retried

_COPIED_AT_ONCE_BYTES = 8 << 20

_T = TypeVar("_T")


class RemoteFileSystem(FileSystem):
    """A store. Its paths keep their protocol and host, and the `Address` has the rest of a URL."""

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
            follow_paths_outside=False,  # the credentials may open what the file's author could not
            reads_at_once=1 if self._address.is_chain else 8,
            min_threaded_bytes=0,
        )

    @property
    def store(self) -> Store:
        """None can cross a fork, and some, such as FTP's, can serve only one thread.

        All threads share a chain, or each would fill a cache or open an archive of its own.
        """
        user = os.getpid(), 0 if self._address.is_chain else threading.get_ident()
        if user not in self._stores:
            self._stores[user] = store_for(retried(self._connect))
        return self._stores[user]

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

    def _own(self, path: str) -> str:
        """As the store spells it."""
        return str(self.store.fs._strip_protocol(path)) + self._address.query

    def _request(self, path: str, call: Callable[[str], _T]) -> _T:
        def attempt() -> _T:
            with translated(path):
                return call(self._own(path))

        try:
            return retried(attempt)
        except CheckpointError as error:
            add_context(error, path)
            raise

    def address(self, path: str) -> str:
        return self._address.url(path)

    def reaches(self, path: str) -> bool:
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
            return self._request(folder, lambda own: self.store.names_in(own, starts))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def glob(self, pattern: str) -> list[str]:
        self.store.fs.invalidate_cache()
        own = str(self.store.fs._strip_protocol(pattern))
        matches = self._request(pattern, lambda _: self.store.fs.glob(own))
        # The store's spelling lacks the protocol, and may lack the host.
        root = pattern.rstrip("/").removesuffix(own.lstrip("/"))
        return sorted(root + match.lstrip("/") for match in matches)

    def open(self, path: str) -> Download | None:
        stat = self.stat(path)
        if stat is None:
            return None
        return Download(self, path, stat, functools.partial(self._fetch, path), self._prefetcher)

    def _prefetcher(self) -> Prefetcher:
        return self._prefetchers.setdefault(os.getpid(), Prefetcher())

    def _fetch(self, path: str, start: int, stop: int) -> bytes:
        return self._request(path, lambda own: self.store.fetch(own, start, stop))

    def read_start(self, path: str, size: int) -> bytes | None:
        def attempt() -> bytes | None:
            try:
                data = self._request(path, lambda own: self.store.fetch_start(own, size))
            except FileNotFoundError:
                data = None
            except OSError as error:
                if error.errno != errno.ERANGE:  # an empty file has no first byte to ask for
                    raise
                data = b""
            if data is not None and self.store.fetches_in_one_step:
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
        self.put(path, repr(time.time()).encode())  # which shows even on a store without a clock

    def copy(self, source: str, target: str) -> None:
        if (file := self.open(source)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
        size = file.stat().size

        def pass_through(upload: Upload) -> None:
            buffer, done = memoryview(bytearray(min(size, _COPIED_AT_ONCE_BYTES))), 0
            while done < size:
                done += upload.write_some(done, buffer[: file.read_some(done, buffer)])

        if self.store.copies_by_itself:
            self._request(target, lambda own: self.store.copy(self._own(source), own, size))
        else:
            self._upload(target, pass_through)

    def try_rename(self, source: str, target: str) -> bool:
        return self._request(target, lambda own: self.store.try_rename(self._own(source), own))

    def _upload(self, path: str, write: Callable[[Upload], object]) -> None:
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
        """A folder comes with its first file."""

    def remove_folder(self, folder: str) -> None:
        """Never a bucket. On an object store, other folders go with their last file anyway."""
        if "/" in self._own(folder).strip("/") and self.is_folder(folder):
            self._request(folder, self.store.fs.rmdir)

    def sync_file(self, path: str) -> None:
        """What has been put is durable already."""

    def sync_folder(self, folder: str) -> None:
        """What has been put is durable already."""
