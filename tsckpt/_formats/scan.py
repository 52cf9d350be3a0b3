"""Scans a folder and its subfolders for every checkpoint, whole or damaged."""

import json
import os
import re

from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    MissingFileError,
    Subject,
    without_traceback,
)
from tsckpt._core.limits import MAX_JSON_BYTES, MAX_NESTING
from tsckpt._core.sniff import describe_file, is_foreign
from tsckpt._formats import folder_checksums, registry
from tsckpt._formats.choosing import find_latest, find_sharded
from tsckpt._formats.dcp.format import DATA_SUFFIX
from tsckpt._formats.locate import kind_by_names, locate, locate_by_content
from tsckpt._formats.reader import Location
from tsckpt._formats.shard_sets.format import is_stale
from tsckpt._formats.shard_sets.index import shards_in
from tsckpt._formats.shard_sets.names import INDEX_NAME, paths_in
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.files import SHARD_NAME, V2_SUFFIX
from tsckpt._formats.tensorflow.resolve import resolve_state_entry
from tsckpt._formats.tensorflow.state import STATE_FILE, read_state
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join, name_of
from tsckpt._storage.source import SourceFile

# A file with such a name counts as a checkpoint, however damaged its content is.
_CHECKPOINT_NAME = re.compile(
    r".*\.(pt|pth|ckpt|safetensors|npz)"
    r"|(.*pytorch_model|adapter_model|training_args|optimizer|scheduler).*\.bin"
    r"|random_states_[0-9]+\.pkl",
    re.DOTALL,
)
TRAINER_STATE = "trainer_state.json"
TRAINER_STAGING = "_tsckpt-"  # begins the name of a folder that a Trainer is still writing in


