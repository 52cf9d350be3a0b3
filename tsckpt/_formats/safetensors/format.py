"""safetensors: one file, or shards that a JSON file lists or a pattern matches."""

from typing import Any

from tsckpt._formats.base import ONE_FILE, Format, Location
from tsckpt._formats.catalog import Catalog
from tsckpt._formats.sink import Sink, WriteOptions
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import Source
from tsckpt._storage.staging.base import Staging
from tsckpt._transfer.workers import Meter

_SHARD_LIST_ENDING = ".safetensors.index.json"
_LISTED = ONE_FILE - 1  # a list of shards goes before the shards themselves


class SafetensorsFormat(Format):
    """Its catalog and sink are imported on use, since json is slow to import."""

    name = "safetensors"
    ending = ".safetensors"
    can_write = True

    def open(self, fs: FileSystem, location: Location, verify: bool) -> Catalog:
        from tsckpt._formats.safetensors.catalog import SafetensorsCatalog, listed_shards

        paths = location.files
        if paths[0].endswith(_SHARD_LIST_ENDING):
            paths = listed_shards(Source(fs, paths[0]))
        return SafetensorsCatalog(fs, location.prefix, paths, verify)

    def new_sink(self, staging: Staging, prefix: str, options: WriteOptions, meter: Meter) -> Sink:
        from tsckpt._formats.safetensors.sink import SafetensorsSink

        return SafetensorsSink(staging, prefix, options, meter)

    def holds_metadata(self, value: Any) -> bool:
        return isinstance(value, str)

    def recognise(self, fs: FileSystem, path: str) -> Location | None:
        if path.endswith(_SHARD_LIST_ENDING) and fs.is_file(path):
            return Location(self.name, path, (path,), _LISTED)
        return super().recognise(fs, path)

    def find_among(self, fs: FileSystem, pattern: str, matches: list[str]) -> list[Location]:
        if lists := [path for path in matches if path.endswith(_SHARD_LIST_ENDING)]:
            return [Location(self.name, path, (path,), _LISTED) for path in lists]
        shards = tuple(filter(self.has_ending, matches))
        return [Location(self.name, pattern, shards, ONE_FILE)] if shards else []
