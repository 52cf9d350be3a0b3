"""The system-specific file and process calls, for Linux and macOS."""

import contextlib
import ctypes
import mmap
import os
import stat
import sys
from pathlib import Path

from tsckpt._storage.base import Permissions

assert sys.platform != "win32"
import fcntl
import resource

HAS_POSITIONED_IO = True
HAS_DIRECT_IO = sys.platform == "linux"
SYNC_FLAGS = os.O_RDONLY  # to open a file or folder only to sync it
_SYNC_FILE_RANGE_WAIT, _SYNC_FILE_RANGE_WRITE = 1, 2
_ACL = "system.posix_acl_access"
_RWF_NOWAIT = 8  # `os` lacks it if Python was built for an old kernel

if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    _libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


def open_file(path: str, flags: int) -> int:
    try:  # without O_NONBLOCK, a named pipe would wait for a writer
        return os.open(path, flags | os.O_NONBLOCK, 0o666)
    except BlockingIOError:  # Samba or NFS holds a lease: wait for the kernel to break it
        return os.open(path, flags, 0o666)


def direct_open_args(descriptor: int, flags: int) -> tuple[str, int]:
    """Return a path and flags that reopen a file for direct I/O, even if it has been unlinked."""
    if sys.platform == "linux":
        return f"/proc/self/fd/{descriptor}", flags & os.O_ACCMODE | os.O_DIRECT
    raise OSError("this system has no direct I/O")


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [buffer], offset)


write_at = os.pwrite


def is_cached(descriptor: int, offset: int) -> bool:
    """Return whether the byte at `offset` is in the page cache, or True if that is unknown.

    Bypassing the cache by mistake is the costlier error. `mincore` says yes for any file that this
    user may not write. `RWF_NOWAIT` has no such flaw, but many file systems lack it, and a miss
    starts to fetch the page. So it is asked second.
    """
    if sys.platform == "linux":
        state, page = ctypes.create_string_buffer(b"\1", 1), offset - offset % mmap.PAGESIZE
        address = _libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, page)
        if address != ctypes.c_void_p(-1).value:
            _libc.mincore(address, 1, state)
            _libc.munmap(address, 1)
        if not state.raw[0] & 1:
            return False
        try:
            os.preadv(descriptor, [bytearray(1)], offset, _RWF_NOWAIT)
        except (OSError, NotImplementedError) as error:
            return not isinstance(error, BlockingIOError)
    return True


def reserve(descriptor: int, offset: int, size: int) -> None:
    if sys.platform == "linux":  # posix_fallocate would write zeros where this is unsupported
        _libc.fallocate(descriptor, 0, offset, size)


def write_back(descriptor: int, offset: int, size: int, wait: bool) -> None:
    """Start writing a range to disk, or with `wait`, wait for that to finish. Linux only."""
    if sys.platform == "linux":
        action = _SYNC_FILE_RANGE_WAIT if wait else _SYNC_FILE_RANGE_WRITE
        if _libc.sync_file_range(descriptor, offset, size, action) and wait:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # fsync does not flush the drive's cache on macOS
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def try_lock(descriptor: int) -> None:
    """Lock the file exclusively, or raise `OSError` at once."""
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def permissions_of(path: str) -> Permissions | None:
    status, acl = os.stat(path), None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            acl = os.getxattr(path, _ACL)
    is_file = stat.S_ISREG(status.st_mode)
    return Permissions(status.st_mode & 0o777, status.st_gid, acl) if is_file else None


def set_permissions(path: str, permissions: Permissions) -> None:
    if permissions == permissions_of(path):
        return
    with contextlib.suppress(OSError):
        os.chown(path, -1, permissions.group)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if permissions.acl:
                os.setxattr(path, _ACL, permissions.acl)
            else:
                os.removexattr(path, _ACL)
    os.chmod(path, permissions.mode)


def boot_and_namespace() -> tuple[str, str]:
    """Return the boot ID and the PID namespace, or empty strings if they are unknown.

    They distinguish machines, and containers on one machine, that share a host name.
    """
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    return "", ""


def is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        return True
    with contextlib.suppress(OSError):  # a zombie accepts signals too
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return True


def max_open_files() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
