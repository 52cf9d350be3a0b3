"""From whatever path a user has, to the one checkpoint that it means."""

import glob
import os
import re

from tsckpt._core.errors import CheckpointNotFoundError, DataLossError, InvalidArgumentError
from tsckpt._core.sniff import is_lfs_pointer
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.files import SHARD_NAME, V2_SUFFIX, Location
from tsckpt._formats.tensorflow.state import STATE_FILE, read_state
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import Source

_SHARD_PATTERN = re.compile(r"(?P<base>.*)-\?{5}-of-(?P<count>[0-9]{5})", re.DOTALL)
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb")
_SAVED_MODEL_PREFIX = ("variables", "variables")
_MODEL_SUFFIXES = (".ckpt", ".h5", ".hdf5", ".keras", ".meta", ".pt", ".pth", ".safetensors")
_MAX_LISTED = 10
_MAX_PATH_PARTS = 64


def locate(fs: FileSystem, path: str) -> Location:
    if location := _from_prefix(fs, path):
        return location
    if fs.is_folder(path):
        return _from_folder(fs, path)
    if location := _from_file(fs, path) if fs.is_file(path) else _from_pattern(fs, path):
        return location
    raise _not_found(fs, path)


def locate_v1(fs: FileSystem, pattern: str) -> Location:
    """As TensorFlow's V1 ops do it: just the files that match, be they only some of the shards."""
    if location := _matching_v1(fs, pattern):
        return location
    hint = "; only RestoreV2 reads V2" if fs.is_file(files.index_path(pattern)) else ""
    raise CheckpointNotFoundError(f"no V1 file matches{hint}", path=pattern)


def locate_v2_or_v1(fs: FileSystem, prefix: str) -> Location:
    """As TensorFlow's RestoreV2 does it, and failing that, in the everyday way."""
    location = None if fs.is_file(files.index_path(prefix)) else _matching_v1(fs, prefix)
    is_v1 = location and all(files.is_v1_file(fs, path) for path in location.tables)
    return location if location and is_v1 else locate(fs, prefix)


def _matching_v1(fs: FileSystem, pattern: str) -> Location | None:
    if fs.is_file(pattern):
        return _as_v1(pattern)
    shards = _SHARD_PATTERN.fullmatch(pattern)
    paths = files.shards_by_count(fs, shards["base"]).get(int(shards["count"])) if shards else None
    paths = paths or list(filter(fs.is_file, fs.glob(pattern)))
    return Location("v1", pattern, tuple(paths)) if paths else None


def _from_prefix(fs: FileSystem, prefix: str) -> Location | None:
    shard = SHARD_NAME.fullmatch(prefix)
    if shard and not fs.is_file(files.index_path(prefix)):
        return None  # one shard stands for its whole set
    return only(prefix, files.find(fs, prefix))


def _from_file(fs: FileSystem, path: str) -> Location | None:
    folder, name = os.path.split(path)
    if suffix := V2_SUFFIX.search(path):
        prefix = path[: suffix.start()]
        return Location.v2(prefix) if fs.is_file(files.index_path(prefix)) else None
    if (shard := SHARD_NAME.fullmatch(path)) and shard["shard"] < shard["count"]:
        return _shard_set(fs, shard["base"], int(shard["count"]), path)
    if name == STATE_FILE:
        return _from_state(fs, folder)
    if name in _SAVED_MODEL_FILES:
        return _from_prefix(fs, join(folder, *_SAVED_MODEL_PREFIX)) or _as_v1(path)
    if path.endswith(".meta"):
        return _from_prefix(fs, path.removesuffix(".meta")) or _as_v1(path)
    return _as_v1(path)


def _as_v1(path: str) -> Location:
    """Opening it says what it is, if it is no checkpoint."""
    return Location("v1", path, (path,))


def _shard_set(fs: FileSystem, base: str, count: int, given: str) -> Location:
    paths = files.shard_paths(base, count)
    missing = [shard.path for shard in Source.many(fs, paths, hold=False) if not shard.exists]
    if missing and fs.is_file(files.replacing_mark(base)) and (found := files.find(fs, base)):
        return found[0]
    if missing:
        raise CheckpointNotFoundError(
            f"{len(missing)} of its {count} shards are missing: {_listing(missing)}", path=given
        )
    return Location("v1", base, tuple(paths))


def _from_pattern(fs: FileSystem, pattern: str) -> Location | None:
    """As in TensorFlow, all V1 files that match are read as one checkpoint."""
    if shards := _SHARD_PATTERN.fullmatch(pattern):  # the rest of it is literal, if that finds any
        base, count = shards["base"], int(shards["count"])
        if count in files.shards_by_count(fs, base) or fs.is_file(files.replacing_mark(base)):
            return _shard_set(fs, base, count, pattern)
    if not glob.has_magic(pattern):
        return None
    matches = [path for path in fs.glob(pattern) if fs.is_file(path)]
    bundles = sorted({path[: end.start()] for path in matches if (end := V2_SUFFIX.search(path))})
    tables = [path for path in matches if files.is_v1_file(fs, path)]
    if bundles:
        found = [at for prefix in bundles for at in files.find(fs, prefix)]
        return only(pattern, found + list(map(_as_v1, tables)))
    if base := _base_of_all_shards(fs, tables):  # so none may be missing
        if location := only(pattern, files.find_v1_shards(fs, base)):
            return location
        raise _not_found(fs, base)
    return Location("v1", pattern, tuple(tables or matches)) if matches else None


