"""The file system interface.

Every I/O call in tsckpt goes through these methods, or is a read or write on a descriptor that one
of them returned. Code outside `_storage` checks a file system's `abilities`, never its type.
"""

import mmap
from typing import NamedTuple, Protocol, Self

from tsckpt._core.errors import UnimplementedError


class Abilities(NamedTuple):
    """What a file system can do beyond reading, creating, listing and removing files."""

    rename: bool  # atomically, replacing the target; without it, files must be copied
    link: bool  # hard links; a particular disk may still refuse
    lock: bool  # locks that are released when their process dies
    map: bool  # memory mapping
    direct_io: bool  # bypassing the page cache; `direct` may still refuse for a particular file
    write_in_any_order: bool  # and so from several threads; some mounts still refuse
    create_whole: bool  # a new file appears, replacing any old one, only when it is closed
    publish_by_rename: bool  # no `rename`, and partial uploads are visible, but has `try_rename`
    exact_names: bool  # a file is found only under the exact name that a listing shows
    follow_paths_outside: bool  # a path stored in a file may lead out of that file's folder
    reads_at_once: int | None  # the concurrent requests that saturate it; None for a disk
    writes_at_once: int  # the files that a commit may upload, copy or remove concurrently
    copy_on_server: bool  # `copy` moves no data through this machine
    min_threaded_bytes: int  # a smaller read costs less than handing it to another thread


class FileStat(NamedTuple):
    """A file's identity and size. It differs for any file that later takes the same name."""

    device: int
    inode: int
    size: int
    modified: int  # in nanoseconds since 1970, or 0 if unknown
    is_file: bool
    is_folder: bool


class Permissions(NamedTuple):
    """A file's permissions."""

    mode: int
    group: int
    acl: bytes | None


class OpenFile(Protocol):
    """The optional fast paths of an open file, which the engine uses instead of its methods."""

    def descriptor(self) -> int | None:
        """Return a descriptor for `pread` and `pwrite`, or None if the methods must be used."""
        return None

    def direct(self) -> Self | None:
        """Open the same file again for direct I/O, or return None. Needs the ability `direct_io`.

        Offsets, sizes and addresses should be multiples of the page size.
        """
        return None


class ReadableFile(OpenFile, Protocol):
    """A file open for reading. Reads return the version that was opened, or raise."""

    def stat(self) -> FileStat:
        """Return the stat of the opened file, even if its name now refers to another."""

    def can_stay_open(self) -> bool:
        """Return whether the process can spare the descriptor to keep this file open."""
        return True

    def read_some(self, offset: int, buffer: memoryview) -> int:
        """Read into the start of `buffer`, and return the count, which is 0 only at the end."""

    def read_start(self, size: int) -> bytes:
        """Return the first `size` bytes, or the whole file if it is shorter."""
        buffer, done = memoryview(bytearray(size)), 0
        while done < size and (count := self.read_some(done, buffer[done:])):
            done += count
        return bytes(buffer[:done])

    def is_cached(self, offset: int) -> bool:
        """Return whether the byte at `offset` seems readable without disk or network I/O."""

    def map(self) -> mmap.mmap:
        """Map the whole file, read-only. Needs the ability `map`."""
        raise UnimplementedError("this storage cannot map a file")


class WritableFile(OpenFile, Protocol):
    """A new file. Writes must be sequential, unless the ability `write_in_any_order` is set."""

    def write_some(self, offset: int, data: memoryview) -> int:
        """Write some or all of `data` at `offset`, and return the count."""

    def reserve(self, offset: int, size: int) -> None:
        """Preallocate a range. This is only a hint: the later writes report any failure."""
        return None

    def start_writeback(self, offset: int, size: int) -> None:
        """Start writing a range to disk. This is only a hint: `sync` reports any failure."""
        return None

    def await_writeback(self, offset: int, size: int) -> None:
        """Wait for `start_writeback` to finish. A failure is raised here, and not by `sync`."""
        return None

    def end_writes(self) -> None:
        """Start sending the rest, as no more will be written. This is only a hint."""
        return None

    def sync(self) -> None:
        """Make the written bytes survive a power loss, at the latest once the file is closed."""
        return None

    def close(self) -> None:
        """Complete the file, so that others can read it."""

    def abandon(self) -> None:
        """Release a file that may be incomplete. The caller must remove whatever was written."""


