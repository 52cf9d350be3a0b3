"""Builds limit.c, and runs it in each way that could be the fastest."""

import contextlib
import ctypes
import functools
import os
import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
KIB, MIB = 1 << 10, 1 << 20
CPUS = min(len(os.sched_getaffinity(0)), 8)
# Flags, threads, and the bytes of a segment and of a step.
BUFFERED_WRITE, BUFFERED_READ = (0, CPUS, 512 * KIB, 512 * KIB), (0, CPUS, 2 * MIB, 256 * KIB)
LONG_READ, DIRECT = (0, CPUS, 16 * MIB, 16 * MIB), (os.O_DIRECT, 8, 4 * MIB, 4 * MIB)


def aligned_empty(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 2 * MIB, np.uint8)
    return memory[-memory.ctypes.data % (2 * MIB) :][:size].view(dtype).reshape(shape)


class Limit:
    def __init__(self, folder):
        command = ["cc", "-O3", "-shared", "-fPIC", "-pthread", f"-I{ROOT}/tsckpt/_kernels"]
        subprocess.run([*command, ROOT / "bench/limit.c", "-o", folder / "limit.so"], check=True)
        self._move = ctypes.CDLL(folder / "limit.so").move
        size, number, address = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
        self._move.argtypes = (number, number, address, size, number, size, size)
        self._has_direct_io = False
        with contextlib.suppress(OSError):
            os.close(os.open(folder / "limit.so", os.O_RDONLY | os.O_DIRECT))
            self._has_direct_io = True

    def savers(self, path, array, durable):
        """`array` is from `aligned_empty`. Each gives a map of the file."""

        def save(way):
            self._run(path, os.O_WRONLY | os.O_CREAT, array, way, durable)
            return np.memmap(path, array.dtype, "r", shape=array.shape)

        return [functools.partial(save, way) for way in self._usable(BUFFERED_WRITE, DIRECT)]

    def loaders(self, path, shape, dtype, is_cached):
        def load(way):
            self._run(path, os.O_RDONLY, array := aligned_empty(shape, dtype), way, False)
            return array

        ways = self._usable(BUFFERED_READ if is_cached else LONG_READ, DIRECT)
        return [functools.partial(load, way) for way in ways]

    def _usable(self, *ways):
        return [way for way in ways if way is not DIRECT or self._has_direct_io]

    def _run(self, path, access, array, way, sync):
        descriptor = os.open(path, access | way[0])
        memory = array.ctypes.data, array.nbytes
        assert not self._move(descriptor, access != os.O_RDONLY, *memory, *way[1:])
        if sync:
            os.fsync(descriptor)
        os.close(descriptor)
