"""Resolves whatever path a user gives to the one checkpoint that it means.

`locate` takes a prefix, a file, a folder or a glob pattern, in any format. `locate_v1` and
`locate_v2_or_v1` follow the narrower rules of TensorFlow's ops and its `CheckpointReader`.
"""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Sequence

from tsckpt._core.errors import CheckpointNotFoundError, DataLossError, warn
from tsckpt._core.sniff import is_failed_download, is_lfs_pointer, may_be_damaged_table, other_kind
from tsckpt._core.text import listing
from tsckpt._formats import registry
from tsckpt._formats.base import Format
from tsckpt._formats.choosing import choose_one, find_at, find_latest, find_sharded, list_candidates
from tsckpt._formats.reader import Location
from tsckpt._formats.tensorflow import files, resolve
from tsckpt._formats.tensorflow.files import SHARD_NAME, V2_SUFFIX
from tsckpt._formats.tensorflow.state import STATE_FILE, read_state
from tsckpt._formats.tensorflow.v1.format import SHARD_PATTERN, V1, missing_shards
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, join, name_of
from tsckpt._storage.source import SourceFile

_MODEL_SUFFIXES = (
    ".bin",
    ".ckpt",
    ".h5",
    ".hdf5",
    ".index",
    ".keras",
    ".meta",
    ".pt",
    ".pth",
    ".safetensors",
)
# What Hugging Face's Trainer and Accelerate save beside a step of DeepSpeed's.
_NO_WEIGHTS = re.compile(r"(scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint).*")
_MAX_STATE_READS = 1000
_MAX_FILES_SNIFFED = 100
_KINDS_BY_NAME = {
    "model.weights.h5": "a Keras model",
    "data.pkl": "an unzipped file of torch.save",
    ".zarray": "a Zarr array",
    ".zgroup": "a Zarr store",
    "zarr.json": "a Zarr store",
}


def locate(fs: ReadableFileSystem, path: str, formats: Sequence[Format] | None = None) -> Location:
    """Return the checkpoint that a path means, trying those formats or by default all.

    Warn if it hides another checkpoint of the same name. Raise if there is none, or several.
    """
    search = _Search(fs, formats or registry.FORMATS)
    location = search.check_content(search.locate(path), path)
    if path not in location.files:
        with contextlib.suppress(PermissionError):
            if other := registry.named(location.format).hidden_by(fs, location):
                warn(f"opening {location.files[0]}, and not the other checkpoint {other} beside it")
    return location


def means_folder(fs: ReadableFileSystem, path: str) -> bool:
    """Return whether the path means a folder's contents, and is not a checkpoint's prefix."""
    with contextlib.suppress(PermissionError):
        if fs.is_file(path):
            return False
    search = _Search(fs, registry.FORMATS)
    with contextlib.suppress(PermissionError):
        if not fs.is_folder(path) and not search.has_state_file(path):
            return False
        return find_at(fs, path, registry.FORMATS) is None
    return search.has_state_file(path)


def locate_by_content(fs: ReadableFileSystem, path: str) -> Location | None:
    """Return the checkpoint that a file's first bytes show it to be, or to be a shard of."""
    return _Search(fs, registry.FORMATS).by_content(path)


