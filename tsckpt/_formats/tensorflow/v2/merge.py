"""Joins V2 checkpoints into one by writing a new index. The data files only gain new names."""

import contextlib
import itertools
import os
from collections import defaultdict
from typing import NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.errors import (
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
    Subject,
)
from tsckpt._core.metadata import Metadata, encode_metadata
from tsckpt._core.names import decode_name
from tsckpt._core.slices import Extents, box_of, format_extents
from tsckpt._formats.ledger import Ledger
from tsckpt._formats.shards import check_shard_count
from tsckpt._formats.tensorflow import commit, files
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.table import Table
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._kernels.encoding._index import Entry, Rows
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import folder_of
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Changes, Staging
from tsckpt._values import tree_spec_json
from tsckpt._values.tree_spec import Branch, Constant, TreeSpec, merged


class MergeOptions(NamedTuple):
    """The defaults are what TensorFlow's op does."""

    allow_gaps: bool = True
    allow_repeats: bool = False  # of a tensor or slice with the same values, which is kept once
    replace_other_formats: bool = False
    name_inputs: bool = True  # in an error about a conflict; or else it names the destination


class Merger:
    """Gathers the entries of its inputs, and commits them as one checkpoint."""

    def __init__(self, fs: FileSystem, destination: str, options: MergeOptions) -> None:
        self._fs, self._destination, self._options = fs, destination, options
        self._headers: list[v2_index.Header] = []
        self._inputs: dict[str, list[SourceFile]] = {}  # each prefix's index, then its shards
        self._shards: dict[SourceFile, int] = {}  # numbered as entries first refer to them
        self._entries: dict[bytes, Entry] = {}
        self._slices: dict[bytes, dict[Extents, None]] = defaultdict(dict)  # ordered sets
        self._ledger = Ledger()

    def add(self, prefix: str) -> None:
        table = Table(SourceFile(self._fs, files.index_path(prefix)))
        header = v2_index.read_header(table)
        self._headers.append(header)
        first = self._headers[0]
        if (header.is_big_endian, header.version) != (first.is_big_endian, first.version):
            raise InvalidArgumentError(
                "its endianness or version differs from the others'", path=prefix
            )
        paths = files.shard_paths(files.data_base(prefix), header.shard_count)
        shards = SourceFile.many(self._fs, paths, hold=False)
        blocks = (zip(*block, strict=True) for block in v2_index.read_entries(table))
        entries = dict(itertools.chain.from_iterable(blocks))
        slice_subjects = {
            slice_key(key, extents): Subject(f"slice {format_extents(extents)}", decode_name(key))
            for key, entry in entries.items()
            for extents in entry.slices
        }
        for key, entry in entries.items():
            subject = slice_subjects.get(key) or Subject(tensor=decode_name(key))
            if not 0 <= entry.shard < len(shards):
                fault = f"is in shard {entry.shard} of {len(shards)}"
                raise subject.error(DataLossError, prefix, fault)
            shard = shards[entry.shard]
            shard.require(entry.offset, entry.size, subject)
            try:
                self._add_entry(key, entry, shard)
            except InvalidArgumentError as error:
                path = prefix if self._options.name_inputs else self._destination
                wording = "cannot merge {subject}: {reason}"
                raise subject.error(InvalidArgumentError, path, error.reason, wording) from None
        table.source.close()
        self._inputs[prefix] = [table.source, *(shard for shard in shards if shard.exists)]

    def _add_entry(self, key: bytes, entry: Entry, shard: SourceFile) -> None:
        first, allow_repeats = self._entries.get(key), self._options.allow_repeats
        if allow_repeats and first and not first.slices and not entry.slices:
            return _require_same(first, entry)
        if not entry.slices:
            self._ledger.record_whole(key)
        for extents in entry.slices:
            box = box_of(extents, entry.shape)
            self._ledger.record_slice(key, entry.dtype, entry.shape, box, allow_repeats)
            self._slices[key][extents] = None
        if key not in self._entries:
            entry.shard = self._shards.setdefault(shard, len(self._shards))
            self._entries[key] = entry

    @property
    def names(self) -> list[str]:
        """Of the tensors so far."""
        slice_keys = {slice_key(key, at) for key, slices in self._slices.items() for at in slices}
        return [decode_name(key) for key in self._entries if key not in slice_keys]

    def stage(self, staging: Staging, metadata: Metadata | None = None) -> Changes:
        """Gives the changes that publish the result. By default it has the first's metadata."""
        self._ledger.check(self._destination, self._options.allow_gaps)
        check_shard_count(len(self._shards))
        for key, slices in self._slices.items():
            self._entries[key].slices = tuple(slices)
        staging.inherit_access(lambda fs: files.paths_at(fs, self._destination))
        shards = [staging.adopt(shard.path) for shard in self._shards]
        for source in (source for sources in self._inputs.values() for source in sources):
            if not source.is_in_place():
                raise CheckpointNotFoundError("it was replaced during the merge", path=source.path)
        shards = shards or [staging.create_with(b"")]
        rows = Rows()
        for key, entry in self._entries.items():
            rows.add(key, entry)
        stated = [encode_metadata(metadata), *(one.metadata for one in self._headers)]
        header = next(iter(self._headers), v2_index.Header(1))._replace(
            tree_spec=self._tree_spec(), metadata=next(filter(None, stated), b"")
        )
        replace_v1 = self._options.replace_other_formats
        return commit.publishing_v2(staging, self._destination, shards, header, rows, replace_v1)

    def _tree_spec(self) -> bytes:
        distinct = {header.tree_spec: header for header in self._headers if header.tree_spec}
        if len(distinct) < 2:
            return next(iter(distinct), b"")
        names, root = set(self.names), Branch()
        for number, header in enumerate(distinct.values()):
            other = v2_index.decode_tree_spec(header, names, self._destination)
            assert other is not None
            root = merged(root, other, None, self._refuse_other_constant) if number else other
        return tree_spec_json.encode(root)

    def _refuse_other_constant(self, path: str, first: TreeSpec, other: TreeSpec) -> None:
        """Tensors have been compared already, and a reader finds those that the structure lacks."""
        if isinstance(first, Constant) or isinstance(other, Constant):
            raise InvalidArgumentError(
                f"cannot merge {path!r}: two parts hold different values for it",
                path=self._destination,
            )

    def remove_inputs(self, remove_folders: bool) -> None:
        """The merge is done by now, so whatever cannot be removed is left."""
        for prefix, sources in self._inputs.items():
            with contextlib.suppress(OSError):
                if sources[0].is_in_place():  # else this is the destination, under any name
                    for source in sources:
                        self._fs.remove(source.path)
                    folder = folder_of(prefix)
                    if remove_folders and folder != os.getcwd():
                        self._fs.remove_folder(folder)


def _require_same(first: Entry, other: Entry) -> None:
    """Goes by the checksums, so that no data is read."""
    kinds = [f"{dtypes.name_of(entry.dtype)} {entry.shape}" for entry in (first, other)]
    if kinds[0] != kinds[1]:
        raise InvalidArgumentError(f"it is {kinds[0]} in one part and {kinds[1]} in another")
    if len({(entry.size, entry.masked_crc, entry.other_fields) for entry in (first, other)}) > 1:
        raise InvalidArgumentError("two parts hold different values for it")
