"""What the formats that are not TensorFlow's share: whole tensors, and no table."""

import abc
from collections.abc import Sequence

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import AS_SENTENCE, DataLossError, Subject
from tsckpt._formats.catalog import Catalog
from tsckpt._formats.tensorflow.table.reader import Table
from tsckpt._kernels._entry import Entry
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import Source


class ForeignCatalog(Catalog):
    def __init__(self, fs: FileSystem, prefix: str, paths: Sequence[str], verify: bool) -> None:
        super().__init__(prefix, verify)
        self.sources, self.tables = Source.many(fs, list(paths)), []
        self._unknown_dtypes: dict[str, str] = {}

    @abc.abstractmethod
    def _read_entries(self, source: Source, shard: int) -> dict[str, Entry]: ...

    def read_index(self) -> None:
        entries: dict[str, Entry] = {}
        for shard, source in enumerate(self.sources):
            source.require(0, 0, Subject("some of the tensors"))
            for name, entry in self._read_entries(source, shard).items():
                if entries.setdefault(name, entry) is not entry:
                    raise DataLossError(
                        "is in another file too", path=source.path, tensor=name, wording=AS_SENTENCE
                    )
        self.entries = dict(sorted(entries.items()))

    def dtype_name(self, name: str) -> str:
        return self._unknown_dtypes.get(name) or super().dtype_name(name)

    def stored_bytes(self, name: str) -> int:
        return self.entries[name].size

    def file_of(self, name: str, number: int) -> str:
        return self.sources[self.entries[name].shard].path

    def _check_index(self, table: Table) -> None:
        """There are no tables."""

    def _can_hold(self, count: int, dtype: DType) -> bool:
        return True  # opening a payload has compared it with its file
