"""A read-only view of a file system that answers from one listing of a folder where it can."""

import bisect
import contextlib

from tsckpt._storage.base import FileStat, ReadableFile, ReadableFileSystem
from tsckpt._storage.paths import folder_of, join, split


class Listing(ReadableFileSystem):
    """The names in a folder that begin with one of `starts`, as they were when it was listed.

    On an object store, a question about a file that is not listed then costs no request. Whoever
    changes the folder must call `add` or `discard`.

    If listing is not permitted, `refusal` holds the error. A file that may not be looked at then
    counts as absent, since S3 gives such a client one answer for both.
    """

    def __init__(
        self, fs: ReadableFileSystem, folder: str, starts: tuple[str, ...] = ("",)
    ) -> None:
        self._fs, self._starts, self.abilities = fs, starts, fs.abilities
        self.folder = folder_of(join(folder, "_"))  # spelt as it is in its files' paths
        self.refusal: PermissionError | None = None
        try:
            names = fs.names_in(folder, starts)
        except PermissionError as error:
            names, self.refusal = [], error
        self.names, self._sorted = set(names), sorted(names)  # the second keeps discarded ones

    def add(self, path: str) -> None:
        if (name := self._name_of(path)) and name not in self.names:
            self.names.add(name)
            bisect.insort(self._sorted, name)

    def discard(self, path: str) -> None:
        self.names.discard(self._name_of(path) or "")

    def starting_with(self, start: str) -> list[str]:
        """Return the listed names that begin with `start`, sorted."""
        first = bisect.bisect_left(self._sorted, start)
        last = bisect.bisect_right(self._sorted, start, key=lambda name: name[: len(start)])
        return [name for name in dict.fromkeys(self._sorted[first:last]) if name in self.names]

    def rules_out(self, path: str) -> bool:
        """Return whether the listing proves that nothing is at a path."""
        name = self._name_of(path) if self.abilities.exact_names else None
        return name is not None and name not in self.names and not self.refusal

    def names_in(self, folder: str, starts: tuple[str, ...] = ("",)) -> list[str]:
        if folder != self.folder or not all(one.startswith(self._starts) for one in starts):
            return self._fs.names_in(folder, starts)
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

    def address(self, path: str) -> str:
        return self._fs.address(path)

    def is_within(self, path: str, folder: str) -> bool:
        return self._fs.is_within(path, folder)

    def glob(self, pattern: str) -> list[str]:
        return self._fs.glob(pattern)

    def _refusals_ignored(self) -> contextlib.suppress:
        is_s3_like = self.refusal and self.abilities.exact_names
        return contextlib.suppress(*[PermissionError] if is_s3_like else [])

    def _name_of(self, path: str) -> str | None:
        """Return a path's name, if it is one that this listing covers."""
        folder, name = split(path)
        return name if folder == self.folder and name.startswith(self._starts) else None
