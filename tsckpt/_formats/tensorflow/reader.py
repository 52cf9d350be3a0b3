"""The base reader for V1 and V2, whose index is one or more tables."""

import abc
from collections.abc import Iterator

from tsckpt._core.errors import CheckpointError
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.tensorflow.table import Table
from tsckpt._storage.source import SourceFile


class TensorflowReader(FormatReader):
    """A reader whose tables have checksums, which also serve as its fingerprint."""

    has_checksums = True
    _tables: list[Table]

    @abc.abstractmethod
    def _check_table(self, table: Table) -> None:
        """Read again, and verify, the part of a table that `read_index` read."""

    @property
    def index_sources(self) -> list[SourceFile]:
        return [table.source for table in self._tables]

    def fingerprint(self) -> list[int]:
        return [table.fingerprint() for table in self._tables]

    def index_problems(self) -> Iterator[CheckpointError]:
        for table in self._tables:
            try:
                table.forget()
                self._check_table(Table(table.source))
            except CheckpointError as error:
                yield error
