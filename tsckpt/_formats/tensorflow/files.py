"""The file names of TensorFlow checkpoints, and which checkpoint a prefix P stands for.

In order of precedence:

    P.index, P.data-00000-of-00002, ...    V2
    P                                      V1
    P-00000-of-00002, ...                  V1 in shards

While V1 shards are being replaced, two complete sets can exist. An empty intent file,
`.P.replacing`, then tells readers that either one is valid.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable

from tsckpt._core.errors import CheckpointError, InvalidArgumentError
from tsckpt._formats.reader import Location
from tsckpt._formats.tensorflow.table import INDEX, Table, is_table
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join, name_of, split
from tsckpt._storage.source import SourceFile

V2_SUFFIX = re.compile(r"\.(index|data-[0-9]{5}-of-[0-9]{5})\Z")
SHARD_NAME = re.compile(r"(?P<base>.*)-(?P<shard>[0-9]{5})-of-(?P<count>[0-9]{5})", re.DOTALL)


def v1_at(prefix: str, paths: Iterable[str]) -> Location:
    return Location("v1", prefix, tuple(paths))


def v2_at(prefix: str) -> Location:
    return Location("v2", prefix, (index_path(prefix),))


def index_path(prefix: str) -> str:
    return f"{prefix}.index"


def data_base(prefix: str) -> str:
    return f"{prefix}.data"


def intent_path(prefix: str) -> str:
    """Return the path of the intent file that exists while V1 shards are being replaced."""
    folder, name = split(prefix)
    return join(folder, f".{name}.replacing")


def shard_paths(base: str, count: int) -> list[str]:
    return [f"{base}-{shard:05d}-of-{count:05d}" for shard in range(count)]


def shards_by_count(fs: ReadableFileSystem, base: str) -> dict[int, list[str]]:
    """Return the existing `base-?????-of-N` files, grouped by N."""
    folder, stem = split(base)
    found = defaultdict(list)
    for name in sorted(fs.names_in(folder, (stem + "-",))):
        match = SHARD_NAME.fullmatch(name)
        if match and match["base"] == stem and match["shard"] < match["count"]:
            found[int(match["count"])].append(base + name.removeprefix(stem))
    return dict(found)


def paths_at(fs: ReadableFileSystem, prefix: str) -> list[str]:
    """Return the paths that a checkpoint at the prefix may use in any format, existing or not."""
    bases = data_base(prefix), prefix
    shards = (path for base in bases for one in shards_by_count(fs, base).values() for path in one)
    return [index_path(prefix), prefix, *shards]


def holds_table(fs: ReadableFileSystem, path: str) -> bool:
    return fs.is_file(path) and is_table(SourceFile(fs, path))


def is_readable_table(fs: ReadableFileSystem, path: str) -> bool:
    try:
        return holds_table(fs, path)
    except PermissionError:  # someone else's file is no reason to refuse the folder
        return False


def is_v1_file(fs: ReadableFileSystem, path: str) -> bool:
    return not path.endswith(".index") and holds_table(fs, path)


def is_renamed_v1(fs: ReadableFileSystem, path: str) -> bool:
    """Return whether a file that is named like part of V2 is really a V1 checkpoint.

    The first value of a V1 table begins with a message field, and that of a V2 index with a number.
    """
    with contextlib.suppress(CheckpointError):
        if holds_table(fs, path):
            first = Table(SourceFile(fs, path)).get(b"", INDEX) or b""
            return (first if isinstance(first, bytes) else first.peek(0, 1))[:1] == b"\x0a"
    return False


def are_v1_shards(fs: ReadableFileSystem, paths: Iterable[str]) -> bool:
    """Return whether the files are V1 shards, and not TFRecord files, which are named alike.

    One table among them is enough, since the others may be truncated.
    """
    return any(holds_table(fs, path) for path in paths)


def find(fs: ReadableFileSystem, prefix: str) -> list[Location]:
    """Return the checkpoint at a prefix, or several if V1 shard sets of several counts exist."""
    if fs.is_file(index_path(prefix)):
        return [v2_at(prefix)]
    return find_v1(fs, prefix)


def find_v1(fs: ReadableFileSystem, prefix: str) -> list[Location]:
    return [v1_at(prefix, [prefix])] if is_v1_file(fs, prefix) else find_v1_shards(fs, prefix)


def find_v1_shards(fs: ReadableFileSystem, base: str) -> list[Location]:
    """Return the complete sets of V1 shards at a prefix: just one during a replacement."""
    by_count = sorted(shards_by_count(fs, base).items())
    sets = [tuple(paths) for count, paths in by_count if len(paths) == count]
    if len(sets) > 1:
        sets = [paths for paths in sets if are_v1_shards(fs, paths)] or sets
    if len(sets) > 1 and fs.is_file(intent_path(base)):
        del sets[1:]
    return [v1_at(base, paths) for paths in sets]


def require_usable_prefix(fs: ReadableFileSystem, path: str) -> None:
    """Raise if a path to save to names a folder, or one file of a V2 checkpoint.

    A checkpoint with a folder's name would hide those in the folder from `open`.
    """
    is_folder = name_of(path) in ("", ".", "..")
    with contextlib.suppress(PermissionError):  # one may save to a store that one may not list
        is_folder = is_folder or (fs.is_folder(path) and not find(fs, path))
    if is_folder:
        raise InvalidArgumentError(
            f"this names a folder; add a prefix for the files, as in {join(path, 'model')!r}",
            path=path,
        )
    if suffix := V2_SUFFIX.search(path):
        raise InvalidArgumentError(
            f"this names one file of a checkpoint; save to its prefix, {path[: suffix.start()]!r}",
            path=path,
        )
