"""Adapters for the differences between fsspec's file systems. Paths are in the client's form."""

import contextlib
import datetime
import errno
import os
import posixpath
import re
import stat
import zlib
from typing import Any
from urllib.parse import urlsplit

from tsckpt._core.errors import UnimplementedError
from tsckpt._storage.base import FileStat, WritableFile
from tsckpt._storage.remote.uploads import (
    NO_READ_TIMEOUT,
    AzureUpload,
    BackgroundUpload,
    Request,
    S3Upload,
    StreamUpload,
    azure_blob,
    completing,
)
from tsckpt._storage.retry import SILENCE_SECONDS

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "Last-Modified", "CRC", "ino")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_CLOUD_REQUESTS = 32  # in flight; one connection gets a small share of what such a store can do
_CONNECT_SECONDS = 30
_MAX_S3_PARTS = 10_000
_MIN_S3_COPIED_PART_BYTES = 64 << 20

_cached_stats: dict[str, FileStat] = {}  # by the path of the local copy


def stat_of(info: dict[str, Any]) -> FileStat:
    """Convert fsspec's `info` to a `FileStat`. A hash of its version fields serves as the inode."""
    version = zlib.crc32(repr([info.get(key) for key in _VERSION_KEYS]).encode())
    when = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    modified = int(when * 1e9) if isinstance(when, int | float) else 0
    is_folder = info["type"] == "directory"
    return FileStat(0, version, info.get("size") or 0, modified, not is_folder, is_folder)


class Store:
    """The adapter for a generic fsspec file system.

    It uses fsspec's single-file calls, because the others treat a path as a glob pattern.
    """

    package: str | None = None  # the only one whose file systems this adapter suits, if any
    copies_on_server = False  # server-side, and finished when `cp_file` returns (unlike Azure)
    uploads_whole = False  # an upload is invisible until it is closed, and then complete
    can_rename = False  # atomically, though a particular server may refuse
    reads_at_once, writes_at_once = 8, 1

    def __init__(self, fs: Any, any_path: str) -> None:
        from fsspec import AbstractFileSystem

        self.fs = fs
        # The default `cat_file` opens the file, which looks up its size and reads ahead.
        overrides_cat_file = type(fs).cat_file is not AbstractFileSystem.cat_file
        self.fetches_in_one_request = overrides_cat_file or type(fs).async_impl

    @classmethod
    def client_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the user's options, with our time-outs and limits where those have none."""
        return given

    def info(self, path: str) -> dict[str, Any]:
        """Return fsspec's `info` for a path, bypassing its cache."""
        self._invalidate(self.fs, path)
        return dict(self.fs.info(path))

    def remove(self, path: str) -> None:
        self.fs.rm_file(path)

    def names_in(self, folder: str, starts: tuple[str, ...]) -> list[str]:
        self._invalidate(self.fs, folder)
        paths = [path.rstrip("/") for path in self.fs.ls(folder, detail=False)]
        names = (posixpath.basename(path) for path in paths if path != folder.rstrip("/"))
        return [name for name in names if name.startswith(starts)]

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        options = {} if self.fetches_in_one_request else {"cache_type": "none"}
        data: bytes = self.fs.cat_file(path, start=start, end=stop, **options)
        return data

    def create(self, path: str, url: str, request: Request) -> WritableFile:
        """Begin an upload, whose errors name `url`. It makes its requests through `request`."""

        def open_stream() -> Any:
            try:
                return self.fs.open(path, "wb")
            except FileNotFoundError:  # it has real folders, as SFTP does
                self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
            return self.fs.open(path, "wb")

        return StreamUpload(request(open_stream), url)

    def fetch_start(self, path: str, size: int) -> bytes:
        """Return the first `size` bytes of a small file that changes often, so is never cached."""
        return self.fetch(path, 0, size)

    def copy(self, source: str, target: str, size: int, request: Request) -> None:
        self._invalidate(self.fs, source)
        request(lambda: self.fs.cp_file(source, target))

    def try_rename(self, source: str, target: str) -> bool:
        return False

    def reconnect(self) -> None:
        """Replace a connection that has timed out, unless the client does that by itself."""

    def invalidate_listings(self, folder: str) -> None:
        """Drop a folder's cached listing from each of this process's clients of this kind.

        Our time-outs give us another client than the user's, which would not see our changes.
        """
        for fs in list(type(self.fs)._cache.values()):
            self._invalidate(fs, folder)

    @staticmethod
    def _invalidate(fs: Any, path: str) -> None:
        """Drop the cached listings of `path` and of its folder, which fsspec also consults."""
        fs.invalidate_cache(path)
        fs.invalidate_cache(posixpath.dirname(path.rstrip("/")))


