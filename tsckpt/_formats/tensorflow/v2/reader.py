"""Reads a V2 checkpoint: an index, and the data files that it points into."""

import bisect
import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tsckpt._core.boxes import volume
from tsckpt._core.dtypes import NUMBERS, STRING, VARIANT, DType
from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    InvalidArgumentError,
    Subject,
    add_hint,
)
from tsckpt._core.metadata import Metadata, decode_metadata
from tsckpt._core.names import decode_name, decode_names
from tsckpt._core.slices import Box, Extents, shape_of
from tsckpt._formats.planning import RawPayload
from tsckpt._formats.reader import Location, ReadOptions
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.reader import TensorflowReader
from tsckpt._formats.tensorflow.table import Table
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._formats.tensorflow.v2.ranks import Record, SavedRanks
from tsckpt._formats.tensorflow.v2.strings import StringPayload
from tsckpt._formats.tensorflow.v2.variants import VariantPayload
from tsckpt._kernels.encoding import _crc32c, _scalars
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import LazySourceFile, SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload
from tsckpt._transfer.workers import ProgressTracker
from tsckpt._values import rank_trees, tree_spec_json
from tsckpt._values.object_graph import GRAPH_KEY
from tsckpt._values.saved import RankView
from tsckpt._values.tree_spec import Branch, merge_trees, tensors_in

_START = operator.attrgetter("shard", "offset")
_SLICES = operator.attrgetter("slices")
_MIN_SCALAR_BATCH = 64  # fewer adjacent scalars are left to the engine, which reads in parallel
_MAX_GAP_BYTES = 4096
_READ_BYTES = 16 << 20


