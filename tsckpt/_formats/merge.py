"""Joins V2 checkpoints into one by writing a new index. The data files only gain new names."""

import contextlib
import itertools
import os
from collections import defaultdict

from tsckpt._entry import Entry
from tsckpt._formats import commit, files, v2_index
from tsckpt._formats.keys import decode_name
from tsckpt._formats.ledger import Ledger
from tsckpt._formats.sink import check_shard_count
from tsckpt._formats.table import Table
from tsckpt._slices import Extents, box_of
from tsckpt._storage.local import FileSystem
from tsckpt._storage.source import Source
from tsckpt._storage.staging import Staging
from tsckpt.errors import CheckpointNotFoundError, DataLossError, InvalidArgumentError


class Merger:
    def __init__(self, fs: FileSystem) -> None:
        self._fs = fs
        self._header: v2_index.Header | None = None
        self._inputs: dict[str, list[Source]] = {}  # each prefix's index, then its shards
        self._shards: dict[Source, int] = {}  # numbered as entries first refer to them
        self._entries: dict[bytes, Entry] = {}
        self._slices: dict[bytes, list[Extents]] = defaultdict(list)
        self._ledger = Ledger()

    def add(self, prefix: str) -> None:
        table = Table(Source(self._fs, files.index_path(prefix)))
        header = v2_index.read_header(table)
        self._header = self._header or header
        if header._replace(shard_count=self._header.shard_count) != self._header:
            raise InvalidArgumentError(
                f"{prefix}: its endianness or version differs from the others'"
            )
        paths = files.shard_paths(files.data_base(prefix), header.shard_count)
        shards = [Source(self._fs, path, hold=False) for path in paths]
        blocks = (zip(*block, strict=True) for block in v2_index.read_entries(table))
        for key, entry in itertools.chain.from_iterable(blocks):
            subject = f"tensor {decode_name(key)!r}"
            if not 0 <= entry.shard < len(shards):
                raise DataLossError(
                    f"{prefix}: {subject} is in shard {entry.shard} of {len(shards)}"
                )
            shard = shards[entry.shard]
            shard.require(entry.offset, entry.size, subject)
            try:
                self._add_entry(key, entry, shard)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{prefix}: cannot merge {subject}: {error}") from None
        table.source.close()
        self._inputs[prefix] = [table.source, *shards]

    def _add_entry(self, key: bytes, entry: Entry, shard: Source) -> None:
        if not entry.slices:
            self._ledger.record_whole(key)
        for extents in entry.slices:
            self._ledger.record_slice(key, entry.dtype, entry.shape, box_of(extents, entry.shape))
            self._slices[key].append(extents)
        if key not in self._entries:
            entry.shard = self._shards.setdefault(shard, len(self._shards))
            self._entries[key] = entry

    def commit(self, staging: Staging, prefix: str) -> None:
        assert self._header is not None
        self._ledger.check(prefix, allow_gaps=True)
        check_shard_count(len(self._shards))
        for key, slices in self._slices.items():
            self._entries[key].slices = tuple(slices)
        shards = [staging.adopt(shard.path) for shard in self._shards]
        for source in (source for sources in self._inputs.values() for source in sources):
            if not source.is_in_place():
                raise CheckpointNotFoundError(f"{source.path}: it was replaced during the merge")
        shards = shards or [staging.create_empty()]
        entries = {key: entry.encode() for key, entry in self._entries.items()}
        commit.publish_v2(staging, prefix, shards, self._header, entries, replace_v1=False)

    def remove_inputs(self, remove_folders: bool) -> None:
        """The merge is done by now, so whatever cannot be removed is left."""
        for prefix, sources in self._inputs.items():
            with contextlib.suppress(OSError):
                if sources[0].is_in_place():  # else this is the destination, under any name
                    for source in sources:
                        self._fs.remove(source.path)
                    if remove_folders and (folder := os.path.dirname(prefix)):
                        self._fs.remove_folder(folder)
