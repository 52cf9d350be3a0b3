"""TensorFlow's V1: one table, or a set of shards that are each a table."""

import re

from tsckpt._core.errors import CheckpointNotFoundError
from tsckpt._core.text import listing
from tsckpt._formats.base import Format
from tsckpt._formats.choosing import choose_one
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.tensorflow import commit, files
from tsckpt._formats.tensorflow.files import SHARD_NAME, V2_SUFFIX, is_readable_table
from tsckpt._formats.tensorflow.v1.reader import V1Reader
from tsckpt._formats.tensorflow.v1.writer import V1Writer
from tsckpt._formats.writer import FormatWriter, Manifest, WriteOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker

SHARD_PATTERN = re.compile(r"(?P<base>.*)-\?{5}-of-(?P<count>[0-9]{5})", re.DOTALL)


class V1Format(Format):
    """A format whose files have no suffix, and are known by a table's magic number."""

    name = "v1"
    holds_object_graph = True
    has_prefix = True
    can_write = True
    can_shard = True

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        return V1Reader(fs, location, options)

    def new_writer(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> FormatWriter:
        return V1Writer(staging, prefix, options, tracker)

    def plan_commit(
        self, staging: Staging, prefix: str, manifest: Manifest, options: WriteOptions
    ) -> list[Operation]:
        return commit.plan_v1(staging, prefix, manifest.files, options.replace_other_formats)

    def recognise(self, fs: ReadableFileSystem, path: str) -> Location | None:
        if shard := SHARD_NAME.fullmatch(path):  # one shard stands for its whole set
            is_shard = shard["shard"] < shard["count"] and not V2_SUFFIX.search(path)
            if is_shard and fs.is_file(path):
                return _shard_set(fs, shard["base"], int(shard["count"]), path)
            return None
        if shards := SHARD_PATTERN.fullmatch(path):
            base, count = shards["base"], int(shards["count"])
            if count and fs.is_file(f"{base}-00000-of-{count:05d}"):
                return _shard_set(fs, base, count, path)
        return files.v1_at(path, [path]) if files.is_v1_file(fs, path) else None

    def recognise_by_listing(self, fs: ReadableFileSystem, path: str) -> Location | None:
        if SHARD_NAME.fullmatch(path):
            return None
        if location := choose_one(path, files.find_v1_shards(fs, path)):
            return location
        if shards := SHARD_PATTERN.fullmatch(path):  # the rest of it is literal, if that finds any
            base, count = shards["base"], int(shards["count"])
            if count in files.shards_by_count(fs, base) or fs.is_file(files.intent_path(base)):
                return _shard_set(fs, base, count, path)
        return None

    def find_in(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        prefixes = set()
        for name in names:
            path = join(folder, name)
            if not (name.startswith(".") or V2_SUFFIX.search(name)) and is_readable_table(fs, path):
                shard = SHARD_NAME.fullmatch(path)
                prefixes.add(shard["base"] if shard else path)
        shown = [prefix for prefix in sorted(prefixes) if not fs.is_file(files.index_path(prefix))]
        return [location for prefix in shown for location in files.find_v1(fs, prefix)]

    def find_among(
        self, fs: ReadableFileSystem, pattern: str, matches: list[str]
    ) -> list[Location]:
        """Return all the V1 files that match as one checkpoint, as TensorFlow reads them."""
        tables = [path for path in matches if files.is_v1_file(fs, path)]
        if base := _base_of_all_shards(fs, tables):  # so none may be missing
            if found := files.find_v1_shards(fs, base):
                return found
            raise missing_shards(fs, base) or CheckpointNotFoundError("it has gone", path=base)
        return [files.v1_at(pattern, tables)] if tables else []


V1 = V1Format()


def missing_shards(fs: ReadableFileSystem, base: str) -> CheckpointNotFoundError | None:
    """Return the error for a set of which only some shards are there, or None if none is."""
    for count, present in files.shards_by_count(fs, base).items():
        missing = sorted(set(files.shard_paths(base, count)) - set(present))
        return CheckpointNotFoundError(
            f"some of its shards are missing: {listing(missing)}", path=base
        )
    return None


def _shard_set(fs: ReadableFileSystem, base: str, count: int, given: str) -> Location:
    """Return the set of that many shards, or during a replacement, whichever is complete."""
    paths = files.shard_paths(base, count)
    missing = [shard.path for shard in SourceFile.many(fs, paths, hold=False) if not shard.exists]
    if missing and fs.is_file(files.intent_path(base)) and (found := files.find(fs, base)):
        return found[0]
    if missing:
        raise CheckpointNotFoundError(
            f"{len(missing)} of its {count} shards are missing: {listing(missing)}", path=given
        )
    return files.v1_at(base, paths)


def _base_of_all_shards(fs: ReadableFileSystem, paths: list[str]) -> str | None:
    """Return the base name of these shards, if they are all that have it."""
    shard = SHARD_NAME.fullmatch(paths[0]) if paths else None
    sets = files.shards_by_count(fs, shard["base"]).values() if shard else ()
    return shard["base"] if shard and set(paths) == {path for one in sets for path in one} else None
