"""safetensors: one file, or a set of shards."""

from typing import Any

from tsckpt._core.sniff import is_safetensors
from tsckpt._core.text import is_unicode
from tsckpt._formats.base import ONE_FILE
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.safetensors.header import OWN_KEY
from tsckpt._formats.shard_sets import commit
from tsckpt._formats.shard_sets.format import ShardSetFormat
from tsckpt._formats.writer import FormatWriter, Manifest, WriteOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker


class SafetensorsFormat(ShardSetFormat):
    """Safetensors, with the tree spec and any metadata stored as text in the header."""

    name = "safetensors"
    suffix = ".safetensors"
    usual_name = "model.safetensors"
    index_precedence = ONE_FILE - 1
    holds_tree_spec = True
    holds_all_constants = True
    holds_strings = False
    is_for_publishing = True
    can_write = True
    can_shard = True

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        from tsckpt._formats.safetensors.reader import SafetensorsReader

        return SafetensorsReader(fs, location, options)

    def new_writer(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> FormatWriter:
        from tsckpt._formats.safetensors.writer import SafetensorsWriter

        return SafetensorsWriter(staging, prefix, options, tracker)

    def plan_commit(
        self, staging: Staging, prefix: str, manifest: Manifest, options: WriteOptions
    ) -> list[Operation]:
        if len(manifest.files) == 1:
            return commit.plan_single_file(staging.listing, prefix, manifest.files[0])
        return commit.plan_set(staging.listing, prefix, manifest.files, manifest.index.encode)

    def holds_metadata(self, key: str, value: Any) -> bool:
        return key != OWN_KEY and is_unicode(key)

    def has_content(self, source: SourceFile, head: bytes) -> bool:
        return is_safetensors(head)