class _S3(Store):
    package = "s3fs"
    copies_on_server = uploads_whole = True
    reads_at_once = writes_at_once = _CLOUD_REQUESTS

    def __init__(self, fs: Any, any_path: str) -> None:
        super().__init__(fs, any_path)
        fs.retries = 1  # botocore retries, and so do we; a third layer would take an hour to fail

    @classmethod
    def client_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        ours = {"max_pool_connections": 2 * _CLOUD_REQUESTS, "read_timeout": SILENCE_SECONDS // 2}
        return given | {"config_kwargs": ours | (given.get("config_kwargs") or {})}

    def info(self, path: str) -> dict[str, Any]:
        return dict(self.fs.info(path, refresh=True, timeout=SILENCE_SECONDS))

    def remove(self, path: str) -> None:
        self.fs.rm_file(path, timeout=SILENCE_SECONDS)

    def names_in(self, folder: str, starts: tuple[str, ...]) -> list[str]:
        """List with the S3 API: `ls` takes no prefix, and lists the parent of an empty folder."""
        bucket, key, _ = self.fs.split_path(folder)
        if not bucket:
            return super().names_in(folder, starts)
        base = posixpath.join(key, "")
        keys: set[str] = set()
        for start in starts:
            request = {"Bucket": bucket, "Prefix": base + start, "Delimiter": "/", **self.fs.req_kw}
            while True:
                page = self.fs.call_s3("list_objects_v2", timeout=SILENCE_SECONDS, **request)
                keys.update(entry["Key"] for entry in page.get("Contents", ()))
                keys.update(entry["Prefix"] for entry in page.get("CommonPrefixes", ()))
                if not page.get("IsTruncated"):
                    break
                request["ContinuationToken"] = page["NextContinuationToken"]
        return list({key.removeprefix(base).rstrip("/") for key in keys} - {""})

    def create(self, path: str, url: str, request: Request) -> S3Upload:
        config = self.fs.config_kwargs | {"read_timeout": NO_READ_TIMEOUT}
        uploader = _client_for_uploads(self.fs, config_kwargs=config)
        uploader.retries = self.fs.retries
        return S3Upload(self.fs, path, request, uploader)

    def copy(self, source: str, target: str, size: int, request: Request) -> None:
        """Copy a large object in parallel parts. s3fs would copy one part at a time."""
        part_bytes = max(_MIN_S3_COPIED_PART_BYTES, size // _MAX_S3_PARTS + 1)
        if size <= part_bytes:
            return super().copy(source, target, size, request)
        with completing(upload := self.create(target, target, request)):
            for start in range(0, size, part_bytes):
                upload.copy_part(source, start, min(start + part_bytes, size))


class _GCS(Store):
    """Google Cloud Storage. In a zonal bucket, an object replaces the old one at its first write.

    So it is treated as an FTP server is: a file is uploaded under a hidden name, and then renamed.
    """

    package = "gcsfs"
    reads_at_once = _CLOUD_REQUESTS

    def __init__(self, fs: Any, any_path: str) -> None:
        super().__init__(fs, any_path)
        self.can_rename = self._is_zonal = self._streams_uploads(fs.split_path(any_path)[0])
        self.copies_on_server = self.uploads_whole = not self._is_zonal
        self.writes_at_once = 1 if self._is_zonal else _CLOUD_REQUESTS

    @classmethod
    def client_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        is_given = "timeout" in (given.get("session_kwargs") or {})
        return given if is_given else {"requests_timeout": _silence_timeout()} | given

    def create(self, path: str, url: str, request: Request) -> WritableFile:
        fs, options = self.fs, {"finalize_on_close": True} if self._is_zonal else {}
        if fs.requests_timeout == _silence_timeout():  # which never ends a request while it is sent
            fs = _client_for_uploads(fs, requests_timeout=2 * SILENCE_SECONDS)
        stream = StreamUpload(request(lambda: fs.open(path, "wb", **options)), url)
        return BackgroundUpload(fs, path, request, stream)

    def try_rename(self, source: str, target: str) -> bool:
        """Rename or raise, since an upload to the real name instead could cost the old file."""
        self.fs.mv_file(source, target)
        return True

    def _streams_uploads(self, bucket: str) -> bool:
        """Return whether gcsfs would write an appendable object. It has no public way to ask."""
        from fsspec.asyn import sync

        fs = self.fs
        if hasattr(fs, "_uses_grpc_write_path"):
            return bool(fs._uses_grpc_write_path(fs._sync_lookup_bucket_layout(bucket)))
        return hasattr(fs, "_is_zonal_bucket") and bool(sync(fs.loop, fs._is_zonal_bucket, bucket))


class _Azure(Store):
    package = "adlfs"
    uploads_whole = True
    reads_at_once = writes_at_once = _CLOUD_REQUESTS

    @classmethod
    def client_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"connection_timeout": _CONNECT_SECONDS, "read_timeout": SILENCE_SECONDS} | given

    def info(self, path: str) -> dict[str, Any]:
        return dict(self.fs.info(path, refresh=True))

    def create(self, path: str, url: str, request: Request) -> WritableFile:
        return AzureUpload(self.fs, path, request)

    def remove(self, path: str) -> None:
        """Delete a blob. adlfs 2024.7 has only `rm`, which takes the path for a pattern."""
        from fsspec.asyn import sync

        sync(self.fs.loop, lambda: azure_blob(self.fs, path).delete_blob())

    @staticmethod
    def _invalidate(fs: Any, path: str) -> None:
        fs.invalidate_cache()  # given a path, it drops only the entry with that spelling


class _Hub(Store):
    uploads_whole = True


class _Memory(Store):
    copies_on_server = True


class _SFTP(Store):
    can_rename = True

    def __init__(self, fs: Any, any_path: str) -> None:
        super().__init__(fs, any_path)
        fs.ftp.get_channel().settimeout(SILENCE_SECONDS)

    @classmethod
    def client_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"timeout": _CONNECT_SECONDS} | given

    def reconnect(self) -> None:
        self.fs.client.close()
        self.fs._connect()
        self.fs.ftp.get_channel().settimeout(SILENCE_SECONDS)

    def try_rename(self, source: str, target: str) -> bool:
        """Rename, keeping the replaced file's mode. Some servers lack OpenSSH's `posix-rename`."""
        try:
            with contextlib.suppress(FileNotFoundError):
                self.fs.ftp.chmod(source, stat.S_IMODE(self.fs.ftp.stat(target).st_mode))
            self.fs.mv(source, target)
        except OSError as error:  # paramiko gives "unsupported" and "failure" no errno
            if isinstance(error, TimeoutError) or error.errno not in (None, errno.EACCES):
                raise
            return False
        return True


