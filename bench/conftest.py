"""The `race` fixture, which times tsckpt and its peers in turns, and the table of results."""

import gc
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from bench.report import Result, chart, print_table

ROUNDS = 5
RESULTS = []
CHART = Path("build/speed.svg")


class Peer(NamedTuple):
    name: str
    run: Callable
    target: float | None = None  # how many times as fast tsckpt should be


def _memory(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def _growth_of(run):
    """By how much the process grew during a run, beyond what it still holds as the result."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, result = _memory("VmRSS"), run()
    if isinstance(result, dict):
        result = list(result.values())
    arrays = result if isinstance(result, list) else [result]
    return max(_memory("VmHWM") - before - sum(getattr(a, "nbytes", 0) for a in arrays), 0)


@pytest.fixture
def race(benchmark):
    def race(
        work, ours, peers, check, prepare=lambda: None, rounds=ROUNDS, memory=False, touched=3 << 30
    ):
        """Untimed, `prepare` precedes each run and `check` sees each one's first result.

        A virtual machine may hand idle memory back to its host, and then take ten times as long to
        touch it. So before every run, whoever's it is, `touched` bytes are touched and freed.
        """
        times = {peer.name: [] for peer in peers}
        kept = []  # so that nobody is timed freeing a result

        def get_ready():
            kept.clear()
            prepare()
            gc.collect()
            np.ones(touched, np.uint8)

        def run_peers():
            for peer in peers:
                get_ready()
                start = time.perf_counter()
                kept.append(peer.run())
                times[peer.name].append(time.perf_counter() - start)
            get_ready()

        os.sync()  # or the set-up's writes would compete
        for run in ours, *(peer.run for peer in peers):
            get_ready()
            check(run())
        benchmark.pedantic(lambda: kept.append(ours()), setup=run_peers, rounds=rounds)
        get_ready()
        growth = _growth_of(ours) if memory else None
        medians = [(p.name, statistics.median(times[p.name]), p.target) for p in peers]
        benchmark.extra_info["peers"] = medians
        RESULTS.append(Result(work, benchmark.stats["median"], medians, growth))

    return race


@pytest.fixture
def folder(tmp_path):
    """Removed at once, since pytest would keep gigabytes from the last three runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def path(folder):
    return str(folder / "model")


@pytest.fixture
def empty_folder(folder):
    """Deletes the last run's files and waits for the disk, so that nobody is timed doing it."""

    def empty():
        for file in folder.iterdir():
            file.unlink()
        os.sync()

    return empty


@pytest.fixture(scope="session")
def tf():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return pytest.importorskip("tensorflow")


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section("medians, and how many times as fast tsckpt is")
        print_table(RESULTS, terminalreporter.write_line)
        CHART.parent.mkdir(exist_ok=True)
        CHART.write_text(chart(RESULTS))
        terminalreporter.write_line(f"The chart is in {CHART}.")
