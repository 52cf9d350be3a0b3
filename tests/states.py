"""States with every kind of value, and comparing them down to their types."""

import argparse
import collections
import dataclasses
import struct
import threading
import types
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np

from tests.support import bits
from tsckpt import Piece

W = np.arange(36.0).reshape(6, 6)


def every_kind_of_state():
    """The sample in fixtures/states holds this, so it must stay as it is."""
    return {
        "array": np.arange(6, dtype=np.float32).reshape(2, 3),
        "scalars": {"i": -7, "f": 0.1, "b": True, "c": 1j, "s": "é", "raw": b"\xff"},
        "numpy": {"half": np.float16(1.5), "flag": np.True_, "mixed": [np.int8(1), 2.5]},
        "constants": [None, 2**127 + 1, "\udcff", range(1, 9, 2), {1, "a"}, frozenset([(0.5,)])],
        "paths": (Path("a/b"), PurePosixPath("/c"), PureWindowsPath("C:\\d")),
        "lists": [[1, 2], (0, 0.5, True), [[], []], [(1, 2), [3, 4]], ["a", b"b"], bytearray(1)],
        "keys": {1: 1, None: 2, 0.5: 3, (1, "a"): 4, b"b": 5, False: 6, "a/b": 7, 1j: 8, "": {}},
        "ordered": collections.OrderedDict(z=1, a=2),
        "counter": collections.Counter({30: 1, 80: 2}),
        "recent": collections.deque([0.5, np.ones(1)], 3),
        "record": argparse.Namespace(rate=0.1, more=types.SimpleNamespace(name=None)),
    }


def pytorch_sample():
    """What the files in fixtures/pytorch hold, with arrays for their tensors."""
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    model = {"w": grid, "tied": grid, "turned": grid.T, "row": grid[2], "corner": grid[1::2, 3:5]}
    return {
        "model": collections.OrderedDict(model),
        "others": [np.int16([1, -2]), np.array(1j, np.complex64), np.zeros((0, 2))],
        "repeated": np.broadcast_to(np.arange(3), (2, 3)),
        "optimizer": {"state": {0: {"step": 4}}, "param_groups": [{"betas": (0.5, 0.25)}]},
        "plain": [None, 2**70, [0.5, "é", b"\xff"], bytearray(1), {1}, range(3), 1j],
        "arrays": {
            "numbers": np.arange(6, dtype=np.uint16).reshape(2, 3),
            "words": np.array(["é"]),
            "best": np.float32(0.5),
        },
        "args": argparse.Namespace(out=PurePosixPath("/runs"), seen=collections.Counter(a=1)),
        "recent": collections.deque([0.5], 3),
    }


def exactly(value):
    """Equal for two states only if their classes, orders and bits are."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), bits(value)
    if isinstance(value, Mapping):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), list(map(exactly, value))
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(exactly, value)))
    if dataclasses.is_dataclass(value) or type(value).__name__.endswith("Namespace"):
        return type(value), exactly(vars(value))
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


class Stateful:
    def __init__(self, state):
        self.state, self.loads = state, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.loads = state, self.loads + 1


def rows(group, array=W):
    """A rank's piece of an array."""
    start, stop = (len(array) * rank // group.size for rank in (group.rank, group.rank + 1))
    return Piece(array[start:stop].copy(), shape=array.shape, start=(start, 0))


class ThreadRank:
    """One rank of a group whose ranks are threads. It raises where a real one would hang."""

    def __init__(self, rank, messages, barrier):
        self.rank, self.size, self._messages, self._barrier = rank, len(messages), messages, barrier

    def allgather(self, message):
        self._messages[self.rank] = message
        self._barrier.wait()
        gathered = list(self._messages)
        self._barrier.wait()
        return gathered


def on_ranks(size, work):
    """What `work(group)` gives or raises on each rank."""
    messages, barrier = [None] * size, threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, ThreadRank(rank, messages, barrier)) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]


def on_all(size, work):
    """What `work(group)` gives on each rank. It must not raise on any."""
    results = on_ranks(size, work)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def orbax_sample():
    """What the samples of Orbax hold. It sorts keys, and its tuples come back as lists."""
    weights = (np.arange(4096, dtype=np.uint32) * 2654435761 % 1021).astype(np.float32)
    return {
        "empty": {},
        "flag": True,
        "layers": [np.zeros(3, np.int32), None, {"a.b": np.ones((2, 1), ml_dtypes.bfloat16)}],
        "name": "é",
        "params": {"w": weights.reshape(64, 64)},
        "rate": 0.1,
        "scale": np.float32(2),
        "step": 7,
    }
