"""Makes one V2 index of what a group has written, with the values in which its ranks differ.

The entries of the index are the lowest rank's values. Other versions lie in the same data files,
but only the header's field 7004 points at them, so that TensorFlow and a lone reader list none:

    Ranks  = 1 number of ranks, 2 the paths at which they differ (a JSON list), 3 list of Record,
             4 the paths of the mappings in which they had different keys (a JSON list)
    Record = 1 the ranks that it is for (packed fixed32), 2 list of Tensor, 3 list of edits
    Tensor = a list of its name, its Entry, and the Entry of each of its slices

A list is bytes in which each item follows its size, as a varint. An edit turns the tree spec into
a rank's own, as _values/rank_trees.py describes. Each tensor or edit is in only one record.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.metadata import encode_metadata
from tsckpt._core.names import decode_name, encode_name
from tsckpt._core.types import Ranks
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.v2.index import Header, Index
from tsckpt._formats.writer import RankResults, WriteOptions, WriteResult
from tsckpt._kernels.encoding import _wire
from tsckpt._kernels.encoding._index import Entry, Rows, decode_entries
from tsckpt._kernels.encoding._wire import delimited, encode_varint

_RANK = np.dtype("<u4")


class Record(NamedTuple):
    """What some ranks have in place of the index's own entries and tree spec."""

    ranks: Ranks
    entries: dict[str, Entry]
    slice_entries: dict[bytes, Entry]
    edits: list[bytes]


class SavedRanks:
    """A parsed field 7004. Each method raises ValueError if what it needs is malformed."""

    def __init__(self, field: bytes) -> None:
        fields = _wire.decode_fields(field)
        if not isinstance(count := fields.get(1), int):
            raise ValueError("it lacks their number")
        self.count, self._records = count, _bytes_in(fields, 3)
        self.differing, self.joined = _paths_in(fields, 2), _paths_in(fields, 4)

    def records(self, rank: int | None = None) -> Iterator[Record]:
        """Yield the records for one rank, or all of them."""
        for fields in map(_wire.decode_fields, _items_of(self._records)):
            ranks = np.frombuffer(_bytes_in(fields, 1), _RANK).tolist()
            if rank is None or rank in ranks:
                record = Record(tuple(ranks), {}, {}, list(_items_of(_bytes_in(fields, 3))))
                for tensor in _items_of(_bytes_in(fields, 2)):
                    _add_tensor(record, *_items_of(tensor))
                yield record


def has_differences(header: Header) -> bool:
    """Return whether a checkpoint has, or may have, values of some ranks that its index lacks."""
    try:
        return bool(header.ranks and SavedRanks(header.ranks).differing)
    except ValueError:
        return True


def join(written: RankResults, options: WriteOptions) -> WriteResult:
    """Return a result with the files of all ranks, and one index for them."""
    paths: list[str] = []
    entries: dict[bytes, Entry] = {}
    more_slices: dict[bytes, list[Entry]] = defaultdict(list)
    tensors: dict[Ranks, list[bytes]] = defaultdict(list)
    by_writer: dict[int, dict[str, Ranks]] = defaultdict(dict)
    holders: dict[str, set[int]] = defaultdict(set)  # of any version but the lowest rank's
    for (writer, name), ranks in written.versions.items():
        by_writer[writer][name] = ranks
        holders[name].update(ranks)

    for writer, result in written.results:
        own = result.index.entries()
        for entry in own.values():
            entry.shard += 0 if entry.slices else len(paths)
        paths += result.files
        for name, ranks in by_writer.pop(writer, {}).items():
            tensors[ranks] += _take_tensor(own, name)
        for key, entry in own.items():
            if (first := entries.setdefault(key, entry)) is not entry:
                if not (first.slices and entry.slices):  # a name is also the key of a slice
                    reason = "its key in the index is taken already"
                    raise InvalidArgumentError(reason, tensor=decode_name(key))
                more_slices[key].append(entry)
    for key, others in more_slices.items():
        entries[key].slices += tuple(extents for other in others for extents in other.slices)
    for name, ranks in written.trees.unmerged.items():
        ranks = tuple(rank for rank in ranks if rank not in holders.get(name, ()))
        tensors[ranks] += _take_tensor(entries, name)

    rows = Rows()
    for key, entry in entries.items():
        rows.add(key, entry)
    differing = [
        *(name for name in holders if name in written.trees.tensors),
        *written.trees.conflicts,
    ]
    field = _encode(written, sorted(set(differing)), tensors)
    metadata = encode_metadata(options.metadata)
    header = Header(len(paths), tree_spec=written.trees.merged, metadata=metadata, ranks=field)
    return WriteResult(tuple(paths), Index(header, rows))


def _take_tensor(entries: dict[bytes, Entry], name: str) -> list[bytes]:
    """Remove a tensor's entries, and return a list with its encoding, if it had any."""
    if (entry := entries.pop(key := encode_name(name), None)) is None:  # it was an empty piece
        return []
    slices = (entries.pop(slice_key(key, extents)) for extents in entry.slices)
    return [_list_of([key, entry.encode(), *map(Entry.encode, slices)])]


def _add_tensor(record: Record, key: bytes = b"", *encoded: bytes) -> None:
    entries: list[Entry] = []
    decode_entries(encoded, entries)
    entry, *slices = entries
    record.entries[decode_name(key)] = entry
    keys = (slice_key(key, extents) for extents in entry.slices)
    record.slice_entries.update(zip(keys, slices, strict=True))


def _encode(written: RankResults, differing: list[str], tensors: dict[Ranks, list[bytes]]) -> bytes:
    edits: dict[Ranks, list[bytes]] = defaultdict(list)
    for edit, ranks in written.trees.edits.items():
        edits[ranks].append(edit)
    records = (
        delimited(1, np.array(ranks, _RANK).tobytes())
        + delimited(2, _list_of(tensors[ranks]))
        + delimited(3, _list_of(edits[ranks]))
        for ranks in sorted(tensors.keys() | edits.keys())
    )
    return b"".join([
        b"\x08" + encode_varint(written.rank_count),
        delimited(2, json.dumps(differing).encode()),
        delimited(3, _list_of(records)),
        delimited(4, json.dumps(written.trees.joined).encode()),
    ])  # fmt: skip


def _list_of(items: Iterable[bytes]) -> bytes:
    return b"".join(encode_varint(len(item)) + item for item in items)


def _items_of(data: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(data):
        size, start = _wire.decode_varint(data, position)
        if (position := start + size) > len(data):
            raise ValueError("an item reaches past the end of its list")
        yield data[start:position]


def _bytes_in(fields: dict[int, int | bytes], number: int) -> bytes:
    if not isinstance(value := fields.get(number, b""), bytes):
        raise ValueError(f"its field {number} is a number")
    return value


def _paths_in(fields: dict[int, int | bytes], number: int) -> list[str]:
    try:
        paths = json.loads(_bytes_in(fields, number))
    except RecursionError:
        paths = None
    if not isinstance(paths, list) or not set(map(type, paths)) <= {str}:
        raise ValueError(f"its field {number} is no list of paths")
    return paths
