"""What tsckpt needs of a file system. Every I/O call that it makes goes through these methods,
or is a read or a write on a descriptor that one of them gave.

Code above this folder never asks what kind of file system it has, only what that can do.
"""

import mmap
from typing import NamedTuple, Protocol, Self

from tsckpt._core.errors import UnimplementedError


class Abilities(NamedTuple):
    """What a file system can do beyond reading, creating, listing and removing files."""

    rename: bool  # in one step, over any file of that name; without it, files must be copied
    link: bool  # as a rule; a disk that is formatted without hard links may still refuse
    lock: bool  # with locks that end when their holder does
    map: bool
    direct_io: bool  # past the page cache, as a rule; `direct` says for each file
    write_in_any_order: bool  # and so on several threads; as a rule, for some mounts refuse
    create_whole: bool  # a new file shows only once it is closed, over any file of that name
    publish_by_rename: bool  # it lacks `rename`, shows uploads as they grow, but has `try_rename`
    exact_names: bool  # a file that is not listed under a name is not found under it either
    follow_paths_outside: bool  # whether a path in a file may lead out of that file's folder
    reads_at_once: int | None  # that keep it busy; None for one on each CPU
    min_threaded_bytes: int  # a smaller read costs less than handing it to another thread


class FileStat(NamedTuple):
    """Tells a file from any that later takes its name."""

    device: int
    inode: int
    size: int
    modified: int  # in nanoseconds since 1970, or 0 if that is not known
    is_file: bool
    is_folder: bool


class Access(NamedTuple):
    """Who may use a file."""

    mode: int
    group: int
    acl: bytes | None


class OpenFile(Protocol):
    """What lets the engine move a file's bytes faster than by calling its methods."""

    def descriptor(self) -> int | None:
        """On which `pread` and `pwrite` do what `read_some` and `write_some` do, if any."""
        return None

    def direct(self) -> Self | None:
        """The same file, opened again for direct I/O, if it can be. Needs the ability `direct_io`.

        Offsets, sizes and addresses should be multiples of the page size.
        """
        return None


class ReadableFile(OpenFile, Protocol):
    """An open file. It gives the bytes that it had when it was opened, or raises."""

    def stat(self) -> FileStat:
        """Of the file that was opened, whatever its name has come to mean."""

    def can_stay_open(self) -> bool:
        """Whether the process can spare what it takes."""
        return True

    def read_some(self, offset: int, buffer: memoryview) -> int:
        """Fills the start of the buffer and gives the count, which is 0 only at the file's end."""

    def read_start(self, size: int) -> bytes:
        """That many bytes, or as many as there are."""
        buffer, done = memoryview(bytearray(size)), 0
        while done < size and (count := self.read_some(done, buffer[done:])):
            done += count
        return bytes(buffer[:done])

    def is_cached(self, offset: int) -> bool:
        """Whether that byte seems to be in memory, so that reading it needs no disk or network."""

    def map(self) -> mmap.mmap:
        """All of the file, read-only. Needs the ability `map`."""
        raise UnimplementedError("this storage cannot map a file")


class WritableFile(OpenFile, Protocol):
    """A new file. Without `write_in_any_order`, each write must begin where the last one ended."""

    def write_some(self, offset: int, data: memoryview) -> int:
        """Writes the start of the data, and gives the count."""

    def reserve(self, offset: int, size: int) -> None:
        """A hint that saves allocating blocks write by write. Those writes report any failure."""
        return None

    def start_writeback(self, offset: int, size: int) -> None:
        """A hint that lets the disk work before `sync`, which reports any failure."""
        return None

    def await_writeback(self, offset: int, size: int) -> None:
        """Waits for what `start_writeback` began. A failure shows here, and not in `sync`."""
        return None

    def sync(self) -> None:
        """Sees to it that, once the file is closed, its bytes would outlast a power loss."""
        return None

    def close(self) -> None:
        """Completes the file, so that others can read it."""

    def abandon(self) -> None:
        """Lets go of a file that may be incomplete. The caller is to remove whatever is there."""


class LockFile(Protocol):
    """An open file that at most one holder has locked."""

    def try_lock(self) -> bool:
        """False if another holds the lock, or if this mount has no locks."""

    def close(self) -> None:
        """Gives up the lock."""


class FileSystem(Protocol):
    """Files and folders. It can be pickled, and threads and forked processes may share it.

    A method that needs an ability raises `UnimplementedError` without it. Calls that are safe to
    repeat outlast a passing fault, which is never reported as a file that is not there.
    """

    abilities: Abilities

    def address(self, path: str) -> str:
        """What a user would give to reach that path, with all that `connect` took off it."""
        return path

    def reaches(self, path: str) -> bool:
        """Whether the path is of the kind that this file system serves."""

    def stat(self, path: str) -> FileStat | None:
        """None if nothing is there. It is never an answer from a cache."""

    def is_file(self, path: str) -> bool:
        return (stat := self.stat(path)) is not None and stat.is_file

    def is_folder(self, path: str) -> bool:
        return (stat := self.stat(path)) is not None and stat.is_folder

    def is_within(self, path: str, folder: str) -> bool:
        """Whether the path lies in that folder or below it, once ".." and links are resolved."""

    def names_in(self, folder: str, starts: tuple[str, ...] = ("",)) -> list[str]:
        """Those with one of the starts, in any order. A folder that is not there has none."""

    def glob(self, pattern: str) -> list[str]:
        """The paths that match, sorted. Every other method takes its paths literally."""

    def open(self, path: str) -> ReadableFile | None:
        """None if nothing is there."""

    def read_start(self, path: str, size: int) -> bytes | None:
        """At least that much of one version of a file, or all of it. None if no file is there."""

    def create(self, path: str) -> WritableFile:
        """With the ability `rename`, the name must be new."""

    def touch(self, path: str) -> None:
        """Creates a file whose content means nothing, or gives it a new stamp."""

    def access(self, path: str) -> Access | None:
        """None if no file is there, or if files have no permissions of their own."""
        return None

    def grant(self, path: str, access: Access) -> None:
        """As far as the file system and this user's rights allow."""
        return None

    def remove(self, path: str) -> None:
        """Removes a file, if it is there."""

    def make_folder(self, folder: str) -> None:
        """Its parent must be there. Raises `FileExistsError` if another was first to make it."""

    def remove_folder(self, folder: str) -> None:
        """May raise `OSError` if it is not there, and leaves one that is not empty."""

    def sync_file(self, path: str) -> None:
        """Makes the bytes of a file that someone else wrote outlast a power loss."""

    def sync_folder(self, folder: str) -> None:
        """Makes the folder's names, as they are now, outlast a power loss."""

    def rename(self, source: str, target: str) -> None:
        """Needs the ability `rename`."""
        raise UnimplementedError("this storage cannot rename a file", path=source)

    def try_rename(self, source: str, target: str) -> bool:
        """Renames a file over any of that name. Returns False if the server refuses."""
        return False

    def put(self, path: str, content: bytes | bytearray) -> None:
        """Stands in for writing and renaming, where `rename` is lacking."""
        raise UnimplementedError("this storage cannot write a file in one step", path=path)

    def copy(self, source: str, target: str) -> None:
        """Stands in for `rename`, where that is lacking. The target appears whole or not at all."""
        raise UnimplementedError("this storage cannot copy a file in one step", path=source)

    def link(self, source: str, target: str) -> bool:
        """Gives a file a second name. False if that cannot be done."""
        return False

    def open_lock(self, path: str) -> LockFile:
        """Of a file that is there. Needs the ability `lock`."""
        raise UnimplementedError("this storage has no locks", path=path)
