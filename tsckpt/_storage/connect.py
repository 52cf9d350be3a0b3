"""From a path or URL to the storage that holds it."""

import os
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.local import FileSystem
from tsckpt._storage.paths import URL
from tsckpt._storage.remote import RemoteFileSystem, RemoteStaging
from tsckpt._storage.staging import Staging
from tsckpt._transfer.workers import Meter, thread_count


def connect(path: Any, storage_options: dict[str, Any] | None = None) -> tuple[FileSystem, str]:
    """The file system that holds `path`, and the path as text."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"expected a path, got {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path).removeprefix("file://"))
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text!r} is not a path")
    if url := URL.match(text):
        return RemoteFileSystem(url[1], storage_options or {}), text
    if storage_options:
        raise InvalidArgumentError("a local path takes no storage_options", path=text)
    return FileSystem(os.sep if os.path.isabs(text) else os.getcwd()), text


def absolute(path: Any) -> str:
    """For a path that is used later or elsewhere, when the working folder may be another."""
    fs, text = connect(path)
    return text if fs.is_remote or os.path.isabs(text) else os.path.join(os.getcwd(), text)


def new_staging(
    fs: FileSystem,
    folder: str,
    durable: bool = True,
    threads: int | None = None,
    meter: Meter | None = None,
) -> Staging:
    count = thread_count(threads)
    if isinstance(fs, RemoteFileSystem):
        return RemoteStaging(fs, folder, meter or Meter())
    return Staging(fs, folder, durable, count, meter or Meter())
