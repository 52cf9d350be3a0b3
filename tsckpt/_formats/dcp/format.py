"""`torch.distributed.checkpoint`: a folder with `.metadata`, and data files from each rank."""

import re

from tsckpt._formats.base import Format
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join, split

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__[0-9]+\.metadata")  # written by a save without collectives
DATA_SUFFIX = ".distcp"


class DcpFormat(Format):
    """PyTorch's distributed checkpoint. Its prefix is its folder."""

    name = "dcp"
    is_folder = True
    flattens_states = True
    separator = "."

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        from tsckpt._formats.dcp.reader import DcpReader

        return DcpReader(fs, location, options)

    def recognise(self, fs: ReadableFileSystem, path: str) -> Location | None:
        folder, name = split(path)
        is_own = name == _METADATA or name.endswith(DATA_SUFFIX) or _RANK_METADATA.fullmatch(name)
        if not is_own or not fs.is_file(path):
            return None
        return self._location(folder, [name] if name == _METADATA else fs.names_in(folder))

    def find_in(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        has_data = any(name.endswith(DATA_SUFFIX) for name in names)
        if has_data or (_METADATA in names and _is_metadata(fs, join(folder, _METADATA))):
            return [self._location(folder, names)]
        return []

    def find_among(
        self, fs: ReadableFileSystem, pattern: str, matches: list[str]
    ) -> list[Location]:
        folders = {split(path)[0] for path in matches if path.endswith(DATA_SUFFIX)}
        return [self._location(folder, fs.names_in(folder)) for folder in sorted(folders)]

    def _location(self, folder: str, names: list[str]) -> Location:
        """Return the location of a folder's `.metadata`, or else of each rank's metadata file."""
        per_rank = [] if _METADATA in names else sorted(filter(_RANK_METADATA.fullmatch, names))
        files = tuple(join(folder, name) for name in per_rank or [_METADATA])
        return Location(self.name, folder or ".", files)


def _is_metadata(fs: ReadableFileSystem, path: str) -> bool:
    """Return whether a `.metadata` file is DCP's. Other programs use that name too."""
    return b"Metadata" in (fs.read_start(path, 256) or b"")[:256] and fs.is_file(path)
