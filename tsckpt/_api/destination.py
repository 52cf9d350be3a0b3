"""Checks where a checkpoint is to be written."""

import os
import re

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.tensorflow import files
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join

_BUCKET = re.compile(r"(s3|gs|az)://[^/]*")


def checked_destination(fs: FileSystem, path: str) -> str:
    """A checkpoint with a folder's name would hide those in the folder from `open`."""
    looks_like_folder = os.path.basename(path) in ("", ".", "..") or _BUCKET.fullmatch(path)
    if looks_like_folder or (fs.is_folder(path) and not files.find(fs, path)):
        raise InvalidArgumentError(
            f"this names a folder; add a prefix for the files, as in {join(path, 'model')!r}",
            path=path,
        )
    if suffix := files.V2_SUFFIX.search(path):
        raise InvalidArgumentError(
            f"this names one file of a checkpoint; save to its prefix, {path[: suffix.start()]!r}",
            path=path,
        )
    return path


def checked_prefix(fs: FileSystem, path: str) -> str:
    if format := files.format_named_by(path):
        raise InvalidArgumentError(
            f"this would be the prefix of a TensorFlow checkpoint; for {format}, save "
            "under another name and use tsckpt.tools.convert",
            path=path,
        )
    return checked_destination(fs, path)
