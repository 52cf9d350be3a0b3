"""Finds the files in which each rank of a job saved its own shards. Jobs name them as they like."""

import re
from collections import defaultdict

from tsckpt._core.sniff import SNIFF_BYTES, is_legacy_pytorch, is_zip
from tsckpt._core.text import common_start
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, name_of

_RANK = re.compile(r"(?i)(rank[-_=.]?)[0-9]+")
_NUMBER = re.compile(r"[0-9]+")
_SHARDED_CLASS = re.compile(
    rb"torch\.distributed\.(_?tensor|_shard)[\w.]*.{1,9}(D|Sharded)Tensor", re.S
)
_SEARCHED_BYTES = 256 << 10  # of a file, which begins with its pickle
_MAX_SEARCHED_BYTES = 64 << 20
_SEARCHED_FILES = 3  # of a set, since one may be cut off


def find_rank_files(fs: ReadableFileSystem, paths: list[str]) -> dict[str, tuple[str, ...]]:
    """Return each set of per-rank files among those paths, by a glob pattern that matches it.

    The names in a set differ only in the numbers after "rank", or without that word, in any
    numbers. Its pickles name `DTensor` or `ShardedTensor`.
    """
    first, last = min(paths, default=""), max(paths, default="")
    start, sets = len(folder_of(first[: common_start(first, last)])), defaultdict(list)
    for path in paths:
        name = name_of(path)
        folders = _NUMBER.sub("*", path[start : len(path) - len(name)])
        name = _RANK.sub(r"\1*", name) if _RANK.search(name) else _NUMBER.sub("*", name)
        if (pattern := path[:start] + folders + name) != path:
            sets[pattern].append(path)
    return {
        pattern: tuple(sorted(files, key=lambda path: (len(path), path)))
        for pattern, files in sets.items()
        if any(_has_shards(fs, path) for path in files[:_SEARCHED_FILES])
    }


def path_of_rank(known_path: str, known_rank: int, rank: int) -> str | None:
    """Return the path that a rank's file should have, if another's path shows its own rank."""
    after_rank = {one.end() for one in _RANK.finditer(known_path)}
    numbers = _numbers_of(known_path, known_rank)
    number = max(numbers, key=lambda one: (one.end() in after_rank, one.end()), default=None)
    if number is None:
        return None
    digits = len(number[0]) if number[0].startswith("0") else 1
    return f"{known_path[: number.start()]}{rank:0{digits}}{known_path[number.end() :]}"


def _numbers_of(text: str, value: int) -> list[re.Match[str]]:
    return [one for one in _NUMBER.finditer(text) if int(one[0][-20:]) == value]


def differ_beyond_rank(paths: dict[int, str]) -> bool:
    """Return whether the files' names, given by their ranks, show those and differ in more."""
    rests = []
    for rank, name in zip(paths, map(name_of, paths.values()), strict=True):
        rests.append({(name[: one.start()], name[one.end() :]) for one in _numbers_of(name, rank)})
    return len(rests) > 1 and all(rests) and not set.intersection(*rests)


def _has_shards(fs: ReadableFileSystem, path: str) -> bool:
    start = (fs.is_file(path) and fs.read_start(path, _SEARCHED_BYTES)) or b""
    is_pickle_longer = b"/data.pkl" in start[:SNIFF_BYTES] and start.count(b"PK\x03\x04") == 1
    if is_zip(start) and is_pickle_longer:
        start = fs.read_start(path, _MAX_SEARCHED_BYTES) or b""
    is_pytorch = is_zip(start) or is_legacy_pytorch(start)
    return is_pytorch and _SHARDED_CLASS.search(start) is not None