class _Search:
    """Asks each format to find a checkpoint, and builds a helpful error if none does.

    A file that no format recognises is taken for V1, whose files have no extension and may be
    damaged. Opening it then reports what the file really is.
    """

    def __init__(self, fs: ReadableFileSystem, formats: Sequence[Format]) -> None:
        self._fs, self._formats = fs, formats

    def locate(self, path: str) -> Location:
        try:
            if location := find_at(self._fs, path, self._formats):
                return location
        except PermissionError:
            if self.has_state_file(path):
                return self._from_state(path)
            raise
        if self._fs.is_folder(path):
            return self._from_folder(path)
        location = self._from_file(path) if self._fs.is_file(path) else self._from_pattern(path)
        if location is None and not self.has_state_file(path):
            raise self._not_found(path)
        return location or self._from_state(path)

    def check_content(self, location: Location, path: str) -> Location:
        """Correct the format of a file that was found by its name, if its content disagrees."""
        format, (file, *others) = registry.named(location.format), location.files
        if others or not (format.has_suffix(file) or location.prefix != path == file):
            return location
        source = SourceFile(self._fs, file)
        if not source.exists or format.has_content(source, source.head()):
            return location
        return self.by_content(file) or location

    def by_content(self, path: str) -> Location | None:
        """Return the checkpoint that a file belongs to, judging by its first bytes."""
        format = self._format_of(path)
        return format.location_of_file(self._fs, path) if format else None

    def _format_of(self, path: str) -> Format | None:
        """Return the format that a file's first bytes show, or None."""
        if not (source := SourceFile(self._fs, path)).exists:
            return None
        head = source.head()
        if is_failed_download(head):  # claim it, or another file would be opened instead
            return next((one for one in self._formats if path.endswith(one.usual_suffixes)), None)
        return next((one for one in self._formats if one.has_content(source, head)), None)

    def _by_contents(self, paths: list[str]) -> list[Location]:
        """Return the checkpoints among those paths, judging by what the files begin with."""
        paths = [path for path in paths if not name_of(path).startswith(".")]
        found = find_sharded(self._fs, paths, self._formats)
        shards = {path for location in found for path in location.files}
        for path in paths:
            with contextlib.suppress(PermissionError):
                format = path not in shards and self._fs.is_file(path) and self._format_of(path)
                if format and (precedence := format.precedence_of(name_of(path))):
                    found.append(Location(format.name, path, (path,), precedence))
        return found

    def has_state_file(self, path: str) -> bool:
        """Return whether the path is a training run's folder: one with a `checkpoint` file.

        This works even on a server that cannot list folders, and so cannot show that a path is one.
        """
        with contextlib.suppress(PermissionError):
            return self._fs.is_file(join(path, STATE_FILE))
        return False

    def _from_file(self, path: str) -> Location | None:
        if location := self.by_content(path):
            return location
        if V2_SUFFIX.search(path) and not files.is_renamed_v1(self._fs, path):
            return None  # its index is missing
        if name_of(path) == STATE_FILE:
            return self._from_state(folder_of(path))
        if location := resolve.from_graph(self._fs, path):
            return location
        if (source := SourceFile(self._fs, path)).exists and not files.holds_table(self._fs, path):
            head = source.head()
            if format := next((f for f in self._formats if f.may_have_content(source, head)), None):
                return format.location_of_file(self._fs, path)
        return files.v1_at(path, [path])

    def _from_pattern(self, pattern: str) -> Location | None:
        if not glob.has_magic(pattern):
            return None
        fs = self._fs
        matches = list(filter(fs.is_file, fs.glob(pattern)))
        found = [one for format in self._formats for one in format.find_among(fs, pattern, matches)]
        if any(map(self._is_tensorflow_data, matches)):  # even if damaged, it beats an export
            found = [location for location in found if not location.is_export]
        elif not found:
            found = self._by_contents(matches)
        if found or not matches or any(map(V2_SUFFIX.search, matches)):
            return choose_one(pattern, found)
        return files.v1_at(pattern, matches)

    def _from_folder(self, folder: str) -> Location:
        """Locate a folder's checkpoint through its state file, or else among its files."""
        state = join(folder, STATE_FILE)
        if not self._fs.is_file(state) or files.holds_table(self._fs, state):
            return self._from_files_in(folder)
        try:
            return self._from_state(folder)
        except (CheckpointNotFoundError, DataLossError) as error:
            # Converting a run and deleting its checkpoints leaves the state file behind.
            export = self._export_in(folder, self._all_in(folder))
            if export is None:
                raise self._unsupported_error(folder) or error from None
            if not registry.named(export.format).is_folder:  # Orbax has a file of that name too
                warnings.warn(f"{error}; opening that instead", RuntimeWarning, stacklevel=1)
            return export

    def _export_in(self, folder: str, found: list[Location]) -> Location | None:
        """Return the folder's export, unless TensorFlow data, even damaged, could be meant."""
        if not found or not all(location.is_export for location in found):
            return None
        paths = (join(folder, name) for name in self._names_in(folder))
        if any(map(self._is_tensorflow_data, paths)) or self._all_in(join(folder, "variables")):
            return None
        return choose_one(folder, found)

    def _from_files_in(self, folder: str) -> Location:
        """Locate the checkpoint of a folder that has no state file."""
        fs = self._fs
        if location := resolve.in_saved_model(fs, folder):
            return location
        found = self._all_in(folder)
        native = [location for location in found if not location.is_export]
        if location := choose_one(folder, native) or self._export_in(folder, found):
            return location
        # Open a likely file, as its error says more than "no checkpoint". A .meta file says least.
        names = self._names_in(folder)
        paths = [join(folder, name) for name in sorted(names, key=lambda n: n.endswith(".meta"))]
        if path := next(filter(self._is_tensorflow_data, paths), None):
            return self.locate(path)
        variables = join(folder, "variables")
        lookalikes = filter(self._is_lookalike, paths)
        if not self._all_in(variables) and (path := next(lookalikes, None)):
            return self.locate(path)
        if fs.is_folder(variables):
            return self._from_folder(variables)
        if error := self._unsupported_error(folder):
            raise error
        below = [name for name in names if fs.is_folder(join(folder, name))]
        if location := self._set_in_subfolder(folder, below):
            return location
        hint = f"; its subfolders are {listing(below)}" if below else ""
        raise CheckpointNotFoundError(f"there is no checkpoint in this folder{hint}", path=folder)

    def _unsupported_error(self, folder: str) -> CheckpointNotFoundError | None:
        """Return the error for a folder that holds a model in an unsupported format, or None."""
        if kind := _kind_of_folder(self._fs, folder):
            return CheckpointNotFoundError(f"{kind}, which tsckpt does not read", path=folder)
        return None

    def _set_in_subfolder(self, folder: str, subfolders: list[str]) -> Location | None:
        """Return the shard set that is the only checkpoint in a folder's only subfolder.

        Downloads are often laid out this way.
        """
        if len(visible := [name for name in subfolders if not name.startswith(".")]) != 1:
            return None
        found = self._all_in(join(folder, visible[0]))
        is_set = len(found) == 1 and (found[0].is_indexed or len(found[0].files) > 1)
        return found[0] if is_set and found[0].is_export else None

    def _from_state(self, folder: str) -> Location:
        """Locate the current checkpoint of a folder's state file.

        That step may be pruned concurrently. The file then names a newer one, so it is read again.
        """
        fs, state, previous = self._fs, join(folder, STATE_FILE), None
        for _ in range(_MAX_STATE_READS):
            try:
                entry = read_state(fs, state).current
            except DataLossError as error:
                reason = f"{error.reason}; {self._describe(folder)}"
                raise DataLossError(reason, path=error.path) from None
            if location := resolve.resolve_state_entry(fs, folder, entry):
                if location.files == (location.prefix,):  # one file, which may not be V1 after all
                    known = find_at(fs, location.prefix, self._formats)
                    return known or self.by_content(location.prefix) or location
                return location
            if entry == previous:
                break
            previous = entry
        raise CheckpointNotFoundError(
            f"this state file names {entry!r}, which is not there; {self._describe(folder)}",
            path=state,
        )

    def _names_in(self, folder: str) -> list[str]:
        """List a folder in sorted order, without macOS's `._*` resource files."""
        return sorted(name for name in self._fs.names_in(folder) if not name.startswith("._"))

    def _all_in(self, folder: str) -> list[Location]:
        """Return all checkpoints in a folder: by name, or if that finds none, by content.

        The latest step of another tool's run counts too, unless a file is named as a model.
        """
        fs, names = self._fs, self._names_in(folder)
        found = [one for format in self._formats for one in format.find_in(fs, folder, names)]
        if not found:
            found = self._by_contents([join(folder, name) for name in names])
            steps = find_latest(fs, folder, names, self._formats)
            if steps and not any("model" in name_of(one.prefix) for one in found):
                found = steps + [o for o in found if not _NO_WEIGHTS.fullmatch(name_of(o.prefix))]
        return sorted(found, key=lambda location: location.prefix)

    def _is_tensorflow_data(self, path: str) -> bool:
        """Return whether the file seems to hold V1 or V2 tensors, even damaged ones."""
        if SHARD_NAME.fullmatch(path):
            return bool(V2_SUFFIX.search(path)) or files.holds_table(self._fs, path)
        if path.endswith(".ckpt") and self._fs.is_file(path):
            return may_be_damaged_table(SourceFile(self._fs, path).head())
        return False

    def _is_lookalike(self, path: str) -> bool:
        """Return whether the user may have mistaken the file for a checkpoint."""
        if not self._fs.is_file(path) or self._format_of(path):  # a real one was skipped on purpose
            return False
        return path.endswith(_MODEL_SUFFIXES) or is_lfs_pointer(SourceFile(self._fs, path).head())

    def _describe(self, folder: str) -> str:
        found = self._all_in(folder)
        return f"the folder has {list_candidates(found) if found else 'no checkpoint'}"

    def _not_found(self, path: str) -> CheckpointNotFoundError:
        """Return the most helpful error for a path at which nothing was found."""
        prefix, folder = V2_SUFFIX.sub("", path), folder_of(path)
        if files.shards_by_count(self._fs, files.data_base(prefix)):
            return CheckpointNotFoundError(
                "this file is missing, and the data files beside it cannot be read without it",
                path=files.index_path(prefix),
            )
        if error := missing_shards(self._fs, path):
            return error
        if "\\" in path and os.sep == "/":
            hint = "; the path has backslashes, which separate folders only on Windows"
        elif self._fs.is_folder(folder):
            hint = f"; {self._describe(folder)}"
        else:
            hint = f", nor a folder {folder!r}"
        return CheckpointNotFoundError(f"there is no such checkpoint{hint}", path=path)


