"""Reads a checkpoint's file, and makes sure that every read sees the version that was opened."""

import functools
import mmap

from tsckpt._core.errors import (
    OUT_OF_RANGE,
    DataLossError,
    InvalidArgumentError,
    MissingFileError,
    Subject,
    UnimplementedError,
    replaced_file_error,
)
from tsckpt._core.future import map_on_threads
from tsckpt._core.sniff import SNIFF_BYTES, describe_file, is_failed_download, is_lfs_pointer
from tsckpt._storage.base import FileStat, ReadableFile, ReadableFileSystem
from tsckpt._storage.paths import split

_MANY_FILES = 100


class SourceFile:
    """One version of a file that is being read. `stat` is from the time it was opened.

    With `hold`, the file is kept open. That keeps it readable after it is replaced, but takes a
    descriptor. The `subject` argument of a method is what its errors name.
    """

    def __init__(self, fs: ReadableFileSystem, path: str, *, hold: bool = True) -> None:
        self.abilities, self.may_bypass_cache = fs.abilities, True
        self.path, self._fs, self._closed = path, fs, False
        self._held = fs.open(path) if hold else None
        if hold:
            self.stat = self._held.stat() if self._held else None
        else:
            self.stat = self._current_stat()

    @classmethod
    def many(
        cls, fs: ReadableFileSystem, paths: list[str], hold: bool = True
    ) -> list["SourceFile"]:
        """Open several files, and hold as many open as the process can spare descriptors for.

        A wrong shard count can name 99,999 files that do not exist. So once one of many files is
        missing, a listing of the folder decides which of the rest to open.
        """
        names_in = functools.cache(lambda folder: set(fs.names_in(folder)))
        lacks_any = False

        def open_one(path: str) -> SourceFile:
            nonlocal hold, lacks_any
            folder, name = split(path)
            if len(paths) > _MANY_FILES and lacks_any and name not in names_in(folder):
                return _MissingFile(fs, path, hold=False)
            source = cls(fs, path, hold=hold)
            if not source.exists:
                lacks_any = True
            if source._held and not source._held.can_stay_open():
                source._held, hold = None, False
            return source

        return map_on_threads(open_one, paths, fs.abilities.reads_at_once or 1)

    @property
    def is_open(self) -> bool:
        """Whether the file has been looked for, so that `stat` is known."""
        return True

    @property
    def exists(self) -> bool:
        return self.stat is not None and self.stat.is_file

    @property
    def size(self) -> int:
        return self.stat.size if self.stat else 0

    def is_unchanged(self) -> bool:
        """Return whether the path still refers to the file that was opened."""
        return self._current_stat() == self.stat

    def _current_stat(self) -> FileStat | None:
        return self._fs.stat(self.path)

    def release(self) -> None:
        """Stop holding the file open. Each read then reopens it, and raises if it was replaced."""
        self._held = None

    def close(self) -> None:
        self._closed, self._held = True, None

    def require(self, offset: int, size: int, subject: Subject) -> None:
        """Raise unless the file exists and contains the range. Call this before allocating."""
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
        """Map the whole file, after checking that it still contains the range."""
        if not self.abilities.map:
            raise subject.error(
                UnimplementedError, self.path, "cannot be mapped from this storage; use read()"
            )
        file = self.file()
        if offset + size > (end := file.stat().size):
            raise self.cut_off(offset, size, end, subject)
        return file.map()

    def damage(self, subject: Subject, fault: str, offset: int, size: int) -> DataLossError:
        """Return the error for a damaged range, or for a file that is only a Git LFS pointer."""
        if is_lfs_pointer(head := self.head()):
            wording = "cannot read {subject}: {reason}"
            return subject.error(DataLossError, self.path, describe_file(head, self.path), wording)
        return subject.error(DataLossError, self.path, f"{fault} (bytes {offset}-{offset + size})")

    def head(self) -> bytes:
        """Return the first bytes, to identify the file. Unlike `read`, accept a short file."""
        return self.file().read_start(SNIFF_BYTES)

    def checked_head(self) -> bytes:
        """Return `head()`, or raise if the file is the remnant of a failed download or clone."""
        if is_failed_download(head := self.head()):
            raise DataLossError(describe_file(head, self.path), path=self.path)
        return head

    def cut_off(self, offset: int, size: int, end: int, subject: Subject) -> DataLossError:
        """Return the error for a range that lies outside the file, which has `end` bytes."""
        fault = f"lies outside the file, which has {end} bytes and may have been cut off"
        error = self.damage(subject, fault, offset, size)
        error.error_code = OUT_OF_RANGE
        return error

    def file(self) -> ReadableFile:
        """Return the open file. If it is not held, reopen it for as long as the caller keeps it."""
        if file := self._held:
            return file
        if self._closed:
            raise InvalidArgumentError("the checkpoint is closed", path=self.path)
        file = self._fs.open(self.path)
        if file is None or file.stat() != self.stat:
            raise replaced_file_error(self.path, ", and there were too many files to hold it open")
        return file


class LazySourceFile(SourceFile):
    """A data file that is opened on first use, and only if its checkpoint's `index` is unchanged.

    Until then it costs no request, but neither does it outlast a save that replaces it.
    """

    def __init__(self, fs: ReadableFileSystem, path: str, index: SourceFile) -> None:
        self.abilities, self.may_bypass_cache = index.abilities, True
        self.path, self._fs, self._index = path, fs, index
        self._closed, self._held = False, None

    @functools.cached_property
    def stat(self) -> FileStat | None:  # type: ignore[override]
        (opened,) = SourceFile.many(self._fs, [self.path])
        if not self._index.is_unchanged():
            raise replaced_file_error(self._index.path)
        self._held = opened._held
        return opened.stat

    @property
    def is_open(self) -> bool:
        return "stat" in vars(self)

    def is_unchanged(self) -> bool:
        return not self.is_open or super().is_unchanged()


class MemorySourceFile(SourceFile):
    """Bytes that were decoded from another file, which its errors name."""

    def __init__(self, data: bytes, origin: SourceFile) -> None:
        self.abilities, self.may_bypass_cache = origin.abilities._replace(map=False), False
        self.path, self._closed, self._held = origin.path, False, _MemoryFile(data)
        self.stat = self._held.stat()


class _MemoryFile(ReadableFile):
    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)

    def stat(self) -> FileStat:
        return FileStat(0, 0, len(self._data), 0, is_file=True, is_folder=False)

    def read_some(self, offset: int, buffer: memoryview) -> int:
        data = self._data[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def is_cached(self, offset: int) -> bool:
        return True


class _MissingFile(SourceFile):
    """A file that is known to be missing, so no time is spent looking for it."""

    def _current_stat(self) -> None:
        return None
