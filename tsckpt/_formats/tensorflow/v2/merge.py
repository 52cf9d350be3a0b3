"""Joins several writers' V2 data files into one checkpoint, by making one index for them all."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable

from tsckpt._core import dtypes
from tsckpt._core.errors import (
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
    Subject,
)
from tsckpt._core.metadata import encode_metadata
from tsckpt._core.names import decode_name
from tsckpt._core.slices import Extents, box_of, format_extents
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._formats.tensorflow.v2 import ranks
from tsckpt._formats.tensorflow.v2.index import Header, Index
from tsckpt._formats.writer import Validator, WriteOptions, WriteResult, check_shard_count
from tsckpt._kernels.encoding._index import Entry, Rows
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import folder_of
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._values import tree_spec_json
from tsckpt._values.tree_spec import Branch, Constant, TreeSpec, merge_trees


def merge(
    staging: Staging, prefix: str, results: Iterable[WriteResult], options: WriteOptions
) -> WriteResult:
    """Stage the results' data files, by hard links where possible, and combine their indexes."""
    merger = _Merger(staging.fs, prefix, options)
    for result in results:
        merger.add(result)
    return merger.finish(staging)


def tensor_names(results: Iterable[WriteResult]) -> set[str]:
    return {name for result in results for name in _names_in(result.index.entries())}


class MergeInput:
    """A committed checkpoint that is to be merged into another, and then removed."""

    def __init__(self, fs: FileSystem, prefix: str) -> None:
        self._fs, self._index = fs, SourceFile(fs, files.index_path(prefix))
        header, rows, _ = v2_index.read_index(self._index)
        if ranks.has_differences(header):
            raise InvalidArgumentError(
                "the ranks that saved it had different values, and a merge would keep only one "
                "rank's; to keep just those, convert it first",
                path=prefix,
            )
        self._index.close()
        shards = files.shard_paths(files.data_base(prefix), header.shard_count)
        self.result = WriteResult(tuple(shards), Index(header._replace(ranks=b""), rows, prefix))

    def require_unchanged(self) -> None:
        _require_unchanged(self._index)

    def remove(self, with_folder: bool) -> None:
        """Remove its files. The merge is done by now, so whatever cannot be removed is left."""
        with contextlib.suppress(OSError):
            if self._index.is_unchanged():  # or else it is the destination, under some name
                shards = SourceFile.many(self._fs, list(self.result.files), hold=False)
                for file in self._index, *(shard for shard in shards if shard.exists):
                    self._fs.remove(file.path)
                if with_folder and (folder := folder_of(self._index.path)) != os.getcwd():
                    self._fs.remove_folder(folder)


