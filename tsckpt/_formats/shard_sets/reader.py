"""Reads a shard set, even if some of its shards are missing or damaged."""

from tsckpt._core.errors import (
    AS_SENTENCE,
    CheckpointError,
    DataLossError,
    MissingFileError,
    Subject,
    without_traceback,
)
from tsckpt._core.text import listing
from tsckpt._formats.flat import FlatReader
from tsckpt._formats.reader import Location, ReadOptions
from tsckpt._formats.shard_sets.index import read_shard_index
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile

_STALE_INDEX_HINT = "if that index is stale, give one of the files that are there"
_Entries = dict[str, Entry]


class ShardSetReader(FlatReader):
    """Merges the entries of all shards. A single file counts as a set of one.

    `sources` holds the shards, followed by the shard index if there is one.
    """

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        indexes = SourceFile.many(fs, list(location.files)) if location.is_indexed else []
        self._weight_map = read_shard_index(fs, indexes[0]) if indexes else {}
        paths = sorted(set(self._weight_map.values())) or location.files
        super().__init__(fs, location, options, paths)
        self._shards, self.sources = self.sources, self.sources + indexes

    def read_index(self) -> None:
        found: dict[str, _Entries] = {}
        failures: dict[str, CheckpointError] = {}
        for number, source in enumerate(self._shards):
            try:
                source.require(0, 0, Subject("some of the tensors"))
                found[source.path] = self._read_entries(source, number)
            except (DataLossError, MissingFileError) as error:
                failures[source.path] = without_traceback(error)
        if not found:
            first = min(failures.values(), key=lambda error: isinstance(error, MissingFileError))
            if self._weight_map and isinstance(first, MissingFileError):
                reason = f"this file is missing, as are all that {self.prefix} names"
                raise MissingFileError(reason, path=first.path, hint=_STALE_INDEX_HINT)
            raise first
        merge = self._merge_by_index if self._weight_map else self._merge_unindexed
        self.entries = dict(sorted(merge(found, failures).items()))

    def _merge_unindexed(
        self, found: dict[str, _Entries], failures: dict[str, CheckpointError]
    ) -> _Entries:
        """Merge the shards of a set with no index. A repeated name shows that they are no set."""
        entries: _Entries = {}
        for path, own in found.items():
            if shared := entries.keys() & own.keys():
                if self.prefix in found:  # they only look like a set, and one of them was asked for
                    self._notes.append("the files that are numbered like it are other checkpoints")
                    others = (one.path for one in self._shards if one.exists)
                    self.other_checkpoints = [other for other in others if other != self.prefix]
                    return found[self.prefix]
                if self.prefix in failures:
                    raise failures[self.prefix]
                reason = "is in another file too, so these are several checkpoints; choose one"
                raise DataLossError(reason, path=path, tensor=min(shared), wording=AS_SENTENCE)
            entries |= own
        self.missing = list(failures.values())
        return entries

    def _merge_by_index(
        self, found: dict[str, _Entries], failures: dict[str, CheckpointError]
    ) -> _Entries:
        """Take each tensor from the shard that the index names, and add any that it lacks."""
        entries: _Entries = {}
        for name, path in self._weight_map.items():
            if path in failures:
                self.missing.append(_missing_error(name, failures[path]))
            elif name in found[path]:
                entries[name] = found[path][name]
            else:
                fault = f"is not in this file, though {self.prefix} says so"
                self.missing.append(Subject(tensor=name).error(DataLossError, path, fault))
        unlisted: _Entries = {}
        for path, own in found.items():
            for name in own.keys() - self._weight_map.keys():
                if unlisted.setdefault(name, own[name]) is not own[name]:
                    reason = "is in another file too, and the index lacks it"
                    raise DataLossError(reason, path=path, tensor=name, wording=AS_SENTENCE)
        if unlisted:
            self._notes.append(f"the index lacks {listing(sorted(unlisted))}")
        return entries | unlisted


def _missing_error(name: str, failure: CheckpointError) -> CheckpointError:
    """Return the error for a tensor whose shard is missing or damaged."""
    reason = "this file is missing" if isinstance(failure, MissingFileError) else failure.reason
    wording = "{reason}; it holds {subject}"
    return type(failure)(reason, path=failure.path, tensor=name, wording=wording)
