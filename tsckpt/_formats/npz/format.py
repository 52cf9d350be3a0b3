"""NumPy's .npz: a zip archive of .npy arrays."""

from tsckpt._core.sniff import is_zip
from tsckpt._formats.base import Format, Location
from tsckpt._formats.catalog import Catalog
from tsckpt._formats.sink import Sink, WriteOptions
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import Source
from tsckpt._storage.staging.base import Staging
from tsckpt._transfer.workers import Meter


class NpzFormat(Format):
    """Any zip archive that has an array counts."""

    name = "npz"
    ending = ".npz"
    can_write = True

    def open(self, fs: FileSystem, location: Location, verify: bool) -> Catalog:
        from tsckpt._formats.npz.catalog import NpzCatalog

        return NpzCatalog(fs, location.prefix, location.files, verify)

    def new_sink(self, staging: Staging, prefix: str, options: WriteOptions, meter: Meter) -> Sink:
        from tsckpt._formats.npz.sink import NpzSink

        return NpzSink(staging, prefix, options, meter)

    def has_content(self, source: Source, head: bytes) -> bool:
        if not is_zip(head):
            return False
        from tsckpt._formats.archive.members import member_names

        return any(name.endswith(".npy") for name in member_names(source))