def locate_v1(fs: ReadableFileSystem, pattern: str) -> Location:
    """Locate as TensorFlow's V1 ops do: just the matching files, even if shards are missing."""
    if location := _matching_v1(fs, pattern):
        return location
    hint = "; only RestoreV2 reads V2" if fs.is_file(files.index_path(pattern)) else ""
    raise CheckpointNotFoundError(f"no V1 file matches{hint}", path=pattern)


def locate_v2_or_v1(fs: ReadableFileSystem, prefix: str) -> Location:
    """Locate as TensorFlow's RestoreV2 does, and fall back to `locate` for V2 and V1."""
    location = None if fs.is_file(files.index_path(prefix)) else _matching_v1(fs, prefix)
    is_v1 = location and all(files.is_v1_file(fs, path) for path in location.files)
    return location if location and is_v1 else locate(fs, prefix, [V2, V1])


def _matching_v1(fs: ReadableFileSystem, pattern: str) -> Location | None:
    if fs.is_file(pattern):
        return files.v1_at(pattern, [pattern])
    shards = SHARD_PATTERN.fullmatch(pattern)
    paths = files.shards_by_count(fs, shards["base"]).get(int(shards["count"])) if shards else None
    paths = paths or list(filter(fs.is_file, fs.glob(pattern)))
    return files.v1_at(pattern, paths) if paths else None


def _kind_of_folder(fs: ReadableFileSystem, folder: str) -> str | None:
    """Describe a model in an unsupported format: "this folder is a Zarr store"."""
    names = sorted(fs.names_in(folder))
    if kind := kind_by_names(names):
        return f"this folder is {kind}"
    for name in names[:_MAX_FILES_SNIFFED]:
        path = join(folder, name)
        with contextlib.suppress(PermissionError):
            if fs.is_file(path):
                kind = other_kind(SourceFile(fs, path).head(), path)
            else:
                kind = kind_by_names(fs.names_in(path))
            if kind:
                return f"{name!r} in this folder is {kind}"
    return None


def kind_by_names(names: list[str]) -> str | None:
    """Return the unsupported format that a folder's names show, such as "a Zarr store"."""
    return next((kind for name, kind in _KINDS_BY_NAME.items() if name in names), None)
