"""What the formats that are not TensorFlow's share: whole tensors, and no table."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import AS_SENTENCE, DataLossError, Subject, UnimplementedError
from tsckpt._formats.catalog import Catalog
from tsckpt._formats.sink import Item
from tsckpt._formats.tensorflow import commit
from tsckpt._formats.tensorflow.table.reader import Table
from tsckpt._kernels._entry import Entry
from tsckpt._storage.local import FileSystem
from tsckpt._storage.source import Source
from tsckpt._storage.staging import Staging
from tsckpt._transfer.output import Output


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


class ForeignSink(abc.ABC):
    """Borrows every tensor until the commit, which writes them to one file."""

    def __init__(self, staging: Staging, path: str) -> None:
        self._staging, self._path = staging, path
        self._items: list[Item] = []

    @abc.abstractmethod
    def _check(self, item: Item) -> None: ...

    @abc.abstractmethod
    def _write_file(self, output: Output, items: list[Item]) -> None: ...

    def prepare(self, item: Item) -> list[Item]:
        try:
            item.name.decode()
        except UnicodeDecodeError:
            raise UnimplementedError("this format needs a name that is valid UTF-8") from None
        self._check(item)
        return [item]

    def write(self, item: Item) -> None:
        self._items.append(item)

    def write_small(
        self, tensors: Iterator[tuple[str, Any]], names: set[bytes]
    ) -> tuple[str, Any] | None:
        return next(tensors, None)

    def commit(self) -> None:
        output = self._staging.create()
        self._write_file(output, self._items)
        commit.publish_output(self._staging, self._path, output)
