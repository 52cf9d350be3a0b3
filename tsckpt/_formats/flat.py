"""The catalog of a format whose files each list whole tensors."""

import abc
from collections.abc import Sequence

from tsckpt._core.boxes import volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, DataLossError, Subject, without_frames
from tsckpt._core.slices import Box
from tsckpt._formats.planning import RawPayload
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload


class FlatReader(FormatReader):
    """By default, an entry's offset and size are those of little-endian elements in C order."""

    def __init__(
        self, fs: FileSystem, location: Location, options: ReadOptions, paths: Sequence[str] = ()
    ) -> None:
        """Open the files at `paths`, or by default those of the location."""
        super().__init__(fs, location, options)
        self.sources = SourceFile.many(fs, list(paths or location.files))
        self._unknown_dtypes: dict[Entry, str] = {}  # in the file's own words
        self._refusals: dict[Entry, CheckpointError] = {}  # where there is more to say than that

    @abc.abstractmethod
    def _read_entries(self, source: SourceFile, shard: int) -> dict[str, Entry]:
        """An entry's dtype code is 0 if tsckpt has no such dtype."""

    def read_index(self) -> None:
        (source,) = self.sources
        source.require(0, 0, Subject("the tensors"))
        self.entries = dict(sorted(self._read_entries(source, 0).items()))

    def dtype(self, name: str) -> DType:
        if refusal := self._refusals.get(self.entry(name)):
            raise without_frames(refusal)
        return super().dtype(name)

    def dtype_name(self, name: str) -> str:
        return self._unknown_dtypes.get(self.entry(name)) or super().dtype_name(name)

    def _damaged_entry(self, error: CheckpointError, shard: int = 0) -> Entry:
        """For a tensor of which no more than the name is left."""
        entry = Entry(0, (), shard)
        self._unknown_dtypes[entry], self._refusals[entry] = "damaged", without_frames(error)
        return entry

    def stored_bytes(self, name: str) -> int:
        return self.entries[name].size

    def file_of(self, name: str, number: int) -> str:
        return self.sources[self.entries[name].shard].path

    def fingerprint(self) -> list[int]:
        """With no checksums to go by, this tells the files apart. Devices differ by machine."""
        stats = (source.stat for source in self.sources if source.stat)
        return [number for stat in stats for number in (stat.inode, stat.size, stat.modified)]

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        entry, subject = self.entries[name], self.subject(name, number)
        source = self.sources[entry.shard]
        if entry.size != volume(box) * dtype.itemsize:
            fault = f"has {entry.size} bytes for the shape {entry.shape}"
            raise subject.error(DataLossError, source.path, fault)
        return RawPayload(ByteRange(source, entry.offset, entry.size, None, subject))
