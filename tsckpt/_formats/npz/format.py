"""NumPy's .npz: a zip archive of .npy arrays."""

from tsckpt._core.sniff import is_zip
from tsckpt._formats.base import Format
from tsckpt._formats.export import then_unshadow
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.writer import FormatWriter, Manifest, WriteOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.operations import Operation, Put, Sync
from tsckpt._transfer.workers import ProgressTracker


class NpzFormat(Format):
    """Any zip archive with a member that ends in `.npy`."""

    name = "npz"
    suffix = ".npz"
    can_write = True

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        from tsckpt._formats.npz.reader import NpzReader

        return NpzReader(fs, location, options)

    def new_writer(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> FormatWriter:
        from tsckpt._formats.npz.writer import NpzWriter

        return NpzWriter(staging, prefix, options, tracker)

    def plan_commit(
        self, staging: Staging, prefix: str, manifest: Manifest, options: WriteOptions
    ) -> list[Operation]:
        return then_unshadow(staging.listing, prefix, [Put(manifest.files[0], prefix), Sync()])

    def has_content(self, source: SourceFile, head: bytes) -> bool:
        if not is_zip(head):
            return False
        from tsckpt._formats.archive import member_names

        return any(name.endswith(".npy") for name in member_names(source))
