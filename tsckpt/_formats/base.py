"""The interface of a checkpoint format. docs/architecture.md says how to add one."""

import abc
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.writer import FormatWriter, Manifest, RankResults, WriteOptions, WriteResult
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Reservation, Staging
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker
from tsckpt._values.tree_spec import Constant

# Precedences of a `Location`. V1, V2 and DCP have 0, which wins.
ONE_FILE = 2  # a single file that is known by its suffix
NAMED_MODEL = 4  # a file that is known by its content, and is named as a model
SHARDED = 5  # another tool's sharded checkpoint, beside which people often put an export
BY_CONTENT = 6  # a file whose name says nothing


class Format(abc.ABC):
    """Finds, opens and writes the checkpoints of one format, and states what they can hold.

    The defaults find single files by their suffix, and cannot write. Formats other than V1 and V2
    import their readers and writers on first use, which keeps `import tsckpt` quick.
    """

    name: str
    suffix: str | None = None  # in lower case; `save` chooses the format by it
    usual_suffixes: tuple[str, ...] = ()  # suffixes that it often has, but other files do too
    has_prefix = False  # a prefix names a checkpoint, and not a file
    separator = "/"  # between a state's keys in a tensor's name
    is_folder = False  # a folder names a checkpoint
    has_subfolders = False  # all that lies below that folder is part of the checkpoint
    holds_tree_spec = False
    holds_all_constants = False  # of a tree spec
    holds_plain_values = False  # as such, where other formats store numbers and text as tensors
    flattens_states = False  # its tree spec keeps no empty dicts, and no versions of modules
    holds_strings = True
    holds_ties = False
    holds_object_graph = False  # TensorFlow could make use of one
    is_for_publishing = False  # the commands keep a state's text out of it by default
    can_write = False
    can_shard = False  # it can be written as several data files
    can_merge = False  # separately written parts can be committed as one checkpoint

    @abc.abstractmethod
    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        """Open the files. The caller then has the reader read its index."""

    def new_writer(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> FormatWriter:
        """Return a writer of data files. A format that `can_write` implements this."""
        raise NotImplementedError

    def reserve_files(self, staging: Staging, prefix: str, count: int) -> Reservation:
        """Stage that many data files for a group to write. A format that `can_merge` has this."""
        raise NotImplementedError

    def join_ranks(self, written: RankResults, options: WriteOptions) -> WriteResult:
        """Return the one result that a group's make up. A format that `can_merge` has this."""
        raise NotImplementedError

    def build_manifest(
        self, staging: Staging, prefix: str, results: Sequence[WriteResult], options: WriteOptions
    ) -> Manifest:
        """Combine the writers' results into one manifest, before the commit lock is taken.

        A format gets several results only if it sets `can_merge`.
        """
        (result,) = results
        return Manifest(result.files, result.index)

    def manifest_of_copy(self, reader: FormatReader, staged: Mapping[str, str]) -> Manifest:
        """Return the manifest for staged copies of a checkpoint's files, given by their sources."""
        return Manifest(tuple(staged.values()))

    def plan_commit(
        self, staging: Staging, prefix: str, manifest: Manifest, options: WriteOptions
    ) -> list[Operation]:
        """Return the operations that make a manifest the checkpoint at a prefix.

        They depend on what is there, so this is called under the commit lock, and goes by
        `staging.listing`. A format that `can_write` implements it.
        """
        raise NotImplementedError

    def check_constant(self, constant: Constant) -> None:
        """Raise if it cannot store that constant. This is not called if `holds_all_constants`."""
        value = f"{constant.value!r:.60}"
        raise InvalidArgumentError(f"{self.name} holds only tensors, and {value} is none; use V2")

    def holds_metadata(self, key: str, value: Any) -> bool:
        """Return whether it can store that JSON value under that key of the metadata."""
        return False

    def paths_at(self, fs: ReadableFileSystem, prefix: str) -> list[str]:
        """Return the paths at which a checkpoint of this format would occupy a prefix."""
        return [prefix]

    def has_content(self, source: SourceFile, head: bytes) -> bool:
        """Return whether a file that begins with `head` is of this format, whatever its name."""
        return False

    def may_have_content(self, source: SourceFile, head: bytes) -> bool:
        """Return whether to try this format for a file that no format is sure of.

        This is asked only about a file that the user has named.
        """
        return False

    def location_of_file(self, fs: ReadableFileSystem, path: str) -> Location:
        """Return the checkpoint that a file of this format is, or is a shard of."""
        return Location(self.name, path, (path,), ONE_FILE)

    def precedence_of(self, name: str) -> int | None:
        """Return the precedence in its folder of a file that is known only by its content.

        None means that a path to the folder never stands for that file.
        """
        return BY_CONTENT

    def recognise(self, fs: ReadableFileSystem, path: str) -> Location | None:
        """Return the checkpoint that has this path as its prefix, or as one of its files."""
        if self.has_suffix(path) and fs.is_file(path):
            return Location(self.name, path, (path,), ONE_FILE)
        return None

    def recognise_by_listing(self, fs: ReadableFileSystem, path: str) -> Location | None:
        """Do as `recognise` does, but list the folder if need be. This is the last resort."""
        return None

    def find_in(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        """Return the checkpoints in a folder, given the names of its files."""
        paths = (join(folder, name) for name in names if not name.startswith("."))
        return [location for path in paths if (location := self.recognise(fs, path))]

    def find_among(
        self, fs: ReadableFileSystem, pattern: str, matches: list[str]
    ) -> list[Location]:
        """Return the checkpoints among the files that match a glob pattern."""
        paths = filter(self.has_suffix, matches)
        return [Location(self.name, pattern, (path,), ONE_FILE) for path in paths]

    def find_sharded(self, fs: ReadableFileSystem, paths: list[str]) -> list[Location]:
        """Return the checkpoints that several of these paths make up together.

        They are a folder's entries or a pattern's matches, among which no name has shown one.
        """
        return []

    def find_latest(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        """Return the latest step, if this is the folder of a run that has a subfolder for each."""
        return []

    def hidden_by(self, fs: ReadableFileSystem, location: Location) -> str | None:
        """Return another checkpoint that this one hides, and that other programs would open."""
        return None

    def has_suffix(self, path: str) -> bool:
        return os.path.splitext(path)[1].lower() == self.suffix
