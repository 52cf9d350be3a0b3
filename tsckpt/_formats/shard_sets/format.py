"""Finds a set by its list, its folder, any of its shards, or the name that it has as one file."""

import contextlib
import os
from collections.abc import Iterator

from tsckpt._formats.base import Format
from tsckpt._formats.choosing import only
from tsckpt._formats.reader import Location
from tsckpt._formats.shard_sets.names import (
    LIST_ENDING,
    LIST_NAME,
    base_of_list,
    list_paths,
    paths_in,
    set_of,
    without_variant,
)
from tsckpt._formats.shard_sets.shard_list import shards_in
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import URL, folder_of, join, name_of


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
        if not self._has_shard_ending(path) or fs.stat(path):
            return None
        if listed := next(filter(fs.is_file, list_paths(path)), None):
            return self._listed(listed)
        sets = self._sets_among(paths_in(fs, folder_of(path)))
        return only(path, [location for location in sets if location.prefix == path])

    def find_in(self, fs: FileSystem, folder: str, names: list[str]) -> list[Location]:
        paths = [join(folder, name) for name in names if not name.startswith(".")]
        lists = [path for path in paths if self._is_list(fs, path) and not is_stale(fs, path)]
        if usual := [path for path in lists if path.endswith(self._shard_ending + LIST_ENDING)]:
            return list(map(self._listed, usual))
        if variants := [path for path in lists if any(map(fs.is_file, shards_in(fs, path)))]:
            return self._beside_variants(fs, variants) or list(map(self._listed, variants))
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
                whole = shards_in(fs, listed.prefix)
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
        joined = base_of_list(location.prefix) if location.is_list else None
        is_there = joined is not None and fs.is_file(joined)
        return joined if is_there and joined not in shards_in(fs, location.prefix) else None

    def _beside_variants(self, fs: FileSystem, lists: list[str]) -> list[Location]:
        """Return the single files that those lists are variants of, which transformers prefers."""
        bases = filter(None, map(base_of_list, lists))
        plain = {path for base in bases if (path := without_variant(base)) != base}
        return [self._unlisted(path, path) for path in sorted(plain) if fs.is_file(path)]

    def _list_with(self, fs: FileSystem, shard: str) -> Location | None:
        for path in self._possible_lists(fs, shard):
            with contextlib.suppress(PermissionError):
                listed = shards_in(fs, path) if self._is_list(fs, path) else ()
                if os.path.normpath(shard) in map(os.path.normpath, listed):
                    return self._listed(path)
        return None

    def _possible_lists(self, fs: FileSystem, shard: str) -> Iterator[str]:
        """Listing a folder for each of its ordinary files would take quadratic time."""
        folder, numbered = folder_of(shard), set_of(shard)
        if numbered:
            yield from list_paths(numbered.base)
        parent = folder_of(folder)
        is_top = parent == folder or URL.fullmatch(parent)  # above it lie other servers
        for place in [folder] if is_top else [folder, parent]:
            yield from list_paths(join(place, self.usual_name))
            yield from paths_in(fs, place) if numbered else ()

    def _is_list(self, fs: FileSystem, path: str) -> bool:
        name = name_of(path)
        if not LIST_NAME.fullmatch(name) or not fs.is_file(path):
            return False
        return f"{self._shard_ending}." in name or any(
            map(self._has_shard_ending, shards_in(fs, path))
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


def is_stale(fs: FileSystem, path: str) -> bool:
    """Whether the list's shards have been joined into one file, and it was left behind."""
    if (joined := base_of_list(path)) is None or not fs.is_file(joined):
        return False
    return not any(map(fs.is_file, shards_in(fs, path)))
