"""Times tsckpt and its peers in turns."""

import ctypes
import gc
import os
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from bench.report import Result

RESULTS = []
_WARM_UP_BYTES = 4 << 20


class Peer(NamedTuple):
    """Of several with one name, the fastest counts."""

    name: str
    run: Callable
    target: float | None = None  # how many times as fast tsckpt should be
    or_within: float | None = None  # seconds of the peer's time, which meets the target too


def race(work, ours, peers, check, prepare=lambda: None, rounds=5, touched=768 << 20, memory=False):
    """Untimed, `prepare` precedes each run and `check` sees each one's first result.

    A virtual machine may hand idle memory back to its host, and then take ten times as long to
    touch it. So before every run, whoever's it is, `touched` bytes are touched and freed.
    """

    def get_ready():
        prepare()
        gc.collect()
        np.ones(touched, np.uint8)

    def seconds_of(run):
        get_ready()
        start = time.perf_counter()
        _result = run()  # so that nobody is timed freeing it
        return time.perf_counter() - start

    runs = [ours, *(peer.run for peer in peers)]
    os.sync()  # or the set-up's writes would compete
    gc.freeze()  # or a collection would cost whoever caused it a pass over all the frameworks
    try:
        for run in runs:
            get_ready()
            check(run())
        times, shuffle = [[] for _ in runs], random.Random(0).sample
        for _ in range(rounds):  # a run's time depends on what came before it
            for number in shuffle(range(len(runs)), len(runs)):
                times[number].append(seconds_of(runs[number]))
        prepare()
        growth = growth_of(ours) if memory else None
    finally:
        gc.unfreeze()
    seconds, *theirs = map(statistics.median, times)
    best = {}
    for peer, median in zip(peers, theirs, strict=True):
        if peer.name not in best or median < best[peer.name][1]:
            target = peer.target
            if peer.or_within:
                target = min(target, median / (median + peer.or_within))
            best[peer.name] = peer.name, median, target
    record(Result(work, seconds, list(best.values()), growth))


def record(result):
    RESULTS.append(result)
    if misses := result.misses():
        pytest.fail(f"{result.work}: {', '.join(misses)}", pytrace=False)


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def growth_of(run):
    """By how much the process grew during a run, beyond the arrays that it gave."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory could be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, result = _status("VmRSS"), run()
    if isinstance(result, dict):
        result = list(result.values())
    arrays = result if isinstance(result, list) else [result]
    size = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    return max(_status("VmHWM") - before - size, 0)


def warm(*paths):
    """Reads files into the page cache, where a durable save does not leave them."""
    buffer = bytearray(_WARM_UP_BYTES)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(*paths):
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
