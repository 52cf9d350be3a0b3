"""The shard index: `{"metadata": {"total_size": bytes}, "weight_map": {tensor: shard}}`."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping

from tsckpt._core.errors import CheckpointError, DataLossError, Subject
from tsckpt._core.limits import MAX_JSON_BYTES, MAX_SHARDS
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, join
from tsckpt._storage.source import SourceFile


def read_shard_index(fs: ReadableFileSystem, source: SourceFile) -> dict[str, str]:
    """Parse a shard index, and return the path of each tensor's shard by tensor name."""
    source.require(0, 0, subject := Subject("the index"))
    source.checked_head()
    try:
        if source.size > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {MAX_JSON_BYTES} bytes")
        weight_map = json.loads(source.read(0, source.size, subject))["weight_map"]
        if not 0 < len(set(weight_map.values())) <= MAX_SHARDS:
            raise ValueError(f"it names no file, or more than the limit of {MAX_SHARDS}")
        path_of = functools.cache(functools.partial(_path_of, fs, folder_of(source.path)))
        return {tensor: path_of(shard) for tensor, shard in weight_map.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = f"this is no sound index of shards ({error!s:.200}); a shard opens without it"
        raise DataLossError(reason, path=source.path) from None


def shards_in(fs: ReadableFileSystem, path: str) -> tuple[str, ...]:
    """Return the paths of the shards that an index names, or none if it cannot be read."""
    with contextlib.suppress(CheckpointError, PermissionError):
        return tuple(set(read_shard_index(fs, SourceFile(fs, path)).values()))
    return ()


def _path_of(fs: ReadableFileSystem, folder: str, shard: str) -> str:
    """Resolve a shard's name in the index to a path that never leaves the index's folder.

    A shard that is not in the subfolder named may have been moved up beside the index.
    """
    *subfolders, name = parts = [part for part in re.split(r"[/\\]", shard) if part != "."]
    if "\0" in shard or name in ("", ".."):
        raise ValueError(f"{shard!r} is no file's name")
    beside = join(folder, name)
    if not subfolders or any(part in ("", "..") or ":" in part for part in subfolders):
        return beside
    below = join(folder, *parts)
    return beside if not fs.is_file(below) and fs.is_file(beside) else below


def encode_shard_index(shards: Mapping[str, str], total_size: int) -> bytes:
    """Encode a shard index. `shards` maps each tensor's name to its file's name."""
    fields = {"metadata": {"total_size": total_size}, "weight_map": shards}
    return json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"
