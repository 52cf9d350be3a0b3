"""A set's list: `{"metadata": {"total_size": bytes}, "weight_map": {tensor: shard}}`."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping

from tsckpt._core.errors import CheckpointError, DataLossError, Subject
from tsckpt._core.limits import MAX_JSON_BYTES, MAX_SHARDS
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import folder_of, join
from tsckpt._storage.source import SourceFile


def read_list(fs: FileSystem, source: SourceFile) -> dict[str, str]:
    """The path of each tensor's shard."""
    source.require(0, 0, subject := Subject("the index"))
    source.checked_head()
    try:
        if source.size > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {MAX_JSON_BYTES} bytes")
        stated = json.loads(source.read(0, source.size, subject))["weight_map"]
        if not 0 < len(set(stated.values())) <= MAX_SHARDS:
            raise ValueError(f"it names no file, or more than the limit of {MAX_SHARDS}")
        path_of = functools.cache(functools.partial(_path_of, fs, folder_of(source.path)))
        return {tensor: path_of(shard) for tensor, shard in stated.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = f"this is no sound index of shards ({error!s:.200}); a shard opens without it"
        raise DataLossError(reason, path=source.path) from None


def shards_in(fs: FileSystem, path: str) -> tuple[str, ...]:
    """Return the paths of the shards that a list names, or none if it cannot be read."""
    with contextlib.suppress(CheckpointError, PermissionError):
        return tuple(set(read_list(fs, SourceFile(fs, path)).values()))
    return ()


def _path_of(fs: FileSystem, folder: str, stated: str) -> str:
    """It never leads out of the folder. A shard may also have been moved up beside the list."""
    *subfolders, name = parts = [part for part in re.split(r"[/\\]", stated) if part != "."]
    if "\0" in stated or name in ("", ".."):
        raise ValueError(f"{stated!r} is no file's name")
    beside = join(folder, name)
    if not subfolders or any(part in ("", "..") or ":" in part for part in subfolders):
        return beside
    below = join(folder, *parts)
    return beside if not fs.is_file(below) and fs.is_file(beside) else below


def encode_list(shards: Mapping[str, str], total_size: int) -> bytes:
    """`shards` has the name of each tensor's file."""
    fields = {"metadata": {"total_size": total_size}, "weight_map": shards}
    return json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"