def _base_of_all_shards(fs: FileSystem, paths: list[str]) -> str | None:
    shard = SHARD_NAME.fullmatch(paths[0]) if paths else None
    sets = files.shards_by_count(fs, shard["base"]).values() if shard else ()
    return shard["base"] if shard and set(paths) == {path for one in sets for path in one} else None


def _from_folder(fs: FileSystem, folder: str) -> Location:
    state = join(folder, STATE_FILE)
    if fs.is_file(state) and not files.holds_table(fs, state):
        return _from_state(fs, folder)
    if location := _from_prefix(fs, join(folder, *_SAVED_MODEL_PREFIX)):
        return location
    if location := only(folder, checkpoints_in(fs, folder)):
        return location
    # What is there instead explains more than "none", and a graph explains the least.
    for name in sorted(fs.names_in(folder), key=lambda name: (name.endswith(".meta"), name)):
        path = join(folder, name)
        if fs.is_file(path) and not name.startswith("._") and _is_remnant(fs, path):
            return locate(fs, path)
    if fs.is_folder(variables := join(folder, "variables")):
        return _from_folder(fs, variables)
    below = [name for name in sorted(fs.names_in(folder)) if fs.is_folder(join(folder, name))]
    hint = f"; its subfolders are {_listing(below)}" if below else ""
    raise CheckpointNotFoundError(f"there is no checkpoint in this folder{hint}", path=folder)


def _is_remnant(fs: FileSystem, path: str) -> bool:
    if V2_SUFFIX.search(path) or path.endswith(_MODEL_SUFFIXES):
        return True
    if SHARD_NAME.fullmatch(path) and files.holds_table(fs, path):
        return True
    return is_lfs_pointer(Source(fs, path).head())


def _from_state(fs: FileSystem, folder: str) -> Location:
    state = join(folder, STATE_FILE)
    try:
        stated = read_state(fs, state).current
    except DataLossError as error:
        raise DataLossError(error.reason + _present(fs, folder), path=error.path) from None
    if location := resolve_stated(fs, folder, stated):
        return location
    raise CheckpointNotFoundError(
        f"this state file names {stated!r}, which is not there{_present(fs, folder)}", path=state
    )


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
    if "/" in stated and fs.is_within(path, folder) and fs.is_folder(os.path.dirname(path)):
        return None  # nothing has moved; that checkpoint is gone
    parts = [part for part in re.split(r"[/\\]", stated) if part][-_MAX_PATH_PARTS:]
    endings = [join(folder, *parts[i:]) for i in range(len(parts)) if ".." not in parts[i:]]
    found = [location for ending in endings if (location := _from_stated(fs, ending))]
    return only(join(folder, STATE_FILE), list(dict.fromkeys(found))) or as_stated


def _from_stated(fs: FileSystem, prefix: str) -> Location | None:
    if location := _from_prefix(fs, prefix):
        return location
    if fs.is_file(prefix) and os.path.basename(prefix) != STATE_FILE:
        return _from_file(fs, prefix)
    return _from_pattern(fs, prefix) if _SHARD_PATTERN.fullmatch(prefix) else None


def checkpoints_in(fs: FileSystem, folder: str) -> list[Location]:
    prefixes = set()
    for name in fs.names_in(folder):
        path = join(folder, name)
        shard = SHARD_NAME.fullmatch(path)
        if name.startswith("._"):  # macOS's companion of another file
            continue
        if suffix := V2_SUFFIX.search(path):
            if shard or _is_readable_table(fs, path):  # other programs have .index files too
                prefixes.add(path[: suffix.start()])
        elif not name.startswith(".") and _is_readable_table(fs, path):
            prefixes.add(shard["base"] if shard else path)
    return [location for prefix in sorted(prefixes) for location in files.find(fs, prefix)]


def _is_readable_table(fs: FileSystem, path: str) -> bool:
    try:
        return files.holds_table(fs, path)
    except PermissionError:  # someone else's file is no reason to refuse the folder
        return False


def only(path: str, found: list[Location]) -> Location | None:
    if len(found) > 1:
        raise InvalidArgumentError(
            f"{len(found)} checkpoints could be meant; choose one of {_names(found)}", path=path
        )
    return found[0] if found else None


def _not_found(fs: FileSystem, path: str) -> CheckpointNotFoundError:
    prefix = V2_SUFFIX.sub("", path)
    if files.shards_by_count(fs, files.data_base(prefix)):
        return CheckpointNotFoundError(
            "this file is missing, and the data files beside it cannot be read without it",
            path=files.index_path(prefix),
        )
    for count, present in files.shards_by_count(fs, path).items():
        missing = sorted(set(files.shard_paths(path, count)) - set(present))
        return CheckpointNotFoundError(
            f"some of its shards are missing: {_listing(missing)}", path=path
        )
    folder = os.path.dirname(path)
    if "\\" in path and os.sep == "/":
        hint = "; the path has backslashes, which separate folders only on Windows"
    else:
        hint = _present(fs, folder) if fs.is_folder(folder) else f", nor a folder {folder!r}"
    return CheckpointNotFoundError(f"there is no such checkpoint{hint}", path=path)


def _present(fs: FileSystem, folder: str) -> str:
    found = checkpoints_in(fs, folder)
    return f"; the folder has {_names(found)}" if found else "; the folder has no checkpoint"


def _names(found: list[Location]) -> str:
    prefixes = [at.prefix for at in found]
    is_unique = len(set(prefixes)) == len(prefixes)
    return _listing(prefixes if is_unique else [at.tables[0] for at in found])


def _listing(paths: list[str]) -> str:
    more = f" and {len(paths) - _MAX_LISTED} more" if len(paths) > _MAX_LISTED else ""
    return ", ".join(map(repr, paths[:_MAX_LISTED])) + more
