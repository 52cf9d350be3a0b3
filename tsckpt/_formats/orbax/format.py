"""Orbax: a folder of Zarr arrays and their tree, or a step with such a folder for each item."""

import re

from tsckpt._formats.base import SHARDED, Format
from tsckpt._formats.orbax.names import DEFAULT_ITEM, STEP_METADATA, TREE_FILES, TREE_METADATA
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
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
        return self._location(folder, path) if name in _OWN_FILES and fs.is_file(path) else None

    def find_in(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        return []  # an export in its folder comes first

    def find_sharded(self, fs: ReadableFileSystem, paths: list[str]) -> list[Location]:
        found = {folder_of(path): path for path in paths if name_of(path) in _OWN_FILES}
        for item in (path for path in paths if name_of(path) == DEFAULT_ITEM):
            if fs.is_file(tree := join(item, TREE_METADATA)):  # older steps have no file of theirs
                found.setdefault(folder_of(item), tree)
        return [self._location(folder, file) for folder, file in found.items()]

    def find_latest(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        """Return the step with the highest number, for each prefix that the steps' names have."""
        if _OWN_FILES.intersection(names):
            return []
        steps = (_STEP_NAME.fullmatch(name) for name in names if "checkpoint-tmp" not in name)
        latest = {one[1]: one[0] for one in sorted(filter(None, steps), key=lambda m: int(m[2]))}
        return [
            location
            for step in (join(folder, name) for name in latest.values())
            if fs.is_folder(step)
            for location in self.find_sharded(fs, [join(step, n) for n in fs.names_in(step)])
        ]

    def _location(self, folder: str, file: str) -> Location:
        return Location(self.name, folder or ".", (file,), SHARDED)
