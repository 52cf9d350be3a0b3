"""Finds a set by its list, its folder, any of its shards, or the name that it has as one file."""

import contextlib
import os
from collections.abc import Iterator

from tsckpt._core.errors import CheckpointError
from tsckpt._formats.base import Format, Location
from tsckpt._formats.choosing import only
from tsckpt._formats.shard_sets.names import LIST_NAME, list_path, paths_in, set_of
from tsckpt._formats.shard_sets.shard_list import read_list
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import URL, folder_of, join, name_of
from tsckpt._storage.source import Source


class ShardSetFormat(Format):
    """A format whose checkpoints are one file or a set of shards."""

    usual_name: str  # of a model that is one file; its ending is that of the shards
    list_precedence: int  # a set without a list, or a single file, comes next

    def recognise(self, fs: FileSystem, path: str) -> Location | None:
        if self._is_list(fs, path):
            return self._listed(path)
        if self.has_ending(path) and fs.is_file(path):
            return self.around(fs, path)
        return None

    def recognise_by_listing(self, fs: FileSystem, path: str) -> Location | None:
        if not self._has_shard_ending(path) or fs.stamp(path):
            return None
        if fs.is_file(list_path(path)):
            return self._listed(list_path(path))
        sets = self._sets_among(paths_in(fs, folder_of(path)))
        return only(path, [location for location in sets if location.prefix == path])

    def find_in(self, fs: FileSystem, folder: str, names: list[str]) -> list[Location]:
        paths = [join(folder, name) for name in names if not name.startswith(".")]
        lists = [path for path in paths if self._is_list(fs, path) and not _is_stale(fs, path)]
        if usual := [path for path in lists if path.endswith(list_path(self._shard_ending))]:
            return list(map(self._listed, usual))
        if variants := [path for path in lists if any(map(fs.is_file, _shards_in(fs, path)))]:
            return list(map(self._listed, variants))
        singles = [path for path in paths if self.has_ending(path) and not set_of(path)]
        found = [self._unlisted(path, path) for path in singles if fs.is_file(path)]
        found += [at for at in self._sets_among(paths) if at.prefix not in singles]
        return found or list(map(self._listed, lists))

    def find_among(self, fs: FileSystem, pattern: str, matches: list[str]) -> list[Location]:
        """The files that match are one checkpoint. If they are all of a set, so are its missing."""
        if lists := [path for path in matches if self._is_list(fs, path)]:
            return list(map(self._listed, lists))
        shards = [path for path in matches if self.has_ending(path) or self._is_numbered(path)]
        if len(shards) > 1 and all(map(set_of, shards)):
            if listed := self._list_with(fs, shards[0]):
                whole = _shards_in(fs, listed.prefix)
            else:
                whole = self._unlisted_set(fs, shards[0])
            if set(filter(fs.is_file, whole)) == set(shards):
                return [listed or self._unlisted(pattern, *whole)]
        return [self._unlisted(pattern, *shards)] if shards else []

    def around(self, fs: FileSystem, path: str) -> Location:
        if listed := self._list_with(fs, path):
            return listed
        is_shard = self._is_numbered(path)
        return self._unlisted(path, *self._unlisted_set(fs, path) if is_shard else [path])

    def namesake_of(self, fs: FileSystem, location: Location) -> str | None:
        joined = location.prefix.removesuffix(list_path(""))
        is_there = location.is_list and joined != location.prefix and fs.is_file(joined)
        return joined if is_there and joined not in _shards_in(fs, location.prefix) else None

    def _list_with(self, fs: FileSystem, shard: str) -> Location | None:
        for path in self._possible_lists(fs, shard):
            with contextlib.suppress(PermissionError):
                listed = _shards_in(fs, path) if self._is_list(fs, path) else ()
                if os.path.normpath(shard) in map(os.path.normpath, listed):
                    return self._listed(path)
        return None

    def _possible_lists(self, fs: FileSystem, shard: str) -> Iterator[str]:
        """Listing a folder for each of its ordinary files would take quadratic time."""
        folder, numbered = folder_of(shard), set_of(shard)
        if numbered:
            yield list_path(numbered.base)
        parent = folder_of(folder)
        is_top = parent == folder or URL.fullmatch(parent)  # above it lie other servers
        for place in [folder] if is_top else [folder, parent]:
            yield list_path(join(place, self.usual_name))
            yield from paths_in(fs, place) if numbered else ()

    def _is_list(self, fs: FileSystem, path: str) -> bool:
        name = name_of(path)
        if not LIST_NAME.fullmatch(name) or not fs.is_file(path):
            return False
        return f"{self._shard_ending}." in name or any(
            map(self._has_shard_ending, _shards_in(fs, path))
        )

    def _sets_among(self, paths: list[str]) -> list[Location]:
        shards = list(filter(self._is_numbered, paths))
        sets = filter(None, dict.fromkeys(map(set_of, shards)))
        return [self._unlisted(one.base, *one.paths(shards)) for one in sets]

    def _unlisted_set(self, fs: FileSystem, shard: str) -> tuple[str, ...]:
        numbered = set_of(shard)
        assert numbered is not None
        return numbered.paths([*paths_in(fs, numbered.folder), shard])

    def _listed(self, path: str) -> Location:
        return Location(self.name, path, (path,), self.list_precedence, is_list=True)

    def _unlisted(self, prefix: str, *files: str) -> Location:
        return Location(self.name, prefix, files, self.list_precedence + 1)

    def _is_numbered(self, path: str) -> bool:
        return self._has_shard_ending(path) and set_of(path) is not None

    def _has_shard_ending(self, path: str) -> bool:
        return path.lower().endswith(self._shard_ending)

    @property
    def _shard_ending(self) -> str:
        return self.usual_name[self.usual_name.rindex(".") :]


def _shards_in(fs: FileSystem, path: str) -> tuple[str, ...]:
    """There are none unless that is a sound list, and not some other user's file."""
    with contextlib.suppress(CheckpointError, PermissionError):
        return tuple(set(read_list(fs, Source(fs, path)).values()))
    return ()


def _is_stale(fs: FileSystem, path: str) -> bool:
    """Whether the list's shards have been joined into one file, and it was left behind."""
    joined = path.removesuffix(list_path(""))
    if joined == path or not fs.is_file(joined):
        return False
    return not any(map(fs.is_file, _shards_in(fs, path)))
