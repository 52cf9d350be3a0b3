"""What differs between the file systems that fsspec reaches. Paths here are the store's own."""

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
    version = zlib.crc32(repr([info.get(key) for key in _VERSION_KEYS]).encode())
    when = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    modified = int(when * 1e9) if isinstance(when, int | float) else 0
    is_folder = info["type"] == "directory"
    return FileStat(0, version, info.get("size") or 0, modified, not is_folder, is_folder)


class Store:
    """Any of them. It uses fsspec's calls for one file, as the others take a path for a glob."""

    copies_by_itself = False  # and is done when `cp_file` returns, which Azure is not
    uploads_whole = False  # nothing shows of an upload until it is closed, and then all of it
    can_rename = False  # as a rule, in one step

    def __init__(self, fs: Any) -> None:
        from fsspec import AbstractFileSystem

        self.fs = fs
        # Without a way of its own, it opens a file, which looks up the size and reads ahead.
        has_its_own = type(fs).cat_file is not AbstractFileSystem.cat_file
        self.fetches_in_one_step = has_its_own or type(fs).async_impl

    def info(self, path: str) -> dict[str, Any]:
        self._forget(path)
        return dict(self.fs.info(path))

    def names_in(self, folder: str, starts: tuple[str, ...]) -> list[str]:
        self._forget(folder)
        paths = [path.rstrip("/") for path in self.fs.ls(folder, detail=False)]
        names = (posixpath.basename(path) for path in paths if path != folder.rstrip("/"))
        return [name for name in names if name.startswith(starts)]

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        options = {} if self.fetches_in_one_step else {"cache_type": "none"}
        data: bytes = self.fs.cat_file(path, start=start, end=stop, **options)
        return data

    def create(self, path: str) -> Any:
        try:
            return self.fs.open(path, "wb")
        except FileNotFoundError:  # it has real folders, as SFTP does
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return self.fs.open(path, "wb")

    def fetch_start(self, path: str, size: int) -> bytes:
        """Of a small file that changes often."""
        return self.fetch(path, 0, size)

    def copy(self, source: str, target: str, size: int) -> None:
        self._forget(source)
        self.fs.cp_file(source, target)

    def try_rename(self, source: str, target: str) -> bool:
        return False

    def prepare_part(self, stream: Any) -> None:
        """Comes before each write to an upload."""

    def _forget(self, path: str) -> None:
        """A cached listing of its folder would answer for a path too."""
        self.fs.invalidate_cache(path)
        self.fs.invalidate_cache(posixpath.dirname(path.rstrip("/")))


class _S3(Store):
    copies_by_itself = uploads_whole = True

    def info(self, path: str) -> dict[str, Any]:
        return dict(self.fs.info(path, refresh=True))

    def names_in(self, folder: str, starts: tuple[str, ...]) -> list[str]:
        """`ls` cannot ask for a start, and if the folder is empty, it lists the one above."""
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
        self._forget(source)
        part_bytes = max(_MIN_S3_COPIED_PART_BYTES, size // _MAX_S3_PARTS + 1)
        self.fs.cp_file(source, target, block=part_bytes)

    def prepare_part(self, stream: Any) -> None:
        """Parts of one size would cap a file at 488 GiB. These reach 5 TiB in under 8,000."""
        if not self.fs.fixed_upload_size:
            stream.blocksize = max(stream.blocksize, stream.tell() // 1500)


class _Google(Store):
    copies_by_itself = uploads_whole = True


class _Azure(Store):
    uploads_whole = True

    def info(self, path: str) -> dict[str, Any]:
        return dict(self.fs.info(path, refresh=True))

    def _forget(self, path: str) -> None:
        self.fs.invalidate_cache()  # given a path, it drops only the entry with that spelling


class _Hub(Store):
    uploads_whole = True


class _Memory(Store):
    copies_by_itself = True


class _SFTP(Store):
    can_rename = True

    def try_rename(self, source: str, target: str) -> bool:
        """Keeps the replaced file's mode. Not every server has OpenSSH's `posix-rename`."""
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
        """Keeps the replaced file's mode, if the server lists it. Not every one replaces a file."""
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


class _Web(Store):
    def info(self, path: str) -> dict[str, Any]:
        """fsspec calls all of them files, but servers send a folder's URL on to one with a "/"."""
        info = super().info(path)
        if urlsplit(info.get("url", path)).path.endswith("/"):
            return {"type": "directory"}
        if info["size"] is None:
            raise UnimplementedError("this server does not tell a file's size")
        return info


class _Cache(Store):
    """It gives the store's answer about a file, but any copy of the bytes that it has."""

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._behind = store_for(fs.fs)
        self.fetches_in_one_step = self._behind.fetches_in_one_step

    def info(self, path: str) -> dict[str, Any]:
        """Drops a copy that is of another version, or if that is not known, older than the file."""
        stat = stat_of(info := self._behind.info(path))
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
        return self._behind.names_in(folder, starts)

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        with self.fs.open(path, "rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    def fetch_start(self, path: str, size: int) -> bytes:
        return self._behind.fetch_start(path, size)


_BY_PROTOCOL: dict[str, type[Store]] = {
    "s3": _S3,
    "gcs": _Google,
    "abfs": _Azure,
    "hf": _Hub,
    "memory": _Memory,
    "http": _Web,
    "ftp": _FTP,
    "sftp": _SFTP,
    **dict.fromkeys(["simplecache", "filecache", "blockcache"], _Cache),
}


def store_for(fs: Any) -> Store:
    named = type(fs).protocol  # a cache itself may give the protocol of the store behind it
    protocols = named if isinstance(named, tuple | list) else [named]
    return next((_BY_PROTOCOL[one] for one in protocols if one in _BY_PROTOCOL), Store)(fs)
