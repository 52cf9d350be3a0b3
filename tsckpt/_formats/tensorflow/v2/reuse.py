"""Finds the data files of an earlier checkpoint, the *base*, that a new one can use as they are.

An index holds shard numbers and offsets, and only a data file's name holds the prefix. So a hard
link to a file of the base is an ordinary shard. A file is reused only if the new checkpoint has all
of its tensors, since old values would otherwise travel with a step that no longer has them.

A tensor is in the base if its digest equals that of the stored bytes. The latter is remembered from
the save that wrote them, or else computed by reading them. Nothing is added to the files. The CRC
must equal the index's too, since the tensor may have changed between being hashed and written.

Tensors that were the same in the last save go into files of their own, for later saves to reuse. So
do all tensors of a first save. These files are by size class, so that a change in an adapter or a
random generator's state does not cost the file with the large weights.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from tsckpt._core.errors import WHILE_SAVING, CheckpointError, Subject, error_context
from tsckpt._core.names import decode_name
from tsckpt._core.slices import Extents
from tsckpt._formats.reader import ReadOptions
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v2.reader import V2Reader
from tsckpt._formats.writer import ItemGroup, WriteOptions
from tsckpt._kernels.encoding._crc32c import unmask
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._storage.base import FileStat, FileSystem
from tsckpt._storage.paths import name_of
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.hashing import Digest, digests_of, sample_of
from tsckpt._transfer.output import Stream, raw_stream
from tsckpt._transfer.workers import Scratch, Threads

_MIN_TRACKED_BYTES = 4 << 10  # a smaller tensor is quicker to write than to compare
_SIZE_CLASS_BITS = 4  # a size class spans a factor of 16
_MAX_SMALL_FILES = 16  # beyond this, the smaller ones are written again, and so merged

_Key: TypeAlias = tuple[bytes, Extents | None]  # of a tensor or a slice


class Fingerprints(NamedTuple):
    """What one save has found out about one rank's tensors."""

    samples: dict[_Key, int]
    digests: dict[_Key, Digest]  # but none for a tensor whose sample had changed


class Base(NamedTuple):
    """An earlier checkpoint, and what is known about its files."""

    prefix: str
    stats: Mapping[str, FileStat]  # by name, as they were committed; empty if that is not known
    excluded: frozenset[int]  # the inodes of files that must not be shared


class _Match(NamedTuple):
    """A tensor of the new checkpoint, and the base's entry for it."""

    key: _Key
    entry: Entry


_Holder: TypeAlias = tuple[SourceFile, list[_Match]]  # a file of the base, and what it holds


