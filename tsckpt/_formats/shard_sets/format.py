"""Finds a shard set by its index, its folder, any shard, or its name as a single file."""

import contextlib
import os
from collections.abc import Iterator

from tsckpt._formats.base import Format
from tsckpt._formats.choosing import choose_one
from tsckpt._formats.reader import Location
from tsckpt._formats.shard_sets.index import shards_in
from tsckpt._formats.shard_sets.names import (
    INDEX_NAME,
    INDEX_SUFFIX,
    base_of_index,
    index_paths,
    paths_in,
    shard_pattern,
    without_variant,
)
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import URL, folder_of, join, name_of


class ShardSetFormat(Format):
    """A format whose checkpoint is one file, or a set of shards with or without a shard index."""

    usual_name: str  # of a single-file model; shards have the same extension
    index_precedence: int  # of a set with an index; one without, or a single file, comes next

    def paths_at(self, fs: ReadableFileSystem, prefix: str) -> list[str]:
        return [prefix, *index_paths(prefix)]

    def recognise(self, fs: ReadableFileSystem, path: str) -> Location | None:
        if self._is_index(fs, path):
            return self._indexed(path)
        if self.has_suffix(path) and fs.is_file(path):
            return self.location_of_file(fs, path)
        return None

    def recognise_by_listing(self, fs: ReadableFileSystem, path: str) -> Location | None:
        if not self._has_shard_suffix(path) or fs.stat(path):
            return None
        if indexed := next(filter(fs.is_file, index_paths(path)), None):
            return self._indexed(indexed)
        sets = self._sets_among(paths_in(fs, folder_of(path)))
        return choose_one(path, [location for location in sets if location.prefix == path])

    def find_in(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        """Return a folder's checkpoints: the indexed sets if there are any, or else the rest."""
        paths = [join(folder, name) for name in names if not name.startswith(".")]
        indexes = [path for path in paths if self._is_index(fs, path) and not is_stale(fs, path)]
        if usual := [path for path in indexes if path.endswith(self._shard_suffix + INDEX_SUFFIX)]:
            return list(map(self._indexed, usual))
        if variants := [path for path in indexes if any(map(fs.is_file, shards_in(fs, path)))]:
            return self._plain_files(fs, variants) or list(map(self._indexed, variants))
        singles = [path for path in paths if self.has_suffix(path) and not shard_pattern(path)]
        found = [self._unindexed(path, path) for path in singles if fs.is_file(path)]
        found += [one for one in self._sets_among(paths) if one.prefix not in singles]
        return found or list(map(self._indexed, indexes))

    def find_among(
        self, fs: ReadableFileSystem, pattern: str, matches: list[str]
    ) -> list[Location]:
        """Treat the files that match as one checkpoint.

        If they are all that exists of a shard set, its missing shards are part of it too.
        """
        if indexes := [path for path in matches if self._is_index(fs, path)]:
            return list(map(self._indexed, indexes))
        shards = [path for path in matches if self.has_suffix(path) or self._is_numbered(path)]
        if len(shards) > 1 and all(map(shard_pattern, shards)):
            if indexed := self._find_index(fs, shards[0]):
                whole = shards_in(fs, indexed.prefix)
            else:
                whole = self._all_shards(fs, shards[0])
            if set(filter(fs.is_file, whole)) == set(shards):
                return [indexed or self._unindexed(pattern, *whole)]
        return [self._unindexed(pattern, *shards)] if shards else []

    def location_of_file(self, fs: ReadableFileSystem, path: str) -> Location:
        if indexed := self._find_index(fs, path):
            return indexed
        is_shard = self._is_numbered(path)
        return self._unindexed(path, *self._all_shards(fs, path) if is_shard else [path])

    def hidden_by(self, fs: ReadableFileSystem, location: Location) -> str | None:
        single = base_of_index(location.prefix) if location.is_indexed else None
        is_there = single is not None and fs.is_file(single)
        return single if is_there and single not in shards_in(fs, location.prefix) else None

    def _plain_files(self, fs: ReadableFileSystem, indexes: list[str]) -> list[Location]:
        """Return the single files that those indexes are variants of. transformers prefers them."""
        bases = filter(None, map(base_of_index, indexes))
        plain = {path for base in bases if (path := without_variant(base)) != base}
        return [self._unindexed(path, path) for path in sorted(plain) if fs.is_file(path)]

    def _find_index(self, fs: ReadableFileSystem, shard: str) -> Location | None:
        """Return the set whose index names this shard, or None."""
        for path in self._index_candidates(fs, shard):
            with contextlib.suppress(PermissionError):
                indexed = shards_in(fs, path) if self._is_index(fs, path) else ()
                if os.path.normpath(shard) in map(os.path.normpath, indexed):
                    return self._indexed(path)
        return None

    def _index_candidates(self, fs: ReadableFileSystem, shard: str) -> Iterator[str]:
        """Yield the paths at which a shard's index may be, in its folder or the one above.

        Folders are listed only for a numbered shard. Doing so for every ordinary file would take
        quadratic time.
        """
        folder, numbered = folder_of(shard), shard_pattern(shard)
        if numbered:
            yield from index_paths(numbered.base)
        parent = folder_of(folder)
        is_top = parent == folder or URL.fullmatch(parent)  # above it lie other servers
        for candidate in [folder] if is_top else [folder, parent]:
            yield from index_paths(join(candidate, self.usual_name))
            yield from paths_in(fs, candidate) if numbered else ()

    def _is_index(self, fs: ReadableFileSystem, path: str) -> bool:
        """Return whether the file is a shard index of this format."""
        name = name_of(path)
        if not INDEX_NAME.fullmatch(name) or not fs.is_file(path):
            return False
        return f"{self._shard_suffix}." in name or any(
            map(self._has_shard_suffix, shards_in(fs, path))
        )

    def _sets_among(self, paths: list[str]) -> list[Location]:
        """Group the numbered shards among those paths into sets, without using an index."""
        shards = list(filter(self._is_numbered, paths))
        sets = filter(None, dict.fromkeys(map(shard_pattern, shards)))
        return [self._unindexed(one.base, *one.paths(shards)) for one in sets]

    def _all_shards(self, fs: ReadableFileSystem, shard: str) -> tuple[str, ...]:
        """Return the paths of all shards in a numbered shard's set, including missing ones."""
        numbered = shard_pattern(shard)
        assert numbered is not None
        return numbered.paths([*paths_in(fs, numbered.folder), shard])

    def _indexed(self, path: str) -> Location:
        return Location(self.name, path, (path,), self.index_precedence, is_indexed=True)

    def _unindexed(self, prefix: str, *files: str) -> Location:
        return Location(self.name, prefix, files, self.index_precedence + 1)

    def _is_numbered(self, path: str) -> bool:
        return self._has_shard_suffix(path) and shard_pattern(path) is not None

    def _has_shard_suffix(self, path: str) -> bool:
        return path.lower().endswith(self._shard_suffix)

    @property
    def _shard_suffix(self) -> str:
        return self.usual_name[self.usual_name.rindex(".") :]


def is_stale(fs: ReadableFileSystem, path: str) -> bool:
    """Return whether a shard index was left behind when its shards were joined into one file."""
    if (single := base_of_index(path)) is None or not fs.is_file(single):
        return False
    return not any(map(fs.is_file, shards_in(fs, path)))
