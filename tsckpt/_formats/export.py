"""What the writers of safetensors, npz and `torch.save` share, whose files hold no slices."""

import abc

from tsckpt._core.errors import UnimplementedError
from tsckpt._formats.joining import TensorBuffer
from tsckpt._formats.shard_sets.names import index_paths
from tsckpt._formats.spool import Spool
from tsckpt._formats.tensorflow import commit, files
from tsckpt._formats.writer import FormatWriter, WriteOptions
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.staging.base import Staging, UploadTarget
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker


class ExportWriter(FormatWriter):
    """A writer that buffers the tensors that it cannot write at once, and joins their slices."""

    def __init__(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> None:
        super().__init__(staging, prefix, options, tracker)
        staging.inherit_permissions(lambda fs: files.paths_at(fs, prefix) + index_paths(prefix))
        self._spool = Spool(staging, self._threads, tracker)
        self._buffer = TensorBuffer(self._spool)

    @abc.abstractmethod
    def _check(self, item: WriteItem) -> None:
        """Raise `UnimplementedError` if the format cannot hold the item."""

    def prepare(self, item: WriteItem) -> list[WriteItem]:
        try:
            item.name.decode()
        except UnicodeDecodeError:
            raise UnimplementedError("this format needs a name that is valid UTF-8") from None
        self._check(item)
        return [item]

    def close(self) -> None:
        self._spool.close()

    def _upload_targets(self) -> list[UploadTarget]:
        return commit.file_upload_targets(self._staging.listing, self._prefix, 1)


def then_unshadow(
    fs: ReadableFileSystem, path: str, operations: list[Operation]
) -> list[Operation]:
    """Follow the operations that publish `path` with the removal of V1 and V2 files at that prefix.

    Those would be opened in its place. Raises if a file that is not ours to remove would be too.
    """
    commit.require_no_foreign_index(fs, path)
    return [*operations, *commit.plan_unshadowing(fs, path)]
