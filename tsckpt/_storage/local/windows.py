"""The functions of `posix.py`, for Windows."""

import ctypes
import os
import sys
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID
from typing import Any

import numpy as np

from tsckpt._storage.base import Permissions

assert sys.platform == "win32"
import msvcrt

HAS_POSITIONED_IO = HAS_DIRECT_IO = False
SYNC_FLAGS = os.O_RDWR
_GENERIC_READ, _GENERIC_WRITE, _SHARE_ALL = 0x8000_0000, 0x4000_0000, 7
_FOLDERS_TOO = 0x0200_0000  # FILE_FLAG_BACKUP_SEMANTICS, which allows opening a folder
_DISPOSITIONS = {os.O_CREAT | os.O_EXCL: 1, 0: 3, os.O_CREAT: 4}  # new, existing, either
_ERROR_HANDLE_EOF = 38
_MAX_TRANSFER_BYTES = 1 << 30
_MAX_DESCRIPTORS = 8192  # of the C runtime
_SYNCHRONIZE, _ERROR_INVALID_PARAMETER, _WAIT_TIMEOUT = 0x10_0000, 87, 258

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_kernel32.CreateFileW.restype = HANDLE
_kernel32.OpenProcess.restype = HANDLE
_kernel32.ReadFile.argtypes = _kernel32.WriteFile.argtypes = (HANDLE, LPVOID, DWORD, LPVOID, LPVOID)


class _Overlapped(ctypes.Structure):
    """Windows's OVERLAPPED, which gives a read or a write its offset."""

    _fields_ = (("internal", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


def open_file(path: str, flags: int) -> int:
    """Open a file so that, unlike with `os.open`, it can be renamed or removed while open."""
    access = _GENERIC_READ | (_GENERIC_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0)
    disposition = _DISPOSITIONS[flags & (os.O_CREAT | os.O_EXCL)]
    handle = _kernel32.CreateFileW(path, access, _SHARE_ALL, None, disposition, _FOLDERS_TOO, None)
    if handle == HANDLE(-1).value:
        # An exception in a local variable would form a cycle that keeps callers' tensors alive.
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code), path, code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def direct_open_args(descriptor: int, flags: int) -> tuple[str, int]:
    raise OSError("this system has no direct I/O")


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return _transfer(_kernel32.ReadFile, descriptor, buffer, offset)


def write_at(descriptor: int, data: memoryview, offset: int) -> int:
    return _transfer(_kernel32.WriteFile, descriptor, data, offset)


def _transfer(function: Any, descriptor: int, memory: memoryview, offset: int) -> int:
    array, done = np.frombuffer(memory, np.uint8)[:_MAX_TRANSFER_BYTES], DWORD()
    results = ctypes.byref(done), ctypes.byref(_Overlapped(offset=offset))
    succeeded = function(msvcrt.get_osfhandle(descriptor), array.ctypes.data, len(array), *results)
    if not succeeded and (code := ctypes.get_last_error()) != _ERROR_HANDLE_EOF:
        raise ctypes.WinError(code)
    return done.value


def is_cached(descriptor: int, offset: int) -> bool:
    return True


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Do nothing: only Linux takes this hint."""


def write_back(descriptor: int, offset: int, size: int, wait: bool) -> None:
    """Do nothing: only Linux takes this hint."""


sync = os.fsync


def try_lock(descriptor: int) -> None:
    msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)


def permissions_of(path: str) -> Permissions | None:
    """Return None: a new file inherits its folder's ACL, so there is nothing to preserve."""
    return None


def set_permissions(path: str, permissions: Permissions) -> None:
    """Do nothing: `permissions_of` never returns permissions."""


def boot_and_namespace() -> tuple[str, str]:
    return "", ""


def is_running(process: int) -> bool:
    if not (handle := _kernel32.OpenProcess(_SYNCHRONIZE, False, DWORD(process))):
        return ctypes.get_last_error() != _ERROR_INVALID_PARAMETER
    try:
        return bool(_kernel32.WaitForSingleObject(HANDLE(handle), 0) == _WAIT_TIMEOUT)
    finally:
        _kernel32.CloseHandle(HANDLE(handle))


def max_open_files() -> int:
    return _MAX_DESCRIPTORS
