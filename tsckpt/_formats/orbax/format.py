"""Orbax: a folder of Zarr arrays and their tree, or a step with such a folder for each item."""

import re
from collections import defaultdict

from tsckpt._formats.base import BY_CONTENT, SHARDED, Format
from tsckpt._formats.orbax.names import DEFAULT_ITEM, STEP_METADATA, TREE_FILES
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.shard_sets.names import paths_in
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, join, name_of, split

_OWN_FILES = {STEP_METADATA, *TREE_FILES}
_STEP_NAME = re.compile(r"(|.*[^0-9])([0-9]{1,20})", re.DOTALL)


class OrbaxFormat(Format):
    """A checkpoint of Orbax. Its prefix is its folder."""

    name = "orbax"
    is_folder = has_subfolders = True
    flattens_states = True

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        from tsckpt._formats.orbax.reader import OrbaxReader

        return OrbaxReader(fs, location, options)

    def recognise(self, fs: ReadableFileSystem, path: str) -> Location | None:
        folder, name = split(path)
        return self._location(folder, SHARDED) if name in _OWN_FILES and fs.is_file(path) else None

    def find_in(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        return []  # an export in its folder comes first

    def find_sharded(self, fs: ReadableFileSystem, paths: list[str]) -> list[Location]:
        def shows_folder(path: str) -> bool:
            if name_of(path) == DEFAULT_ITEM:  # older steps have no file of their own
                return fs.is_folder(path) and not TREE_FILES.isdisjoint(fs.names_in(path))
            return name_of(path) in _OWN_FILES

        folders = dict.fromkeys(map(folder_of, filter(shows_folder, paths)))
        return [self._location(folder, SHARDED) for folder in folders]

    def find_latest(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        """Return the step with the highest number, for each prefix that the steps' names have.

        If that has lost Orbax's files but the one before has them, opening it says what it lacks.
        """
        if _OWN_FILES.intersection(names):
            return []
        numbered = (_STEP_NAME.fullmatch(name) for name in names if "checkpoint-tmp" not in name)
        runs = defaultdict(list)
        for match in sorted(filter(None, numbered), key=lambda match: -int(match[2])):
            runs[match[1]].append(join(folder, match[0]))
        found = []
        for steps in (list(filter(fs.is_folder, run[:2])) for run in runs.values()):
            if any(self.find_sharded(fs, paths_in(fs, step)) for step in steps):
                found.append(self._location(steps[0], BY_CONTENT))
        return found

    def _location(self, folder: str, precedence: int) -> Location:
        return Location(self.name, folder or ".", (join(folder, STEP_METADATA),), precedence)
