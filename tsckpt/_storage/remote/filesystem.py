"""A store that fsspec reaches."""

import contextlib
import datetime
import functools
import posixpath
import zlib
from typing import Any

from tsckpt._core.errors import InvalidArgumentError, UnimplementedError
from tsckpt._storage.base import Abilities, FileSystem, Stamp
from tsckpt._storage.paths import URL
from tsckpt._storage.remote.files import Download, Upload

_VERSION_KEYS = ("ETag", "etag", "generation", "ino")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")


class RemoteFileSystem(FileSystem):
    """A store, whose paths stay whole URLs.

    Of fsspec's calls it uses those for one file, since the others take a path for a glob.
    """

    abilities = Abilities(
        rename=False,
        link=False,
        lock=False,
        map=False,
        direct_io=False,
        write_in_any_order=False,
        follow_paths_outside=False,  # the credentials may open what the file's author could not
        reads_at_once=8,
        min_threaded_bytes=0,
    )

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

    def reaches(self, path: str) -> bool:
        return bool(URL.match(path))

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

    def open(self, path: str) -> Download | None:
        stamp = self.stamp(path)
        if stamp is None:
            return None
        return Download(self, path, stamp, functools.partial(self._fetch, path))

    def _fetch(self, path: str, start: int, stop: int) -> bytes:
        data: bytes = self.store.cat_file(path, start=start, end=stop)
        return data

    def create(self, path: str) -> Upload:
        return Upload(self.store.open(path, "wb"))

    def copy(self, source: str, target: str) -> None:
        """Within the store, without the bytes passing through this machine."""
        self.store.cp_file(source, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.store.rm_file(path)

    def make_folder(self, folder: str) -> None:
        """A folder comes with its first file."""

    def remove_folder(self, folder: str) -> None:
        """Never a bucket. On an object store, other folders go with their last file anyway."""
        if "/" in self.store._strip_protocol(folder).strip("/") and self.is_folder(folder):
            self.store.rmdir(folder)

    def sync_file(self, path: str) -> None:
        """What has been put is durable already."""

    def sync_folder(self, folder: str) -> None:
        """What has been put is durable already."""


def _modified(info: dict[str, Any]) -> int:
    when = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    return int(when * 1e9) if isinstance(when, int | float) else 0
