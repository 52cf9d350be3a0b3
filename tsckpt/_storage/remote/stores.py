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
from tsckpt._storage.base import FileStat

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "Last-Modified", "CRC", "ino")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_MAX_S3_PARTS = 10_000
_MIN_S3_COPIED_PART_BYTES = 256 << 20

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

    copies_on_server = False  # server-side, and finished when `cp_file` returns (unlike Azure)
    uploads_whole = False  # an upload is invisible until it is closed, and then complete
    can_rename = False  # atomically, though a particular server may refuse

    def __init__(self, fs: Any) -> None:
        from fsspec import AbstractFileSystem

        self.fs = fs
        # The default `cat_file` opens the file, which looks up its size and reads ahead.
        overrides_cat_file = type(fs).cat_file is not AbstractFileSystem.cat_file
        self.fetches_in_one_request = overrides_cat_file or type(fs).async_impl

    def info(self, path: str) -> dict[str, Any]:
        """Return fsspec's `info` for a path, bypassing its cache."""
        self._invalidate(path)
        return dict(self.fs.info(path))

    def names_in(self, folder: str, starts: tuple[str, ...]) -> list[str]:
        self._invalidate(folder)
        paths = [path.rstrip("/") for path in self.fs.ls(folder, detail=False)]
        names = (posixpath.basename(path) for path in paths if path != folder.rstrip("/"))
        return [name for name in names if name.startswith(starts)]

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        options = {} if self.fetches_in_one_request else {"cache_type": "none"}
        data: bytes = self.fs.cat_file(path, start=start, end=stop, **options)
        return data

    def create(self, path: str) -> Any:
        try:
            return self.fs.open(path, "wb")
        except FileNotFoundError:  # it has real folders, as SFTP does
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return self.fs.open(path, "wb")

    def fetch_start(self, path: str, size: int) -> bytes:
        """Return the first `size` bytes of a small file that changes often, so is never cached."""
        return self.fetch(path, 0, size)

    def copy(self, source: str, target: str, size: int) -> None:
        self._invalidate(source)
        self.fs.cp_file(source, target)

    def try_rename(self, source: str, target: str) -> bool:
        return False

    def prepare_part(self, stream: Any) -> None:
        """Adjust an upload's part size. This is called before each write."""

    def _invalidate(self, path: str) -> None:
        """Drop the cached listings of `path` and of its folder, which fsspec also consults."""
        self.fs.invalidate_cache(path)
        self.fs.invalidate_cache(posixpath.dirname(path.rstrip("/")))


class _S3(Store):
    copies_on_server = uploads_whole = True

    def info(self, path: str) -> dict[str, Any]:
        return dict(self.fs.info(path, refresh=True))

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
                page = self.fs.call_s3("list_objects_v2", **request)
                keys.update(entry["Key"] for entry in page.get("Contents", ()))
                keys.update(entry["Prefix"] for entry in page.get("CommonPrefixes", ()))
                if not page.get("IsTruncated"):
                    break
                request["ContinuationToken"] = page["NextContinuationToken"]
        return list({key.removeprefix(base).rstrip("/") for key in keys} - {""})

    def copy(self, source: str, target: str, size: int) -> None:
        self._invalidate(source)
        part_bytes = max(_MIN_S3_COPIED_PART_BYTES, size // _MAX_S3_PARTS + 1)
        self.fs.cp_file(source, target, block=part_bytes)

    def prepare_part(self, stream: Any) -> None:
        """Grow the part size with the upload.

        Parts of a fixed size would cap a file at 488 GiB. These reach 5 TiB in under 8,000 parts.
        """
        if not self.fs.fixed_upload_size:
            stream.blocksize = max(stream.blocksize, stream.tell() // 1500)


class _GCS(Store):
    copies_on_server = uploads_whole = True


class _Azure(Store):
    uploads_whole = True

    def info(self, path: str) -> dict[str, Any]:
        return dict(self.fs.info(path, refresh=True))

    def _invalidate(self, path: str) -> None:
        self.fs.invalidate_cache()  # given a path, it drops only the entry with that spelling


class _Hub(Store):
    uploads_whole = True


class _Memory(Store):
    copies_on_server = True


class _SFTP(Store):
    can_rename = True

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

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._backing = store_for(fs.fs)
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


def store_for(fs: Any) -> Store:
    named = type(fs).protocol  # a cache itself may give the protocol of the store behind it
    protocols = named if isinstance(named, tuple | list) else [named]
    return next((_BY_PROTOCOL[one] for one in protocols if one in _BY_PROTOCOL), Store)(fs)
