"""What a format is to the rest of tsckpt. docs/architecture.md says how to add one."""

import abc
import os
from typing import Any

from tsckpt._core.errors import UnimplementedError
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.writer import FormatWriter, WriteOptions
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._transfer.workers import ProgressTracker

ONE_FILE = 2  # the precedence of a checkpoint that is a single file with an ending
BY_CONTENT = 5  # and that of a file whose name says nothing


class Format(abc.ABC):
    """Finds, opens and writes the checkpoints of one format, and states what they can hold.

    As it stands, it finds single files by their ending, and cannot write. A subclass imports its
    catalog and its sink on use, so that opening one format does not wait for all.
    """

    name: str
    ending: str | None = None  # in lower case; without one, a checkpoint is named by a prefix
    usual_endings: tuple[str, ...] = ()  # that other files have too, so that they prove nothing
    separator = "/"  # that joins a state's keys into a tensor's name
    holds_tree_spec = False
    flattens_states = False  # its structure keeps no empty dicts, and no versions of modules
    holds_strings = True
    holds_ties = False
    holds_object_graph = False  # whether TensorFlow could make use of one
    is_for_publishing = False  # so the commands keep a state's text out of it
    can_write = False
    can_shard = False  # on writing
    can_merge = False  # parts that were written separately

    @abc.abstractmethod
    def open(self, fs: FileSystem, location: Location, options: ReadOptions) -> FormatReader:
        """Opens the files. The caller has the catalog read its index."""

    def new_writer(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> FormatWriter:
        """Needs `can_write`."""
        raise UnimplementedError(f"tsckpt cannot write the format {self.name}", path=prefix)

    def holds_metadata(self, key: str, value: Any) -> bool:
        """Whether it can keep that JSON value under that key of the metadata."""
        return False

    def paths_at(self, fs: FileSystem, prefix: str) -> list[str]:
        """Beside TensorFlow's, the files that writing to the prefix may replace."""
        return [prefix]

    def has_content(self, source: SourceFile, head: bytes) -> bool:
        """Whether a file that begins with `head` is of this format, whatever its name."""
        return False

    def around(self, fs: FileSystem, path: str) -> Location:
        """The checkpoint that a file with such content is, or is a part of."""
        return Location(self.name, path, (path,), ONE_FILE)

    def precedence_of(self, name: str) -> int | None:
        """Of a file that is known only by its content, in its folder. None if it is never meant."""
        return BY_CONTENT

    def recognise(self, fs: FileSystem, path: str) -> Location | None:
        """The checkpoint that has this path as its prefix, or as one of its files."""
        if self.has_ending(path) and fs.is_file(path):
            return Location(self.name, path, (path,), ONE_FILE)
        return None

    def recognise_by_listing(self, fs: FileSystem, path: str) -> Location | None:
        """As `recognise`, for what only the folder's names can tell. It is the last resort."""
        return None

    def find_in(self, fs: FileSystem, folder: str, names: list[str]) -> list[Location]:
        """The checkpoints in a folder that has those names."""
        paths = (join(folder, name) for name in names if not name.startswith("."))
        return [location for path in paths if (location := self.recognise(fs, path))]

    def find_among(self, fs: FileSystem, pattern: str, matches: list[str]) -> list[Location]:
        """The checkpoints among the files that match a pattern."""
        paths = filter(self.has_ending, matches)
        return [Location(self.name, pattern, (path,), ONE_FILE) for path in paths]

    def namesake_of(self, fs: FileSystem, location: Location) -> str | None:
        """Another checkpoint that this one hides, and that other programs would open instead."""
        return None

    def has_ending(self, path: str) -> bool:
        return os.path.splitext(path)[1].lower() == self.ending
