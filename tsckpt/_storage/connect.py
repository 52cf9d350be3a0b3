"""Validates a user's path or URL, and finds the file system that serves it."""

import os
import re
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._storage.base import FileSystem
from tsckpt._storage.local.filesystem import LocalFileSystem
from tsckpt._storage.paths import URL, is_relative

_COLLAPSED_URL = re.compile(r"(?<![^/\\])([a-zA-Z][a-zA-Z0-9+:]+):(?=[/\\])")
_COMMON_PROTOCOLS = {"abfs", "az", "file", "gcs", "gs", "hf", "http", "https", "memory", "s3"}


def connect(path: Any, storage_options: dict[str, Any] | None = None) -> tuple[FileSystem, str]:
    """Return the file system for `path`, and the path on it, to which suffixes can be added."""
    text = _as_text(path)
    if URL.match(text):
        from tsckpt._storage.remote.address import Address  # slow to import
        from tsckpt._storage.remote.filesystem import RemoteFileSystem

        address, own_path = Address.of(text)
        return RemoteFileSystem(address, own_path, storage_options or {}), own_path
    if storage_options:
        raise InvalidArgumentError("a local path takes no storage_options", path=text)
    return LocalFileSystem(os.sep if os.path.isabs(text) else os.getcwd()), text


def absolute(path: Any) -> str:
    """Return `path` as an absolute path or URL, for use after the working folder may change."""
    text = _as_text(path)
    return os.path.join(os.getcwd(), text) if is_relative(text) else text


def options_for(path: Any, storage_options: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return `storage_options` for a URL and None for a local path, for calls that take both."""
    return storage_options if URL.match(_as_text(path)) else None


def _as_text(path: Any) -> str:
    """Return `path` as a str, with "~" expanded and "file://" removed. Raise if it is invalid."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"expected a path, got {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path).removeprefix("file://"))
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text!r} is not a path")
    if not URL.match(text) and (protocol := _collapsed_url_protocol(text)):
        raise InvalidArgumentError(
            f"this looks like a URL that pathlib has cut down; give {protocol}://... as a str, or "
            "for a local folder of that name, make the folder and give an absolute path",
            path=text,
        )
    return text


def _collapsed_url_protocol(path: str) -> str | None:
    """Return the protocol if `path` looks like a URL in which pathlib collapsed "//" to "/".

    The protocol may be in the middle, if the path was made absolute afterwards.
    """
    for match in _COLLAPSED_URL.finditer(path):
        is_common, is_first = match[1] in _COMMON_PROTOCOLS, match.start() == 0
        is_missing = not os.path.isdir(path[: match.end()])
        if (is_common and is_first) or (is_missing and (is_common or is_first)):
            return match[1]
    return None