class FolderScan:
    """A scan of a folder tree: its checkpoints, and the damage seen without opening them.

    Hidden files and folders are skipped, because writers stage their files there.
    """

    def __init__(self, fs: ReadableFileSystem, folder: str) -> None:
        self.locations: list[Location] = []
        self.steps: list[Location] = []  # those that a state file lists
        self.checksummed: list[str] = []  # the folders that list their files' checksums
        self.problems: list[CheckpointError] = []
        self.notes: list[str] = []  # about what cannot be checked
        self._fs = fs
        self._known: set[str] = set()  # the files that are accounted for
        self._scan([folder])

    def _scan(self, folders: list[str]) -> None:
        """Scan the last of `folders` recursively. The others are its ancestors."""
        fs, folder, first = self._fs, folders[-1], len(self.locations)
        is_run = self._add_listed_steps(folder)
        try:
            names = sorted(name for name in fs.names_in(folder) if not name.startswith("._"))
        except PermissionError:
            self.notes.append(f"{folder}: it may not be listed, so its other files are not checked")
            return
        if folder_checksums.NAME in names:
            self.checksummed.append(folder)
        if kind := kind_by_names(names):
            self.notes.append(f"{folder}: this folder is {kind}, which tsckpt does not read")
        for format in registry.FORMATS:
            for location in format.find_in(fs, folder, names):
                if not location.is_export:
                    self._add(location)
        visible = (name for name in names if not name.startswith((".", TRAINER_STAGING)))
        # A shard index comes first, as it accounts for its shards.
        ordered = sorted(visible, key=lambda name: not INDEX_NAME.fullmatch(name))
        paths = [join(folder, name) for name in ordered]
        unknown = [path for path in paths if not self._is_known(path)]
        for location in (sharded := find_sharded(fs, unknown, registry.FORMATS)):
            self._add(location)
        for location in find_latest(fs, folder, names, registry.FORMATS):  # also if it is missing
            self._add(location)
        subfolders = [one for one in paths if not self._is_known(one) and self._visit(one, is_run)]
        self.locations[first:] = sorted(self.locations[first:], key=lambda one: one.precedence)
        if any(registry.named(location.format).has_subfolders for location in sharded):
            return
        for path in subfolders:
            # A link that leads back up would make the walk endless.
            is_loop = any(fs.is_within(join(ancestor, "_"), path) for ancestor in folders)
            if not is_loop and len(folders) < MAX_NESTING:
                self._scan([*folders, path])

    def _add_listed_steps(self, folder: str) -> bool:
        """Add the steps that the folder's state file lists, and return whether it has one."""
        fs, path = self._fs, join(folder, STATE_FILE)
        try:
            if not fs.is_file(path) or files.holds_table(fs, path) or locate_by_content(fs, path):
                return False
        except PermissionError:
            if STATE_FILE in map(name_of, paths_in(fs, folder)):
                raise
            return False
        self._known.add(os.path.normpath(path))
        try:
            state = read_state(fs, path)
        except CheckpointError as error:
            if not find_sharded(fs, paths_in(fs, folder), registry.FORMATS):  # or it is Orbax's
                self.problems.append(without_traceback(error))
            return True
        for entry in dict.fromkeys([*state.saved_at, state.current]):
            try:
                self._add_step(folder, entry)
            except CheckpointError as error:
                self.problems.append(without_traceback(error))
        return True

    def _add_step(self, folder: str, entry: str) -> None:
        if (location := resolve_state_entry(self._fs, folder, entry)) is None:
            reason = f"this state file lists {entry!r}, whose files are missing or incomplete"
            raise MissingFileError(reason, path=join(folder, STATE_FILE))
        if location.files == (location.prefix,):  # one file, which may not be V1 after all
            location = locate(self._fs, location.prefix)
        self.steps.append(location)
        self._add(location)

    def _visit(self, path: str, is_run: bool) -> bool:
        """Record a file, or the problem with it. Return True if the path is a folder instead."""
        try:
            if (stat := self._fs.stat(path)) and stat.is_folder:
                return True
            if stat and stat.is_file:
                self._add_file(path, is_run)
            elif _CHECKPOINT_NAME.fullmatch(name_of(path)):
                raise MissingFileError("this file is missing, or is a broken link", path=path)
        except CheckpointError as error:
            self.problems.append(without_traceback(error))
        except PermissionError:
            if _CHECKPOINT_NAME.fullmatch(name_of(path)):
                raise
            self.notes.append(f"{path}: it may not be read, so it is not checked")
        return False

    def _add_file(self, path: str, is_run: bool) -> None:
        """Classify a file that no known checkpoint accounts for. Raise if it is damaged."""
        fs, name = self._fs, name_of(path)
        if name.endswith(DATA_SUFFIX):
            return  # a DCP data file, whose folder has been added already
        if V2_SUFFIX.search(name) and not files.is_renamed_v1(fs, path):
            if SHARD_NAME.fullmatch(name) and not fs.is_file(
                files.index_path(V2_SUFFIX.sub("", path))
            ):
                self._add_orphan_shard(path, is_run)
        elif SHARD_NAME.fullmatch(name) and files.holds_table(fs, path):
            self._add_orphan_shard(path, is_run)
        elif INDEX_NAME.fullmatch(name):
            found = (format.recognise(fs, path) for format in registry.FORMATS)
            if (location := next(filter(None, found), None)) and not is_stale(fs, path):
                self._add(location)
        elif name == TRAINER_STATE:
            _require_json(SourceFile(fs, path))
        elif location := locate_by_content(fs, path):
            self._add(location)
        elif files.holds_table(fs, path):
            self._add(files.v1_at(path, [path]))
        elif is_foreign(head := SourceFile(fs, path).head(), path):
            self.notes.append(f"{path}: it is not checked, since {describe_file(head, path)}")
        elif _CHECKPOINT_NAME.fullmatch(name) and (head or not fs.is_file(files.index_path(path))):
            # An empty file at a V2 prefix is only there for scripts that want the path to exist.
            raise DataLossError(describe_file(head, path), path=path)

    def _add_orphan_shard(self, path: str, is_run: bool) -> None:
        """Report a shard of V1 or V2 whose other files are missing."""
        if is_run:  # an unfinished or killed save leaves such files, and does not list them
            self.notes.append(f"{path}: it belongs to no whole step, so it is not checked")
            return
        base = SHARD_NAME.sub(r"\g<base>", path)
        shards = files.shards_by_count(self._fs, base).values()
        self._known.update(os.path.normpath(shard) for some in shards for shard in some)
        self._add(locate(self._fs, path))  # raises an error that says what is missing

    def _add(self, location: Location) -> None:
        """Record a checkpoint, unless it is known already, and mark its files as known."""
        if not self._is_known(location.files[0]):
            self.locations.append(location)
        shards = shards_in(self._fs, location.prefix) if location.is_indexed else ()
        self._known.update(map(os.path.normpath, (*location.files, *shards)))

    def _is_known(self, path: str) -> bool:
        return os.path.normpath(path) in self._known


def _require_json(source: SourceFile) -> None:
    try:
        json.loads(source.read(0, min(source.size, MAX_JSON_BYTES), Subject("this file")))
    except (ValueError, RecursionError) as error:
        if source.size <= MAX_JSON_BYTES:
            raise DataLossError(f"this is not sound JSON: {error}", path=source.path) from None
