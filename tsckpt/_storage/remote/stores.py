"""What differs between the file systems that fsspec reaches. Paths here are the store's own."""

import posixpath
from typing import Any
from urllib.parse import urlsplit

from tsckpt._core.errors import UnimplementedError

_MAX_S3_PARTS = 10_000
_MIN_S3_COPIED_PART_BYTES = 256 << 20


class Store:
    """Any of them. It uses fsspec's calls for one file, as the others take a path for a glob."""

    copies_by_itself = False  # and is done when `cp_file` returns, which Azure is not
    uploads_whole = False  # nothing shows of an upload until it is closed, and then all of it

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

    def copy(self, source: str, target: str, size: int) -> None:
        self._forget(source)
        self.fs.cp_file(source, target)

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


class _Web(Store):
    def info(self, path: str) -> dict[str, Any]:
        """fsspec calls all of them files, but servers send a folder's URL on to one with a "/"."""
        info = super().info(path)
        if urlsplit(info.get("url", path)).path.endswith("/"):
            return {"type": "directory"}
        if info["size"] is None:
            raise UnimplementedError("this server does not tell a file's size")
        return info


_BY_PROTOCOL: dict[str, type[Store]] = {
    "s3": _S3,
    "gcs": _Google,
    "abfs": _Azure,
    "hf": _Hub,
    "memory": _Memory,
    "http": _Web,
}


def store_for(fs: Any) -> Store:
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return next((_BY_PROTOCOL[one] for one in protocols if one in _BY_PROTOCOL), Store)(fs)
