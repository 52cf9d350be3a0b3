"""The calls on file descriptors that differ between systems, for Linux and macOS."""

import contextlib
import ctypes
import os
import sys

assert sys.platform != "win32"
import fcntl
import resource

SYNC_FLAGS = os.O_RDONLY  # to open a file or folder only to sync it
_SYNC_FILE_RANGE_WAIT, _SYNC_FILE_RANGE_WRITE = 1, 2

if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    _libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


def open_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o666)  # or a named pipe would wait for a writer


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [buffer], offset)


write_at = os.pwrite


def is_cached(descriptor: int, offset: int) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(
            OSError, AttributeError
        ):  # an old kernel, or a Python built for one
            return os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    return False


def reserve(descriptor: int, offset: int, size: int) -> None:
    if sys.platform == "linux":  # posix_fallocate would write zeros where this is unsupported
        _libc.fallocate(descriptor, 0, offset, size)


def write_back(descriptor: int, offset: int, size: int, wait: bool) -> None:
    if sys.platform == "linux":
        action = _SYNC_FILE_RANGE_WAIT if wait else _SYNC_FILE_RANGE_WRITE
        if _libc.sync_file_range(descriptor, offset, size, action) and wait:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def lock(descriptor: int, wait: bool) -> None:
    """Raises BlockingIOError if it would have to wait, and may not."""
    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def max_open_files() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