class LockFile(Protocol):
    """An open file that can be locked exclusively."""

    def try_lock(self) -> bool:
        """Take the lock. Return False if another holds it, or if this mount has no locks."""

    def close(self) -> None:
        """Release the lock."""


class ReadableFileSystem(Protocol):
    """What reading needs of a file system. A `Listing` is one too."""

    abilities: Abilities

    def address(self, path: str) -> str:
        """Return the path as a user would give it, with the URL parts that `connect` removed."""
        return path

    def stat(self, path: str) -> FileStat | None:
        """Return the current, uncached stat of `path`, or None if it does not exist."""

    def is_file(self, path: str) -> bool:
        return (stat := self.stat(path)) is not None and stat.is_file

    def is_folder(self, path: str) -> bool:
        return (stat := self.stat(path)) is not None and stat.is_folder

    def is_within(self, path: str, folder: str) -> bool:
        """Return whether `path` is under `folder`, once ".." and links are resolved."""

    def names_in(self, folder: str, starts: tuple[str, ...] = ("",)) -> list[str]:
        """List the names in `folder` that begin with one of `starts`, in any order.

        A folder that does not exist is listed as empty.
        """

    def glob(self, pattern: str) -> list[str]:
        """Return the matching paths, sorted. Every other method takes its paths literally."""

    def open(self, path: str) -> ReadableFile | None:
        """Open a file for reading, or return None if it does not exist."""

    def read_start(self, path: str, size: int) -> bytes | None:
        """Return at least the first `size` bytes of a file, or None if there is no such file.

        A shorter file is returned whole. The bytes all come from one version of the file.
        """


class FileSystem(ReadableFileSystem, Protocol):
    """A local or remote file system. It is picklable, thread-safe and fork-safe.

    A method that needs an ability raises `UnimplementedError` without it. Idempotent calls are
    retried after a transient error, and such an error is never reported as a missing file.
    """

    def serves(self, path: str) -> bool:
        """Return whether `path` is of the kind, local or URL, that this file system serves."""

    def create(self, path: str) -> WritableFile:
        """Create a file for writing. With the ability `rename`, the name must not exist yet."""

    def touch(self, path: str) -> None:
        """Create a file whose content is irrelevant, or change the stat of an existing one."""

    def permissions(self, path: str) -> Permissions | None:
        """Return a file's permissions, or None if it is missing or the storage has none."""
        return None

    def set_permissions(self, path: str, permissions: Permissions) -> None:
        """Set a file's permissions, as far as the file system and this user's rights allow."""
        return None

    def remove(self, path: str) -> None:
        """Remove a file, if it exists."""

    def make_folder(self, folder: str) -> None:
        """Create a folder in an existing parent. Raise `FileExistsError` if it exists already."""

    def remove_folder(self, folder: str) -> None:
        """Remove a folder if it is empty. May raise `OSError` if it is missing or not empty."""

    def invalidate_listings(self, folder: str) -> None:
        """Drop the listings of a changed folder that other code in this process has cached."""
        return None

    def sync_file(self, path: str) -> None:
        """Make the bytes of a file that someone else wrote survive a power loss."""

    def sync_folder(self, folder: str) -> None:
        """Make the folder's current entries survive a power loss."""

    def rename(self, source: str, target: str) -> None:
        """Rename a file atomically, replacing any `target`. Needs the ability `rename`."""
        raise UnimplementedError("this storage cannot rename a file", path=source)

    def try_rename(self, source: str, target: str) -> bool:
        """Rename a file, replacing any `target`. Return False if the server refuses."""
        return False

    def put(self, path: str, content: bytes | bytearray) -> None:
        """Write a whole file. Without the ability `rename`, this replaces write-then-rename."""
        raise UnimplementedError("this storage cannot write a file in one step", path=path)

    def copy(self, source: str, target: str) -> None:
        """Copy a file, where `rename` is lacking. The target appears whole or not at all."""
        raise UnimplementedError("this storage cannot copy a file in one step", path=source)

    def link(self, source: str, target: str) -> bool:
        """Create a hard link. Return False if that cannot be done."""
        return False

    def open_lock(self, path: str) -> LockFile:
        """Open an existing file in order to lock it. Needs the ability `lock`."""
        raise UnimplementedError("this storage has no locks", path=path)
