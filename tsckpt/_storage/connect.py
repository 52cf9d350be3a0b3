"""From a path or URL to the storage that holds it."""

import os
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.base import FileSystem
from tsckpt._storage.local.filesystem import LocalFileSystem
from tsckpt._storage.paths import URL, is_relative
from tsckpt._storage.remote.filesystem import RemoteFileSystem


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
    return LocalFileSystem(os.sep if os.path.isabs(text) else os.getcwd()), text


def absolute(path: Any) -> str:
    """For a path that is used later or elsewhere, when the working folder may be another."""
    text = connect(path)[1]
    return os.path.join(os.getcwd(), text) if is_relative(text) else text


def options_for(path: Any, storage_options: dict[str, Any] | None) -> dict[str, Any] | None:
    """For a call that takes one set of options, but both URLs and local paths."""
    return storage_options if URL.match(connect(path)[1]) else None
