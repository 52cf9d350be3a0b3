"""Times tsckpt and its peers in turns."""

import ctypes
import gc
import os
import random
import re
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


def race(*arguments, **options):
    record(measure(*arguments, **options))


def measure(
    work, ours, peers, check, prepare=lambda: None, rounds=5, touched=768 << 20, memory=False
):
    """Gives the best time of each, from turns in a shuffled order.

    Untimed, `prepare` precedes each run and `check` sees each one's first result. `memory` also
    measures tsckpt's growth, and may be a limit in bytes.

    A virtual machine may hand idle memory back to its host, and then take three times as long to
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
    seconds, *theirs = map(min, times)
    best = {}
    for peer, own in zip(peers, theirs, strict=True):
        best[peer.name] = min(own, best.get(peer.name, own))
    limit = {} if isinstance(memory, bool) else {"max_growth": memory}
    return Result(work, seconds, list(best.items()), growth, **limit)


def record(*results):
    """Adds results to the table, and fails if any is below its floor."""
    RESULTS.extend(results)
    if failures := [f"{one.work}: {failure}" for one in results for failure in one.failures()]:
        pytest.fail("\n".join(failures), pytrace=False)


def bytes_from_disk():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def release_freed_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def growth_of(run):
    """By how much the process grew during a run, beyond the arrays that it gave."""
    release_freed_memory()  # or it could be used again unseen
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