class _FTP(Store):
    can_rename = True

    def reconnect(self) -> None:
        self.fs.ftp.close()
        self.fs._connect()

    def try_rename(self, source: str, target: str) -> bool:
        """Rename, keeping the replaced file's mode if listed. Some servers refuse to replace."""
        import ftplib

        lines: list[str] = []
        with contextlib.suppress(ftplib.error_perm, ftplib.error_temp):  # such as "no such file"
            self.fs.ftp.dir(target, lines.append)  # few servers give the mode in any other reply
            if listed := re.match("-((?:[r-][w-][x-]){3})", "".join(lines)):
                mode = int("".join("0" if right == "-" else "1" for right in listed[1]), 2)
                self.fs.ftp.sendcmd(f"SITE CHMOD {mode:03o} {source}")
        try:
            self.fs.mv(source, target)
        except ftplib.error_perm:
            return False
        return True


class _HTTP(Store):
    @classmethod
    def client_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        ours = {"timeout": _silence_timeout()}
        return given | {"client_kwargs": ours | (given.get("client_kwargs") or {})}

    def info(self, path: str) -> dict[str, Any]:
        """Detect a folder by its redirect to a URL that ends in "/". fsspec calls it a file."""
        info = super().info(path)
        if urlsplit(info.get("url", path)).path.endswith("/"):
            return {"type": "directory"}
        if info["size"] is None:
            raise UnimplementedError("this server does not tell a file's size")
        return info


