"""What the sinks of the formats whose files list whole tensors share."""

import abc

from tsckpt._core.errors import UnimplementedError
from tsckpt._formats.joining import TensorBuffer
from tsckpt._formats.tensorflow import commit
from tsckpt._formats.writer import FormatWriter, WriteOptions
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._storage.staging.base import Place, Staging
from tsckpt._transfer.workers import ProgressTracker


class ExportWriter(FormatWriter):
    """What cannot go to a file at once waits with the keeper."""

    def __init__(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> None:
        super().__init__(staging, prefix, options, tracker)
        self._buffer = TensorBuffer(self._spool)

    @abc.abstractmethod
    def _check(self, item: WriteItem) -> None:
        """Raises `UnimplementedError` if the format cannot hold it."""

    def prepare(self, item: WriteItem) -> list[WriteItem]:
        try:
            item.name.decode()
        except UnicodeDecodeError:
            raise UnimplementedError("this format needs a name that is valid UTF-8") from None
        self._check(item)
        return [item]

    def _find_places(self) -> list[Place]:
        return commit.places_of_files(self._listed, self._prefix, 1)