class _Merger:
    def __init__(self, fs: FileSystem, prefix: str, options: WriteOptions) -> None:
        self._fs, self._prefix, self._options = fs, prefix, options
        self._headers: list[Header] = []
        # Numbered as entries first refer to them, so that a file of mere replicas is dropped.
        self._shards: dict[SourceFile, int] = {}
        self._entries: dict[bytes, Entry] = {}
        self._slices: dict[bytes, dict[Extents, None]] = defaultdict(dict)  # ordered sets
        self._validator = Validator()

    def add(self, result: WriteResult) -> None:
        index: Index = result.index
        header, path = index.header, index.origin or self._prefix
        self._headers.append(header)
        first = self._headers[0]
        if (header.is_big_endian, header.version) != (first.is_big_endian, first.version):
            reason = "its endianness or version differs from the others'"
            raise InvalidArgumentError(reason, path=path)
        shards, entries = SourceFile.many(self._fs, list(result.files), hold=False), index.entries()
        slice_subjects = {
            slice_key(key, extents): Subject(f"slice {format_extents(extents)}", decode_name(key))
            for key, entry in entries.items()
            for extents in entry.slices
        }
        for key, entry in entries.items():
            subject = slice_subjects.get(key) or Subject(tensor=decode_name(key))
            if not 0 <= entry.shard < len(shards):
                fault = f"is in shard {entry.shard} of {len(shards)}"
                raise subject.error(DataLossError, path, fault)
            shards[entry.shard].require(entry.offset, entry.size, subject)
            try:
                self._add_entry(key, entry, shards[entry.shard])
            except InvalidArgumentError as error:
                wording = "cannot merge {subject}: {reason}"
                raise subject.error(InvalidArgumentError, path, error.reason, wording) from None

    def _add_entry(self, key: bytes, entry: Entry, shard: SourceFile) -> None:
        first, may_repeat = self._entries.get(key), self._options.merge_replicas
        if may_repeat and first and not first.slices and not entry.slices:
            return _require_same(first, entry)
        if not entry.slices:
            self._validator.add_whole(key)
        for extents in entry.slices:
            box = box_of(extents, entry.shape)
            self._validator.add_slice(key, entry.dtype, entry.shape, box, may_repeat)
            self._slices[key][extents] = None
        if key not in self._entries:
            entry.shard = self._shards.setdefault(shard, len(self._shards))
            self._entries[key] = entry

    def finish(self, staging: Staging) -> WriteResult:
        self._validator.check_coverage(self._prefix, self._options.allow_gaps)
        check_shard_count(len(self._shards))
        for key, slices in self._slices.items():
            self._entries[key].slices = tuple(slices)
        staging.inherit_permissions(lambda fs: files.paths_at(fs, self._prefix))
        staged = [staging.adopt(shard.path) for shard in self._shards] or [staging.create_with(b"")]
        for shard in self._shards:
            _require_unchanged(shard)
        rows = Rows()
        for key, entry in self._entries.items():
            rows.add(key, entry)
        metadata = [encode_metadata(self._options.metadata), *(h.metadata for h in self._headers)]
        header = next(iter(self._headers), Header(1))._replace(
            tree_spec=self._merged_tree_spec(), metadata=next(filter(None, metadata), b"")
        )
        return WriteResult(tuple(staged), Index(header, rows))

    def _merged_tree_spec(self) -> bytes:
        distinct = {header.tree_spec: header for header in self._headers if header.tree_spec}
        if len(distinct) < 2:
            return next(iter(distinct), b"")
        names, root = _names_in(self._entries), Branch()
        for number, header in enumerate(distinct.values()):
            other = v2_index.decode_tree_spec(header, names, self._prefix)
            assert other is not None
            root = merge_trees(root, other, None, self._refuse_other_constant) if number else other
        return tree_spec_json.encode(root)

    def _refuse_other_constant(self, path: str, first: TreeSpec, other: TreeSpec) -> None:
        """Raise if two tree specs differ in a constant.

        Other differences do no harm: tensors have been compared already, and a reader finds those
        that the tree spec lacks.
        """
        if isinstance(first, Constant) or isinstance(other, Constant):
            raise InvalidArgumentError(
                f"cannot merge {path!r}: two parts hold different values for it", path=self._prefix
            )


def _names_in(entries: dict[bytes, Entry]) -> set[str]:
    """Return the keys that are tensors' names, and not those of slices."""
    slices = {slice_key(key, extents) for key, one in entries.items() for extents in one.slices}
    return set(map(decode_name, entries.keys() - slices))


def _require_unchanged(file: SourceFile) -> None:
    if not file.is_unchanged():
        raise CheckpointNotFoundError("it was replaced during the merge", path=file.path)


def _require_same(first: Entry, other: Entry) -> None:
    """Raise unless two entries hold the same values, going by checksums so that no data is read."""
    kinds = [f"{dtypes.name_of(entry.dtype)} {entry.shape}" for entry in (first, other)]
    if kinds[0] != kinds[1]:
        raise InvalidArgumentError(f"it is {kinds[0]} in one part and {kinds[1]} in another")
    if len({(entry.size, entry.masked_crc, entry.other_fields) for entry in (first, other)}) > 1:
        raise InvalidArgumentError("two parts hold different values for it")