class _Cache(Store):
    """An fsspec cache over another store.

    By itself it would pair the store's current metadata with whatever stale copy it holds.
    """

    def __init__(self, fs: Any, any_path: str) -> None:
        super().__init__(fs, any_path)
        self._backing = store_for(fs.fs, any_path)
        self.fetches_in_one_request = self._backing.fetches_in_one_request

    def info(self, path: str) -> dict[str, Any]:
        """Return the store's `info`, and drop the cached copy if it is of another version.

        If the copy's version is unknown, it is dropped if it is older than the file or differs in
        size.
        """
        stat = stat_of(info := self._backing.info(path))
        if stat.is_file and (cached := self.fs._check_file(path)):
            copy = cached if isinstance(cached, str) else cached[1]
            known, status = _cached_stats.get(copy), os.stat(copy)
            is_older = stat.size != status.st_size or stat.modified > status.st_mtime_ns
            if known != stat if known else is_older:
                self.fs.pop_from_cache(path)
                with contextlib.suppress(FileNotFoundError):
                    os.remove(copy)
            _cached_stats[copy] = stat
        return info

    def names_in(self, folder: str, starts: tuple[str, ...]) -> list[str]:
        return self._backing.names_in(folder, starts)

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        with self.fs.open(path, "rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    def fetch_start(self, path: str, size: int) -> bytes:
        return self._backing.fetch_start(path, size)

    def invalidate_listings(self, folder: str) -> None:
        self._backing.invalidate_listings(folder)


_BY_PROTOCOL: dict[str, type[Store]] = {
    "s3": _S3,
    "gcs": _GCS,
    "abfs": _Azure,
    "hf": _Hub,
    "memory": _Memory,
    "http": _HTTP,
    "ftp": _FTP,
    "sftp": _SFTP,
    **dict.fromkeys(["simplecache", "filecache", "blockcache"], _Cache),
}


def store_for(fs: Any, any_path: str) -> Store:
    return _adapter_for(type(fs))(fs, any_path)


def client_options(protocol: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the options for a protocol's client: the user's, then fsspec's config, then ours."""
    import fsspec.config

    kind = fsspec.get_filesystem_class(protocol)
    return _adapter_for(kind).client_options(fsspec.config.apply_config(kind, given))


def _adapter_for(kind: Any) -> type[Store]:
    named = kind.protocol  # a cache's instance may give the protocol of the store behind it
    protocols = named if isinstance(named, tuple | list) else [named]
    adapter = next((_BY_PROTOCOL[one] for one in protocols if one in _BY_PROTOCOL), Store)
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return adapter if adapter.package in (None, *packages) else Store


def _client_for_uploads(fs: Any, **changes: Any) -> Any:
    """Return a client like `fs` but with other time-outs. It is made once, and cached on `fs`."""
    if not hasattr(fs, "_tsckpt_uploader"):
        fs._tsckpt_uploader = type(fs)(**fs.storage_options | changes, skip_instance_cache=True)
    return fs._tsckpt_uploader


def _silence_timeout() -> Any:
    """Return aiohttp's time-out for a silent connection. Its default cuts off a slow one too."""
    import aiohttp

    return aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
