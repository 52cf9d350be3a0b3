"""Finds checkpoints as TensorFlow's ops and its CheckpointReader do, and only in its formats."""

from tsckpt._core.errors import CheckpointNotFoundError
from tsckpt._formats.locate import locate
from tsckpt._formats.reader import Location
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v1.format import SHARD_PATTERN, V1
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._storage.base import FileSystem


def locate_v1(fs: FileSystem, pattern: str) -> Location:
    """As TensorFlow's V1 ops do it: just the files that match, be they only some of the shards."""
    if location := _matching_v1(fs, pattern):
        return location
    hint = "; only RestoreV2 reads V2" if fs.is_file(files.index_path(pattern)) else ""
    raise CheckpointNotFoundError(f"no V1 file matches{hint}", path=pattern)


def locate_v2_or_v1(fs: FileSystem, prefix: str) -> Location:
    """As TensorFlow's RestoreV2 does it, and failing that, in the everyday way."""
    location = None if fs.is_file(files.index_path(prefix)) else _matching_v1(fs, prefix)
    is_v1 = location and all(files.is_v1_file(fs, path) for path in location.files)
    return location if location and is_v1 else locate(fs, prefix, [V2, V1])


def _matching_v1(fs: FileSystem, pattern: str) -> Location | None:
    if fs.is_file(pattern):
        return files.v1_at(pattern, [pattern])
    shards = SHARD_PATTERN.fullmatch(pattern)
    paths = files.shards_by_count(fs, shards["base"]).get(int(shards["count"])) if shards else None
    paths = paths or list(filter(fs.is_file, fs.glob(pattern)))
    return files.v1_at(pattern, paths) if paths else None
