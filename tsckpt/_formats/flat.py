"""The base reader for formats whose files each list whole tensors, with no slices."""

import abc
from collections.abc import Sequence

from tsckpt._core.boxes import volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, DataLossError, Subject, without_traceback
from tsckpt._core.slices import Box
from tsckpt._formats.planning import RawPayload
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload


class FlatReader(FormatReader):
    """A reader for which a subclass only has to implement `_read_entries`.

    By default, an entry's offset and size locate little-endian elements in C order.
    """

    def __init__(
        self,
        fs: ReadableFileSystem,
        location: Location,
        options: ReadOptions,
        paths: Sequence[str] = (),
    ) -> None:
        """Open the files at `paths`, or by default those of the location."""
        super().__init__(fs, location, options)
        self.sources = SourceFile.many(fs, list(paths or location.files))
        self._unknown_dtypes: dict[Entry, str] = {}  # the dtype's name in the file
        self._read_errors: dict[Entry, CheckpointError] = {}  # if more specific than "no dtype"

    @abc.abstractmethod
    def _read_entries(self, source: SourceFile, shard: int) -> dict[str, Entry]:
        """Return one file's entries by name. A dtype that tsckpt lacks has the code 0."""

    def read_index(self) -> None:
        (source,) = self.sources
        source.require(0, 0, Subject("the tensors"))
        self.entries = dict(sorted(self._read_entries(source, 0).items()))

    def dtype(self, name: str) -> DType:
        if error := self._read_errors.get(self.entry(name)):
            raise without_traceback(error)
        return super().dtype(name)

    def dtype_name(self, name: str) -> str:
        return self._unknown_dtypes.get(self.entry(name)) or super().dtype_name(name)

    def _damaged_entry(self, error: CheckpointError, shard: int = 0) -> Entry:
        """Return the entry for a tensor of which only the name is intact. Reading it raises."""
        entry = Entry(0, (), shard)
        self._unknown_dtypes[entry], self._read_errors[entry] = "damaged", without_traceback(error)
        return entry

    def stored_bytes(self, name: str) -> int:
        return self.entries[name].size

    def file_of(self, name: str, number: int) -> str:
        return self.sources[self.entries[name].shard].path

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        entry, subject = self.entries[name], self.subject(name, number)
        source = self.sources[entry.shard]
        if entry.size != volume(box) * dtype.itemsize:
            fault = f"has {entry.size} bytes for the shape {entry.shape}"
            raise subject.error(DataLossError, source.path, fault)
        return RawPayload(ByteRange(source, entry.offset, entry.size, None, subject))
