"""TensorFlow's V2: an index, and the data files that it points into."""

from collections.abc import Mapping, Sequence
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.base import Format
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.tensorflow import commit, files
from tsckpt._formats.tensorflow.files import SHARD_NAME, V2_SUFFIX, is_readable_table
from tsckpt._formats.tensorflow.v2 import ranks
from tsckpt._formats.tensorflow.v2.index import read_index, stage_index
from tsckpt._formats.tensorflow.v2.merge import merge
from tsckpt._formats.tensorflow.v2.reader import V2Reader
from tsckpt._formats.tensorflow.v2.writer import V2Writer
from tsckpt._formats.writer import (
    FormatWriter,
    Manifest,
    RankResults,
    WriteOptions,
    WriteResult,
    check_shard_count,
)
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join, name_of
from tsckpt._storage.staging.base import Reservation, Staging
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker


class V2Format(Format):
    """The default format. An index hides any V1 files that have its prefix."""

    name = "v2"
    holds_tree_spec = True
    holds_all_constants = True
    holds_ties = True
    holds_object_graph = True
    has_prefix = True
    can_write = True
    can_shard = True
    can_merge = True

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        return V2Reader(fs, location, options)

    def new_writer(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> FormatWriter:
        return V2Writer(staging, prefix, options, tracker)

    def reserve_files(self, staging: Staging, prefix: str, count: int) -> Reservation:
        check_shard_count(count)
        staging.inherit_permissions(lambda fs: files.paths_at(fs, prefix))
        return staging.reserve(
            count, lambda: commit.v2_upload_targets(staging.listing, prefix, count)
        )

    def join_ranks(self, written: RankResults, options: WriteOptions) -> WriteResult:
        return ranks.join(written, options)

    def build_manifest(
        self, staging: Staging, prefix: str, results: Sequence[WriteResult], options: WriteOptions
    ) -> Manifest:
        # A writer's or a group's one result is a whole checkpoint, and is staged already. Parts,
        # and the committed checkpoints that `MergeV2Checkpoints` is given, must be staged first.
        needs_merge = len(results) != 1 or results[0].part or results[0].index.origin
        shards, index, _ = merge(staging, prefix, results, options) if needs_merge else results[0]
        return Manifest(shards, index, stage_index(staging, index, len(shards)))

    def manifest_of_copy(self, reader: FormatReader, staged: Mapping[str, str]) -> Manifest:
        index, *shards = reader.sources
        files = tuple(staged[shard.path] for shard in shards)
        return Manifest(files, read_index(index), staged[index.path])

    def plan_commit(
        self, staging: Staging, prefix: str, manifest: Manifest, options: WriteOptions
    ) -> list[Operation]:
        return commit.plan_v2(staging, prefix, manifest, options.replace_other_formats)

    def holds_metadata(self, key: str, value: Any) -> bool:
        return True

    def recognise(self, fs: ReadableFileSystem, path: str) -> Location | None:
        prefix = V2_SUFFIX.sub("", path)
        try:
            if fs.is_file(files.index_path(path)):
                return files.v2_at(path)
        except PermissionError:  # a store's way to say that "model.index.index" is not there
            if prefix == path:
                raise
        is_own_file = prefix != path and fs.is_file(path) and fs.is_file(files.index_path(prefix))
        return files.v2_at(prefix) if is_own_file and not files.is_renamed_v1(fs, path) else None

    def hidden_by(self, fs: ReadableFileSystem, location: Location) -> str | None:
        """Return a `torch.save` file at the prefix. Raise if it is the newer of the two."""
        prefix, index = location.prefix, location.files[0]
        other = fs.stat(prefix) if prefix.endswith((".pt", ".pth", ".bin")) else None
        if other is None or not other.is_file:
            return None
        if (own := fs.stat(index)) and other.modified > own.modified:
            raise InvalidArgumentError(
                f"this file is newer than the checkpoint {name_of(index)!r} of the same name; "
                "rename it to read it, or give the path of that index",
                path=prefix,
            )
        return prefix

    def find_in(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        paths = [join(folder, name) for name in names if V2_SUFFIX.search(name)]
        # Other programs have .index files too.
        own = [path for path in paths if SHARD_NAME.fullmatch(path) or is_readable_table(fs, path)]
        return self.find_among(fs, folder, own)

    def find_among(
        self, fs: ReadableFileSystem, pattern: str, matches: list[str]
    ) -> list[Location]:
        prefixes = {path[: end.start()] for path in matches if (end := V2_SUFFIX.search(path))}
        return [files.v2_at(one) for one in sorted(prefixes) if fs.is_file(files.index_path(one))]


V2 = V2Format()
