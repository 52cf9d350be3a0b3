"""TensorFlow's files that lead to a checkpoint without being part of one."""

import os
import re

from tsckpt._formats.choosing import only, recognised
from tsckpt._formats.reader import Location
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.files import V2_SUFFIX
from tsckpt._formats.tensorflow.state import STATE_FILE
from tsckpt._formats.tensorflow.v1.format import V1
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import folder_of, join, name_of, split

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb")
_MAX_PATH_PARTS = 64


def from_graph(fs: FileSystem, path: str) -> Location | None:
    """The checkpoint beside a SavedModel's file, or beside TensorFlow 1's .meta file."""
    folder, name = split(path)
    if name in _SAVED_MODEL_FILES:
        return in_saved_model(fs, folder)
    return _at_prefix(fs, path.removesuffix(".meta")) if path.endswith(".meta") else None


def in_saved_model(fs: FileSystem, folder: str) -> Location | None:
    return _at_prefix(fs, join(folder, "variables", "variables"))


def resolve_stated(fs: FileSystem, folder: str, stated: str) -> Location | None:
    """The checkpoint that a state file means, though its folder may have been moved or copied.

    The folder's own files beat a path that leads out of it, lest a copy of a run silently read the
    original's weights.
    """
    if "\0" in stated:
        return None
    path = join(folder, "" if stated == "." else stated)
    # A state file never sends us to another server, or to another folder of one.
    may_follow = (
        "://" not in stated if fs.abilities.follow_paths_outside else fs.is_within(path, folder)
    )
    as_stated = _from_stated(fs, path) if may_follow else None
    if as_stated and (not os.path.isabs(stated) or fs.is_within(path, folder)):
        return as_stated
    if "/" in stated and fs.is_within(path, folder) and fs.is_folder(folder_of(path)):
        return None  # nothing has moved; that checkpoint is gone
    parts = [part for part in re.split(r"[/\\]", stated) if part][-_MAX_PATH_PARTS:]
    endings = [join(folder, *parts[i:]) for i in range(len(parts)) if ".." not in parts[i:]]
    found = [location for ending in endings if (location := _from_stated(fs, ending))]
    return only(join(folder, STATE_FILE), list(dict.fromkeys(found))) or as_stated


def _from_stated(fs: FileSystem, prefix: str) -> Location | None:
    if location := recognised(fs, prefix, [V2, V1]):
        return location
    if name_of(prefix) == STATE_FILE or V2_SUFFIX.search(prefix) or not fs.is_file(prefix):
        return None
    # Opening it says what it is, if it is no checkpoint.
    return from_graph(fs, prefix) or files.v1_at(prefix, [prefix])


def _at_prefix(fs: FileSystem, prefix: str) -> Location | None:
    return only(prefix, files.find(fs, prefix))
