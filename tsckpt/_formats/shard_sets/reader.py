"""The catalog of a set, of which some shards may be missing."""

from tsckpt._core.errors import (
    AS_SENTENCE,
    CheckpointError,
    DataLossError,
    MissingFileError,
    Subject,
    without_frames,
)
from tsckpt._core.text import listing
from tsckpt._formats.flat import FlatReader
from tsckpt._formats.reader import Location, ReadOptions
from tsckpt._formats.shard_sets.shard_list import read_list
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import SourceFile

_OPEN_A_SHARD = "if that index is stale, give one of the files that are there"
_Entries = dict[str, Entry]


class ShardSetReader(FlatReader):
    """Its sources are the shards, and then any list. One file is a set too."""

    def __init__(self, fs: FileSystem, location: Location, options: ReadOptions) -> None:
        lists = SourceFile.many(fs, list(location.files)) if location.is_list else []
        self._places = read_list(fs, lists[0]) if lists else {}  # each tensor's shard
        paths = sorted(set(self._places.values())) or location.files
        super().__init__(fs, location, options, paths)
        self._shards, self.sources = self.sources, self.sources + lists

    def read_index(self) -> None:
        found: dict[str, _Entries] = {}
        failures: dict[str, CheckpointError] = {}
        for number, source in enumerate(self._shards):
            try:
                source.require(0, 0, Subject("some of the tensors"))
                found[source.path] = self._read_entries(source, number)
            except (DataLossError, MissingFileError) as error:
                failures[source.path] = without_frames(error)
        if not found:
            first = min(failures.values(), key=lambda error: isinstance(error, MissingFileError))
            if self._places and isinstance(first, MissingFileError):
                reason = f"this file is missing, as are all that {self.prefix} names"
                raise MissingFileError(reason, path=first.path, hint=_OPEN_A_SHARD)
            raise first
        entries = self._by_list(found, failures) if self._places else self._joined(found, failures)
        self.entries = dict(sorted(entries.items()))

    def _joined(self, found: dict[str, _Entries], failures: dict[str, CheckpointError]) -> _Entries:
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

    def _by_list(
        self, found: dict[str, _Entries], failures: dict[str, CheckpointError]
    ) -> _Entries:
        entries: _Entries = {}
        for name, path in self._places.items():
            if path in failures:
                self.missing.append(_loss_of(name, failures[path]))
            elif name in found[path]:
                entries[name] = found[path][name]
            else:
                fault = f"is not in this file, though {self.prefix} says so"
                self.missing.append(Subject(tensor=name).error(DataLossError, path, fault))
        unlisted: _Entries = {}
        for path, own in found.items():
            for name in own.keys() - self._places.keys():
                if unlisted.setdefault(name, own[name]) is not own[name]:
                    reason = "is in another file too, and the index lacks it"
                    raise DataLossError(reason, path=path, tensor=name, wording=AS_SENTENCE)
        if unlisted:
            self._notes.append(f"the index lacks {listing(sorted(unlisted))}")
        return entries | unlisted


def _loss_of(name: str, failure: CheckpointError) -> CheckpointError:
    reason = "this file is missing" if isinstance(failure, MissingFileError) else failure.reason
    wording = "{reason}; it holds {subject}"
    return type(failure)(reason, path=failure.path, tensor=name, wording=wording)
