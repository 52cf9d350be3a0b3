"""Writes V2 data files, with the payloads in the order in which they come, unless grouped."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tsckpt._core.dtypes import E8M0, STRING, VARIANT, DType
from tsckpt._core.errors import InvalidArgumentError, UnimplementedError
from tsckpt._core.metadata import encode_metadata
from tsckpt._core.slices import Extents
from tsckpt._formats.tensorflow import commit, files
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._formats.tensorflow.v2.strings import write_strings
from tsckpt._formats.tensorflow.v2.variants import write_variants
from tsckpt._formats.writer import (
    FormatWriter,
    ItemGroup,
    WriteOptions,
    WriteResult,
    check_shard_count,
    split,
)
from tsckpt._kernels.encoding import _crc32c
from tsckpt._kernels.encoding._index import Entry, Rows, decode_entries
from tsckpt._kernels.encoding._item import WriteItem, pack
from tsckpt._storage.staging.base import Staging, UploadTarget
from tsckpt._transfer.output import Checksums, Output, raw_stream
from tsckpt._transfer.workers import SMALL_BYTES, ProgressTracker
from tsckpt._values import tree_spec_json
from tsckpt._values.arrays import lengths_of
from tsckpt._values.tree_spec import Branch

_MAX_RANK_TENSORFLOW_JOINS = 8


class V2Writer(FormatWriter):
    """Appends each payload to the last shard, and collects the entries for the index."""

    def __init__(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> None:
        super().__init__(staging, prefix, options, tracker)
        staging.inherit_permissions(lambda fs: files.paths_at(fs, prefix))
        self._max_shard_bytes = options.max_shard_bytes
        self._output: Output | None = None
        self._shards: list[str] = []  # the staged files
        self._rows = Rows()
        self._awaiting_crcs: list[tuple[bytes, Entry, Checksums]] = []
        self._keys_from_zero: set[bytes] = set()
        self._sliced: dict[bytes, Entry] = {}
        self._slices: dict[bytes, list[Extents]] = defaultdict(list)
        self._ties: dict[bytes, bytes] = {}
        # Borrowed arrays are deferred until all have been seen, in two cases: to group them, and to
        # upload shards to their final names, which include the number of shards.
        is_grouped = options.group_items is not None
        self._shard_count = None if is_grouped or self._max_shard_bytes else 1
        self._defers = is_grouped or (self._shard_count is None and staging.may_upload_early)
        self._deferred: list[WriteItem] = []

    def max_unprepared_bytes(self, dtype: DType) -> int:
        return -1 if dtype is E8M0 else self._max_shard_bytes or SMALL_BYTES

    def prepare(self, item: WriteItem) -> list[WriteItem]:
        if not item.name:
            raise InvalidArgumentError("V2 needs a name that is not empty")
        if item.dtype is E8M0:
            raise UnimplementedError(f"V2 cannot hold {E8M0.name}, which TensorFlow lacks")
        if item.extents is not None and item.array.shape == item.shape:
            item = item.with_array(None, item.array)
        if self._max_shard_bytes is None or not _tensorflow_can_join(item):
            return [item]
        check_shard_count(item.array.nbytes // max(self._max_shard_bytes, item.dtype.itemsize))
        return list(split(item, lambda part: part.array.nbytes, self._max_shard_bytes))

    def tie(self, name: bytes, first: bytes, nbytes: int) -> bool:
        if not name or name.startswith(b"\0"):  # `prepare` and `_reserve_key` must check such names
            return False
        self._ties[name] = first
        self._tracker.advance(nbytes)
        return True

    def write(self, items: Iterator[WriteItem]) -> None:
        super().write(itertools.filterfalse(self._try_defer, items) if self._defers else items)

    def count_files(self, items: Iterable[WriteItem]) -> int:
        if self._shard_count:
            return self._shard_count
        count = self._files_for(itertools.filterfalse(self._try_defer, items))
        return max(count + sum(self._files_for(group.items) for group in self._take_deferred()), 1)

    def _files_for(self, items: Iterable[WriteItem]) -> int:
        count = size = 0
        for item in items:
            if (padding := self._padding_to_fit(item, size)) is None or not count:
                count, size = count + 1, 0
            size += (padding or 0) + _size(item)
        return count

    def _try_defer(self, item: WriteItem) -> bool:
        if is_deferred := self._defers and item.is_borrowed:
            self._deferred.append(item)
        return is_deferred

    def _take_deferred(self) -> list[ItemGroup]:
        items, self._deferred, group_items = self._deferred, [], self._options.group_items
        if not items:
            return []
        return group_items(items) if group_items else [ItemGroup(items)]

    def _write_deferred(self) -> None:
        """Write the deferred items. If no others have come, count the shards first."""
        groups = self._take_deferred()
        counts = [self._files_for(group.items) for group in groups]
        if groups and not self._shards:
            self._shard_count = sum(counts)
        # A file is reused only if writing its items instead would take exactly its place.
        reusable = {
            i: group.file for i, group in enumerate(groups) if group.file and counts[i] == 1
        }
        paths = self._reuse_files(list(reusable.values())) if reusable else []
        reused = dict(zip(reusable, paths, strict=False))
        for position, path in reused.items():
            self._add_reused(groups[position], path)
        for position, group in enumerate(groups):
            if position not in reused:
                self._new_shard()
                super().write(iter(group.items))

    def _add_reused(self, group: ItemGroup, path: str) -> None:
        """Add an existing file as a shard, with the entries of the items that it holds."""
        check_shard_count(len(self._shards) + 1)
        for item, entry in zip(group.items, group.entries, strict=True):
            entry.shard = len(self._shards)
            self._rows.add(self._add_key(item), entry)
            self._tracker.advance(entry.size)
        self._shards.append(path)

    def _write_batch(self, items: Iterator[WriteItem]) -> WriteItem | None:
        if (output := self._output) is None:
            return next(items, None)
        room, shard = output.room(), len(self._shards) - 1
        if self._max_shard_bytes is not None:
            room = room[: max(self._max_shard_bytes - output.size, 0)]
        used, item = pack(items, SMALL_BYTES - 1, room, shard, output.size, self._rows)
        output.advance(used)
        self._tracker.advance(used)
        return item

    def _write_item(self, item: WriteItem) -> None:
        key, dtype, array = self._add_key(item), item.dtype, item.array
        output = self._shard_with_room(item)
        entry = Entry(dtype.code, array.shape, len(self._shards) - 1, output.size)
        if dtype.kind != "O" and array.nbytes >= SMALL_BYTES:
            output.queue(raw_stream(array, dtype), checksums := Checksums(array.nbytes))
            entry.size = array.nbytes
            self._awaiting_crcs.append((key, entry, checksums))
            if not item.is_borrowed:
                output.flush()
        else:
            entry.masked_crc = _crc32c.mask(self._write_now(output, item))
            entry.size = output.size - entry.offset
            self._rows.add(key, entry)

    def _add_key(self, item: WriteItem) -> bytes:
        """Return an item's key in the index, and if it is a slice, list it with its tensor."""
        name, extents = item.name, item.extents
        self._reserve_key(key := name if extents is None else slice_key(name, extents))
        if extents is not None:
            if name not in self._sliced:
                self._reserve_key(name)
                self._sliced[name] = Entry(item.dtype.code, item.shape)
            self._slices[name].append(extents)
        return key

    def _write_now(self, output: Output, item: WriteItem) -> int:
        """Write a payload without queueing it, and return its CRC."""
        if item.dtype is STRING:
            return write_strings(output, item.array)
        if item.dtype is VARIANT:
            self._tracker.advance(item.array.nbytes)
            return write_variants(output, [one.to_bytes() for one in item.array.reshape(-1)])
        return output.stream(raw_stream(item.array, item.dtype))

    def finish(self, tree_spec: Branch | None) -> WriteResult:
        self._write_deferred()
        if not self._shards:
            self._new_shard()
        if self._output:
            self._output.finish()
        for key, entry, checksums in self._awaiting_crcs:
            entry.masked_crc = _crc32c.mask(checksums.crc)
            if self._options.chunk_checksums:
                entry.other_fields = v2_index.encode_chunk_crcs(checksums.chunks)
            self._rows.add(key, entry)
        for name, entry in self._sliced.items():
            entry.slices = tuple(self._slices[name])
            self._rows.add(name, entry)
        self._add_ties()
        header = v2_index.Header(
            len(self._shards),
            tree_spec=tree_spec_json.encode(tree_spec) if tree_spec else b"",
            metadata=encode_metadata(metadata) if (metadata := self._options.metadata) else b"",
        )
        return WriteResult(tuple(self._shards), v2_index.Index(header, self._rows))

    def _add_ties(self) -> None:
        """Add entries for second names, which point at the same payloads as the first ones."""
        rows = dict(self._rows.in_key_order()) if self._ties else {}
        for name, first in self._ties.items():
            slices = self._slices.get(first, [])
            keys = {name: first} | {slice_key(name, at): slice_key(first, at) for at in slices}
            entries: list[Entry] = []
            decode_entries(tuple(rows[key] for key in keys.values()), entries)
            for key, entry in zip(keys, entries, strict=True):
                self._reserve_key(key)
                self._rows.add(key, entry)

    def _upload_targets(self) -> list[UploadTarget]:
        count = self._shard_count
        return commit.v2_upload_targets(self._staging.listing, self._prefix, count) if count else []

    def _reserve_key(self, key: bytes) -> None:
        """Raise if a key is in use. Names never repeat, but one can equal a slice's key."""
        if key.startswith(b"\0"):
            if key in self._keys_from_zero:
                raise InvalidArgumentError("its key in the index is taken already")
            self._keys_from_zero.add(key)

    def _shard_with_room(self, item: WriteItem) -> Output:
        """Return the output to append an item to, padded so that a large payload is aligned."""
        output = self._output
        if output is None or (padding := self._padding_to_fit(item, output.size)) is None:
            return self._new_shard()
        output.write(bytes(padding))
        return output

    def _padding_to_fit(self, item: WriteItem, shard_size: int) -> int | None:
        """Return the padding that an item needs, or None if it must begin a new shard."""
        padding = -shard_size % self._options.alignment if item.array.nbytes >= SMALL_BYTES else 0
        limit = self._max_shard_bytes
        fits = limit is None or not shard_size or shard_size + padding + _size(item) <= limit
        return padding if fits else None

    def _new_shard(self) -> Output:
        check_shard_count(len(self._shards) + 1)
        if self._output:
            self._output.switch_file(self._new_file())
        else:
            self._output = self._new_output()
        self._shards.append(self._output.file.path)
        return self._output


def _tensorflow_can_join(item: WriteItem) -> bool:
    return item.dtype.tensorflow_joins and len(item.shape) <= _MAX_RANK_TENSORFLOW_JOINS


def _size(item: WriteItem) -> int:
    """Return an upper bound on the size of an item's payload."""
    if item.dtype is STRING:
        return int(lengths_of(item.array).sum() + 10 * item.array.size + 4)
    if item.dtype is VARIANT:
        return sum(len(variant.to_bytes()) + 14 for variant in item.array.reshape(-1))
    return int(item.array.nbytes)
