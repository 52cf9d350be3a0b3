"""A file being read, which stays the same file for as long as the checkpoint is open."""

import functools
import mmap

from tsckpt._core.errors import (
    OUT_OF_RANGE,
    DataLossError,
    InvalidArgumentError,
    MissingFileError,
    Subject,
    UnimplementedError,
    was_replaced,
)
from tsckpt._core.sniff import SNIFF_BYTES, is_lfs_pointer, is_no_data, what_is
from tsckpt._storage.base import FileStat, FileSystem, ReadableFile
from tsckpt._storage.paths import split

_FEW_FILES = 100


class SourceFile:
    """A file being read. Its methods take the `subject` that their errors are to name."""

    def __init__(self, fs: FileSystem, path: str, *, hold: bool = True) -> None:
        """Holding the file open keeps it readable after it is replaced, but takes a descriptor."""
        self.abilities = fs.abilities
        self.path, self._fs, self._closed = path, fs, False
        self._held = fs.open(path) if hold else None
        if hold:
            self._stat = self._held.stat() if self._held else None
        else:
            self._stat = self._look()

    @classmethod
    def many(cls, fs: FileSystem, paths: list[str], hold: bool = True) -> list["SourceFile"]:
        """For files that stay in use. Holds as many as the process can spare descriptors for.

        A wrong shard count can name 99,999 files that are not there. So once one of many is
        missing, a listing says which of the rest to look for.
        """
        names_in = functools.cache(lambda folder: set(fs.names_in(folder)))
        sources: list[SourceFile] = []
        found = 0
        for path in paths:
            folder, name = split(path)
            if len(paths) > _FEW_FILES and found < len(sources) and name not in names_in(folder):
                sources.append(_Absent(fs, path, hold=False))
            else:
                sources.append(source := cls(fs, path, hold=hold))
                found += 1 if source.exists else 0
                if source._held and not source._held.can_stay_open():
                    source._held, hold = None, False
        return sources

    @property
    def exists(self) -> bool:
        return self._stat is not None and self._stat.is_file

    @property
    def size(self) -> int:
        return self._stat.size if self._stat else 0

    @property
    def stat(self) -> FileStat | None:
        """From when it was opened."""
        return self._stat

    def is_in_place(self) -> bool:
        """Whether the path still names the file that it did."""
        return self._look() == self._stat

    def _look(self) -> FileStat | None:
        return self._fs.stat(self.path)

    def release(self) -> None:
        """Stops holding the file open. Each read then opens it, and raises if it was replaced."""
        self._held = None

    def close(self) -> None:
        self._closed, self._held = True, None

    def require(self, offset: int, size: int, subject: Subject) -> None:
        """Checks that the file can back a range, before anything is allocated for it."""
        if not self.exists:
            wording = "{reason}; it holds {subject}"
            raise subject.error(MissingFileError, self.path, "this file is missing", wording)
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.cut_off(offset, size, self.size, subject)

    def read(self, offset: int, size: int, subject: Subject) -> bytearray:
        self.require(offset, size, subject)
        data = bytearray(size)
        self.read_into(offset, memoryview(data), subject)
        return data

    def read_into(self, offset: int, buffer: memoryview, subject: Subject) -> None:
        file, done = self.file(), 0
        while done < len(buffer):
            count = file.read_some(offset + done, buffer[done:])
            if not count:
                raise self.cut_off(offset, len(buffer), file.stat().size, subject)
            done += count

    def map(self, offset: int, size: int, subject: Subject) -> mmap.mmap:
        if not self.abilities.map:
            raise subject.error(
                UnimplementedError, self.path, "cannot be mapped from this storage; use read()"
            )
        file = self.file()
        if offset + size > (end := file.stat().size):
            raise self.cut_off(offset, size, end, subject)
        return file.map()

    def damage(self, subject: Subject, fault: str, offset: int, size: int) -> DataLossError:
        if is_lfs_pointer(head := self.head()):
            wording = "cannot read {subject}: {reason}"
            return subject.error(DataLossError, self.path, what_is(head, self.path), wording)
        return subject.error(DataLossError, self.path, f"{fault} (bytes {offset}-{offset + size})")

    def head(self) -> bytes:
        """Its first bytes, to tell what it is. Unlike `read`, it takes whatever is there."""
        return self.file().read_start(SNIFF_BYTES)

    def checked_head(self) -> bytes:
        """Raises if the file is only what a failed download or clone leaves."""
        if is_no_data(head := self.head()):
            raise DataLossError(what_is(head, self.path), path=self.path)
        return head

    def cut_off(self, offset: int, size: int, end: int, subject: Subject) -> DataLossError:
        fault = f"lies outside the file, which has {end} bytes and may have been cut off"
        error = self.damage(subject, fault, offset, size)
        error.error_code = OUT_OF_RANGE
        return error

    def file(self) -> ReadableFile:
        """If it is not held, it is opened for as long as the caller refers to it."""
        if file := self._held:
            return file
        if self._closed:
            raise InvalidArgumentError("the checkpoint is closed", path=self.path)
        file = self._fs.open(self.path)
        if file is None or file.stat() != self._stat:
            raise was_replaced(self.path, ", and there were too many files to hold it open")
        return file


class _Absent(SourceFile):
    """A file that is known to be missing, so that no time goes on looking for it."""

    def _look(self) -> None:
        return None
