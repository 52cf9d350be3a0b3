"""What the sinks of the formats that are one file of whole tensors share."""

import abc

from tsckpt._core.errors import UnimplementedError
from tsckpt._formats.joining import Keeper
from tsckpt._formats.sink import Sink, WriteOptions
from tsckpt._formats.tensorflow import commit
from tsckpt._kernels._item import Item
from tsckpt._storage.staging.base import Changes, Place, Staging
from tsckpt._transfer.workers import Meter
from tsckpt._values.structure import Branch


class ExportSink(Sink):
    """Writes one file. What cannot go there at once waits with the keeper."""

    def __init__(self, staging: Staging, prefix: str, options: WriteOptions, meter: Meter) -> None:
        super().__init__(staging, prefix, options, meter)
        self._keeper = Keeper(self._spool)

    @abc.abstractmethod
    def _check(self, item: Item) -> None:
        """Raises `UnimplementedError` if the format cannot hold it."""

    @abc.abstractmethod
    def _finish_file(self) -> str:
        """Writes what has been kept, and gives the path of the staged file."""

    def prepare(self, item: Item) -> list[Item]:
        try:
            item.name.decode()
        except UnicodeDecodeError:
            raise UnimplementedError("this format needs a name that is valid UTF-8") from None
        self._check(item)
        return [item]

    def finish(self, structure: Branch | None) -> Changes:
        return commit.publishing_file(self._prefix, self._finish_file())

    def _find_places(self) -> list[Place]:
        return commit.places_of_files(self._listed, self._prefix, 1)
