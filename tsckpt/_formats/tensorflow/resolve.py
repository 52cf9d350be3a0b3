"""Follows the files that point to a checkpoint: state files, SavedModels and .meta graphs."""

import os
import re

from tsckpt._formats.choosing import choose_one, find_at
from tsckpt._formats.reader import Location
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.files import V2_SUFFIX
from tsckpt._formats.tensorflow.state import STATE_FILE
from tsckpt._formats.tensorflow.v1.format import V1
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, join, name_of, split

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb")
_MAX_PATH_PARTS = 64


def from_graph(fs: ReadableFileSystem, path: str) -> Location | None:
    """Return the checkpoint beside a SavedModel's file, or beside TensorFlow 1's .meta file."""
    folder, name = split(path)
    if name in _SAVED_MODEL_FILES:
        return in_saved_model(fs, folder)
    return _at_prefix(fs, path.removesuffix(".meta")) if path.endswith(".meta") else None


def in_saved_model(fs: ReadableFileSystem, folder: str) -> Location | None:
    """Return the `variables/variables` checkpoint of a SavedModel's folder, or None."""
    return _at_prefix(fs, join(folder, "variables", "variables"))


def resolve_state_entry(fs: ReadableFileSystem, folder: str, entry: str) -> Location | None:
    """Resolve a path in a folder's state file, even if the folder has been moved or copied.

    The folder's own files win over an absolute path that leads out of it. Otherwise a copy of a run
    would silently read the original's weights.
    """
    if "\0" in entry:
        return None
    path = join(folder, "" if entry == "." else entry)
    # Never follow a state file to another server, or out of its folder on a server.
    may_follow = (
        "://" not in entry if fs.abilities.follow_paths_outside else fs.is_within(path, folder)
    )
    literal = _at_path(fs, path) if may_follow else None
    if literal and (not os.path.isabs(entry) or fs.is_within(path, folder)):
        return literal
    if "/" in entry and fs.is_within(path, folder) and fs.is_folder(folder_of(path)):
        return None  # nothing has moved; that checkpoint is gone
    parts = [part for part in re.split(r"[/\\]", entry) if part][-_MAX_PATH_PARTS:]
    candidates = [join(folder, *parts[i:]) for i in range(len(parts)) if ".." not in parts[i:]]
    found = [location for one in candidates if (location := _at_path(fs, one))]
    return choose_one(join(folder, STATE_FILE), list(dict.fromkeys(found))) or literal


def _at_path(fs: ReadableFileSystem, prefix: str) -> Location | None:
    """Return the V2 or V1 checkpoint at one candidate path, or None."""
    if location := find_at(fs, prefix, [V2, V1]):
        return location
    if name_of(prefix) == STATE_FILE or V2_SUFFIX.search(prefix) or not fs.is_file(prefix):
        return None
    # If it is not a checkpoint, opening it as V1 reports what it is.
    return from_graph(fs, prefix) or files.v1_at(prefix, [prefix])


def _at_prefix(fs: ReadableFileSystem, prefix: str) -> Location | None:
    return choose_one(prefix, files.find(fs, prefix))
