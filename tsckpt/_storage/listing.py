"""One listing of a folder, which then answers many questions about it."""

import bisect
import contextlib
from collections.abc import Iterable
from typing import Any, cast

from tsckpt._storage.base import FileStat, FileSystem, ReadableFile
from tsckpt._storage.paths import folder_of, join, split


class Listing:
    """The names in a folder that have one of the given starts. Whoever changes any must say so.

    Without the right to list the folder, a file that may not be looked at counts as absent, since
    S3 gives such a client one answer for both.
    """

    def __init__(self, fs: FileSystem, folder: str, starts: tuple[str, ...] = ("",)) -> None:
        self._fs, self._starts = fs, starts
        self.folder = folder_of(join(folder, "_"))  # spelt as it is in its files' paths
        self.refusal: PermissionError | None = None
        try:
            names = fs.names_in(folder, starts)
        except PermissionError as error:
            names, self.refusal = [], error
        self.names, self._sorted = set(names), sorted(names)  # the second keeps discarded ones

    @property
    def fs(self) -> FileSystem:
        """The file system, answering from this listing where it can."""
        return cast(FileSystem, self)

    def __getattr__(self, method: str) -> Any:
        return getattr(self._fs, method)

    def add(self, path: str) -> None:
        if (name := self._name_of(path)) and name not in self.names:
            self.names.add(name)
            bisect.insort(self._sorted, name)

    def discard(self, path: str) -> None:
        self.names.discard(self._name_of(path) or "")

    def starting_with(self, start: str) -> list[str]:
        first = bisect.bisect_left(self._sorted, start)
        last = bisect.bisect_right(self._sorted, start, key=lambda name: name[: len(start)])
        return [name for name in dict.fromkeys(self._sorted[first:last]) if name in self.names]

    def rules_out(self, path: str) -> bool:
        """Whether the path is known not to be there."""
        name = self._name_of(path) if self._fs.abilities.exact_names else None
        return name is not None and name not in self.names and not self.refusal

    def names_in(self, folder: str, starts: Iterable[str] = ("",)) -> list[str]:
        if folder != self.folder or not all(one.startswith(self._starts) for one in starts):
            return self._fs.names_in(folder, tuple(starts))
        return [name for start in starts for name in self.starting_with(start)]

    def stat(self, path: str) -> FileStat | None:
        with self._refusals_ignored():
            return None if self.rules_out(path) else self._fs.stat(path)
        return None

    def open(self, path: str) -> ReadableFile | None:
        with self._refusals_ignored():
            return None if self.rules_out(path) else self._fs.open(path)
        return None

    def read_start(self, path: str, size: int) -> bytes | None:
        with self._refusals_ignored():
            return None if self.rules_out(path) else self._fs.read_start(path, size)
        return None

    is_file, is_folder = FileSystem.is_file, FileSystem.is_folder

    def _refusals_ignored(self) -> contextlib.suppress:
        is_s3_like = self.refusal and self._fs.abilities.exact_names
        return contextlib.suppress(*[PermissionError] if is_s3_like else [])

    def _name_of(self, path: str) -> str | None:
        folder, name = split(path)
        return name if folder == self.folder and name.startswith(self._starts) else None