class Increment:
    """Groups one rank's items for one incremental save.

    `last_save` and `base_save` are what this process found out when it saved the checkpoint before
    this one, and the base. They are None if it did not save those.
    """

    def __init__(
        self,
        fs: FileSystem,
        prefix: str,
        base: Base | None,
        last_save: Fingerprints | None,
        base_save: Fingerprints | None,
        rank_and_size: tuple[int, int],
        options: WriteOptions,
    ) -> None:
        self._fs, self._prefix = fs, prefix
        self._base, self._base_save = base, base_save
        self._last_save = last_save or Fingerprints({}, {})
        self._rank_and_size, self._options = rank_and_size, options
        self.fingerprints = Fingerprints({}, {})
        self._reused: list[_Holder] | None = None
        self._unchanged: set[_Key] = set()  # as far as is known; this only decides their file

    def group(self, items: list[WriteItem]) -> list[ItemGroup]:
        """Return the items by the files that hold them, then the unchanged, and then the rest.

        Only the first call compares. A group's rank counts its files before it writes them, and
        must get the same answer twice.
        """
        left = {(item.name, item.extents): item for item in items}
        if self._reused is None:
            self._take_fingerprints(left)
            self._reused = self._without_many_small(self._find_reusable(left))
        groups = [
            ItemGroup([left.pop(key) for key, _ in matches], file, [one for _, one in matches])
            for file, matches in self._reused
        ]
        by_size: dict[int, list[WriteItem]] = defaultdict(list)
        for item in [left.pop(key) for key in list(left) if key in self._unchanged]:
            by_size[(item.array.nbytes.bit_length() - 1) // _SIZE_CLASS_BITS].append(item)
        groups += map(ItemGroup, by_size.values())
        groups.append(ItemGroup(list(left.values())))
        return [group for group in groups if group.items]

    def _take_fingerprints(self, items: dict[_Key, WriteItem]) -> None:
        """Hash each tensor, unless a sample shows that it has changed since the last save."""
        samples, streams, scratch = self.fingerprints.samples, {}, Scratch()
        for key, item in items.items():
            if item.dtype.kind != "O" and item.array.nbytes >= _MIN_TRACKED_BYTES:
                stream = raw_stream(item.array, item.dtype)
                with error_context(self._prefix, decode_name(item.name), WHILE_SAVING):
                    samples[key] = sample = sample_of(stream, scratch)
                if self._last_save.samples.get(key, sample) == sample:
                    streams[key] = stream
        expected = [self._last_save.digests.get(key) for key in streams]
        threads = Threads.chosen(self._options.threads).for_cpu
        digests = digests_of(list(streams.values()), threads, expected)
        is_first_save = not (self._last_save.samples or self._base)
        for key, digest, before in zip(streams, digests, expected, strict=True):
            self.fingerprints.digests[key] = digest
            if is_first_save or (before and before.hash == digest.hash):
                self._unchanged.add(key)

    def _find_reusable(self, items: dict[_Key, WriteItem]) -> list[_Holder]:
        """Return the base's files that can be reused, each with the tensors that it holds."""
        if self._base is None or not self.fingerprints.digests:
            return []
        threads = Threads.chosen(self._options.threads, self._fs.abilities.reads_at_once)
        is_group = self._rank_and_size[1] > 1
        options = ReadOptions(verify=True, threads=threads, opens_lazily=is_group)
        reusable = []
        with contextlib.suppress(CheckpointError, OSError):  # it is damaged, or has been pruned
            reader = V2Reader(self._fs, files.v2_at(self._base.prefix), options)
            reader.read_index()
            if is_group:
                reader.select_rank(*self._rank_and_size)
            for file, matches in self._candidates(reader, items):
                if not self._last_save.digests:
                    self._unchanged.update(key for key, _ in matches)
                if self._is_reusable(reader, file, matches):
                    reusable.append((file, matches))
                file.release()
        return reusable

    def _without_many_small(self, reusable: list[_Holder]) -> list[_Holder]:
        """Leave out the smallest files if there are many, so that their tensors are merged.

        Otherwise each tensor that stops changing would add a file to all later steps.
        """
        limit = self._options.max_shard_bytes or math.inf
        small = sorted(
            (file for file, _ in reusable if 2 * file.size < limit), key=attrgetter("size")
        )
        dropped = set(small[: -_MAX_SMALL_FILES // 2] if len(small) > _MAX_SMALL_FILES else ())
        return [(file, matches) for file, matches in reusable if file not in dropped]

    def _candidates(self, reader: V2Reader, items: dict[_Key, WriteItem]) -> Iterator[_Holder]:
        """Yield each file with those of its tensors whose dtype, shape and CRC are still right."""
        # By offset too, since a reader would take two names for the same bytes to be tied.
        by_shard: dict[int, dict[int, _Match]] = defaultdict(dict)
        for key, digest in self.fingerprints.digests.items():
            item, entry = items[key], reader.entry_of_payload(*key)
            wanted = item.dtype.code, item.array.shape, item.array.nbytes, digest.crc
            if entry and (entry.dtype, entry.shape, entry.size, unmask(entry.masked_crc)) == wanted:
                by_shard[entry.shard].setdefault(entry.offset, _Match(key, entry))
        for shard, file in enumerate([] if reader.header.is_big_endian else reader.shards):
            if matches := by_shard.get(shard):
                yield file, [matches[offset] for offset in sorted(matches)]

    def _is_reusable(self, reader: V2Reader, file: SourceFile, matches: Sequence[_Match]) -> bool:
        """Return whether a file is unchanged, and is proven to hold these tensors and no more."""
        assert self._base is not None
        index, stats = reader.sources[0], self._base.stats
        if file.stat is None or index.stat is None or file.stat.inode in self._base.excluded:
            return False
        if not self._has_only_padding_around(file, [entry for _, entry in matches]):
            return False
        stored: dict[_Key, Digest] = {}
        if _is_as_committed(index, stats):
            if not _is_as_committed(file, stats):
                return False
            remembered = self._base_save.digests if self._base_save else {}
            stored = {
                key: one
                for key, _ in matches
                if (one := remembered.get(key)) and one.crc is not None
            }
        elif file.stat.modified > index.stat.modified:  # an index is written after its data
            return False
        unknown = {key: entry for key, entry in matches if key not in stored}
        ranges = (ByteRange(file, e.offset, e.size, None, Subject()) for e in unknown.values())
        streams = list(map(Stream.from_file, ranges))
        digests = digests_of(streams, reader.threads.for_io, [None] * len(streams))
        stored.update(zip(unknown, digests, strict=True))
        return all(stored[key] == self.fingerprints.digests[key] for key, _ in matches)

    def _has_only_padding_around(self, file: SourceFile, entries: list[Entry]) -> bool:
        """Return whether all of a file but these entries, which are in order, is padding."""
        ends = [0, *(entry.offset + entry.size for entry in entries)]
        starts = [*(entry.offset for entry in entries), file.size]
        gaps = [(end, start - end) for end, start in zip(ends, starts, strict=True) if start != end]
        if not all(0 < size < self._options.alignment for _, size in gaps):
            return False
        return not any(any(file.read(*gap, Subject())) for gap in gaps)  # a scalar would fit in one


def _is_as_committed(file: SourceFile, stats: Mapping[str, FileStat]) -> bool:
    then, now = stats.get(name_of(file.path)), file.stat
    # Each host has its own number for a shared device.
    return then is not None and now is not None and then == now._replace(device=then.device)