class V2Reader(TensorflowReader):
    """Holds the whole index in memory."""

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        super().__init__(fs, location, options)
        index = Table(*SourceFile.many(fs, [files.index_path(self.prefix)]))
        self.header = v2_index.read_header(index)
        paths = files.shard_paths(files.data_base(self.prefix), self.header.shard_count)
        self.shards: list[SourceFile] = (
            [LazySourceFile(fs, path, index.source) for path in paths]
            if options.opens_lazily
            else SourceFile.many(fs, paths)
        )
        self._tables, self.sources = [index], [index.source, *self.shards]
        self._own_names: Collection[str] = ()  # of the tensors that `select_rank` has replaced
        self._data_bytes = 0  # of the shards that were open when it was last needed

    def read_index(self) -> None:
        self.entries = {}
        self._slice_entries: dict[bytes, Entry] = {}
        for keys, entries in v2_index.read_entries(self._tables[0]):
            split = bisect.bisect_left(keys, b"\x01")
            self._slice_entries.update(zip(keys[:split], entries[:split], strict=True))
            self.entries.update(zip(decode_names(keys[split:]), entries[split:], strict=True))
        odd_names = self._zero_prefixed_names()
        self._set_entries(odd_names | self.entries if odd_names else self.entries)

    def _set_entries(self, entries: dict[str, Entry]) -> None:
        self.entries, self._layouts, self._payloads = entries, {}, {}
        if not self.header.is_big_endian:
            self._use_entry_planner(self.shards, has_crcs=True)

    def _zero_prefixed_names(self) -> dict[str, Entry]:
        """Return the tensors whose names begin with a zero byte, as slice keys do.

        Such a key belongs to a slice only if some tensor lists that slice.
        """
        count = len(self._slice_entries)
        if not count or count == sum(map(len, map(_SLICES, self.entries.values()))):
            return {}
        names = {decode_name(key): entry for key, entry in self._slice_entries.items()}
        for name, entry in [*names.items(), *self.entries.items()]:
            for extents in entry.slices:
                names.pop(decode_name(_slice_key(name, extents)), None)
        return names

    @property
    def found_all_files(self) -> bool:
        return True  # the index names its shards, so a missing one is damage

    def read_metadata(self) -> Metadata:
        try:
            return decode_metadata(self.header.metadata)
        except ValueError as error:
            path = self.sources[0].path
            raise DataLossError(f"its metadata is malformed: {error}", path=path) from None

    def read_tree_spec(self) -> Branch | None:
        return v2_index.decode_tree_spec(self.header, self.entries, self.sources[0].path)

    @functools.cached_property
    def rank_view(self) -> RankView:
        with self._malformed_ranks_as_damage():
            saved = SavedRanks(self.header.ranks) if self.header.ranks else None
        if saved is None:
            return RankView()
        differing = frozenset(saved.differing)
        return RankView(saved.count, False, differing, differing, frozenset(saved.joined))

    def select_rank(self, rank: int, count: int) -> None:
        if self.rank_view.saved_by != count:
            return
        with self._malformed_ranks_as_damage():
            records = list(SavedRanks(self.header.ranks).records(rank))
            entries, own_tree, tree_of_all = self._entries_and_trees(records)
        for record in records:
            self._slice_entries |= record.slice_entries
        self._set_entries(entries)
        self._own_names = {name for record in records for name in record.entries}
        view = self.rank_view
        foreign = rank_trees.lacking(own_tree, view.differing) if own_tree else frozenset()
        self.rank_view = view._replace(
            is_own=True, foreign=foreign, own_tree=own_tree, tree_of_all=tree_of_all
        )

    def _gap_error(self, name: str, gap: Box) -> CheckpointError:
        error = super()._gap_error(name, gap)
        if name in self._own_names:
            cause = "the ranks' replicas of its slices differed, and this rank has only its own"
            add_hint(
                error, f"{cause}; restore it in the layout that it was saved in, or without group="
            )
        return error

    def _entries_and_trees(
        self, records: list[Record]
    ) -> tuple[dict[str, Entry], Branch | None, Branch | None]:
        """Return the entries of the rank with those records, and the trees of its `RankView`."""
        entries = self.entries | {n: one for record in records for n, one in record.entries.items()}
        if not (edits := [edit for record in records for edit in record.edits]):
            return entries, None, None
        own = tree_spec_json.decode(rank_trees.edited(self.header.tree_spec, edits), entries)
        of_all = merge_trees(own, self.read_tree_spec() or Branch(), None, lambda *_: None)
        names = {GRAPH_KEY, *tensors_in(of_all)}  # not those of a container that it had otherwise
        return {name: entries[name] for name in sorted(names & entries.keys())}, own, of_all

    def _rank_problems(self) -> Iterator[CheckpointError]:
        """Verify the values that only some ranks had, and yield their errors."""
        with self._malformed_ranks_as_damage():
            records = list(SavedRanks(self.header.ranks).records()) if self.header.ranks else []
            by_rank = defaultdict(list)
            for record in records:
                for rank in record.ranks:
                    by_rank[rank].append(record)
            for own in by_rank.values():
                self._entries_and_trees(own)
        for record in records:
            reader = object.__new__(type(self))  # `copy.copy` would open the files again
            vars(reader).update(vars(self))
            reader._slice_entries = record.slice_entries
            reader._set_entries(record.entries)
            for errors in reader.find_problems(record.entries, ProgressTracker()).values():
                # A rank's own version has only its own slices, so a gap is no damage.
                for error in (one for one in errors if not isinstance(one, InvalidArgumentError)):
                    add_hint(error, f"that is the copy of rank {min(record.ranks, default=0)}")
                    yield error

    @contextlib.contextmanager
    def _malformed_ranks_as_damage(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except ValueError as error:
            reason = f"its record of the ranks is malformed: {error}"
            raise DataLossError(reason, path=self.sources[0].path) from None

    def read_scalars(self, names: list[str]) -> list[Any]:
        if self.header.is_big_endian:
            return super().read_scalars(names)
        return _read_scalars(list(map(self.entries.__getitem__, names)), self.shards)

    def ties(self) -> dict[str, str]:
        if len(set(map(_START, self.entries.values()))) == len(self.entries):
            return {}
        # Comparing all slices takes long, so it is done only where the first ones are the same.
        candidates = defaultdict(list)
        for name, entry in self.entries.items():
            if entry.dtype in NUMBERS and 0 not in entry.shape:
                key = _slice_key(name, entry.slices[0]) if entry.slices else b""
                candidates[_START(self._slice_entries.get(key, entry))].append(name)
        first_names: dict[tuple[Any, ...], str] = {}
        found = {
            name: first_names.setdefault(self._storage_key(name), name)
            for names in candidates.values()
            for name in (names if len(names) > 1 else ())
        }
        return {name: found[name] for name in self.entries if found.get(name, name) != name}

    def _storage_key(self, name: str) -> tuple[Any, ...]:
        """Return a key that is equal for tensors that are stored in the same bytes."""
        return tuple(one.encode() if one else name for one in self._all_entries(name))

    def _all_entries(self, name: str) -> list[Entry | None]:
        """Return a tensor's entry, and then that of each slice, or None where it is missing."""
        entry = self.entries[name]
        return [entry, *(self._slice_entries.get(_slice_key(name, one)) for one in entry.slices)]

    def index_problems(self) -> Iterator[CheckpointError]:
        yield from super().index_problems()
        for read in self.read_metadata, self.read_tree_spec:
            try:
                read()
            except DataLossError as error:
                yield error
        try:
            yield from self._rank_problems()
        except DataLossError as error:
            yield error

    def _check_table(self, table: Table) -> None:
        for _ in table.blocks():
            pass

    def stored_bytes(self, name: str) -> int:
        return sum(entry.size for entry in self._all_entries(name) if entry)

    def file_of(self, name: str, number: int) -> str:
        return self.shards[self._stored_entry(name, number).shard].path

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        subject, entry = self.subject(name, number), self._stored_entry(name, number)
        if (entry.dtype, entry.shape) != (dtype.code, shape_of(box)):
            raise self._bad_entry(subject, "has a slice whose entry gives another dtype or shape")
        if dtype.kind != "O" and entry.size != volume(box) * dtype.itemsize:
            raise self._bad_entry(subject, f"has {entry.size} bytes for the shape {shape_of(box)}")
        if dtype.kind == "O" and entry.size < volume(box):
            raise self._bad_entry(subject, f"has too few bytes for the shape {shape_of(box)}")
        crc = _crc32c.unmask(entry.masked_crc)
        byte_range = ByteRange(self.shards[entry.shard], entry.offset, entry.size, crc, subject)
        if dtype is STRING:
            return StringPayload(byte_range, volume(box), self.header.is_big_endian)
        if dtype is VARIANT:
            if self.header.is_big_endian:
                raise self._unreadable(name, "variants have no big-endian form")
            return VariantPayload(byte_range, volume(box))
        if entry.other_fields and (chunks := v2_index.decode_chunk_crcs(entry)):
            byte_range.adopt_chunk_crcs(chunks)
        return RawPayload(byte_range, dtype.swap_unit if self.header.is_big_endian else 1)

    def entry_of_payload(self, name: bytes, extents: Extents | None) -> Entry | None:
        """Return the unchecked entry that points at a tensor's or a slice's bytes, if any does."""
        if extents is not None:
            return self._slice_entries.get(slice_key(name, extents))
        entry = self.entries.get(decode_name(name))
        return entry if entry and not entry.slices else None

    def _stored_entry(self, name: str, number: int) -> Entry:
        """Return the entry that points at the bytes of slice `number`. Raise if it is invalid."""
        entry = self.entries[name]
        if entry.slices:
            key = _slice_key(name, entry.slices[number])
            if key not in self._slice_entries:
                raise self._bad_entry(self.subject(name, number), "lists a slice that has no entry")
            entry = self._slice_entries[key]
        if not 0 <= entry.shard < len(self.shards):
            fault = f"is in shard {entry.shard} of {len(self.shards)}"
            raise self._bad_entry(self.subject(name, number), fault)
        return entry

    def _can_hold(self, count: int, dtype: DType) -> bool:
        size = count * (1 if dtype.kind == "O" else dtype.itemsize)
        if size > self._data_bytes:
            self._data_bytes = sum(shard.size for shard in self.shards if shard.is_open)
        return size <= self._data_bytes

    def _bad_entry(self, subject: Subject, fault: str) -> DataLossError:
        return subject.error(DataLossError, self.sources[0].path, fault)


def _slice_key(name: str, extents: Extents) -> bytes:
    return slice_key(name.encode("utf-8", "surrogateescape"), extents)


def _read_scalars(entries: list[Entry], shards: list[SourceFile]) -> list[Any]:
    """Decode many adjacent scalar tensors straight into Python values, with no array for each.

    A value is None where the ordinary path has to read it, or to raise its error.
    """
    values: list[Any] = [None] * len(entries)
    ranges = _scalars.locate_scalars(entries)
    order = np.lexsort((ranges[:, 1], ranges[:, 0]))
    shard, start, end = ranges[order].T
    is_apart = (start[1:] - end[:-1] > _MAX_GAP_BYTES) | (np.diff(start // _READ_BYTES) != 0)
    breaks = np.flatnonzero(is_apart | (np.diff(shard) != 0)) + 1
    for first, stop in itertools.pairwise([0, *breaks.tolist(), len(entries)]):
        if stop - first >= _MIN_SCALAR_BATCH and 0 <= shard[first] < len(shards):
            source, low, high = shards[shard[first]], int(start[first]), int(end[first:stop].max())
            if source.exists and high <= source.size:
                data = source.read(low, high - low, Subject("its plain values"))
                _scalars.decode(data, low, entries, order[first:stop].tolist(), values)
    return values
