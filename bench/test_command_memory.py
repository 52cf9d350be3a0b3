"""The commands on 4 GiB, of which one tensor is half. Memory is the whole process's peak."""

import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import tsckpt
from bench.race import record
from bench.report import Result

pytestmark = pytest.mark.large

MAX_MEMORY = 256 << 20
# The child reports its own peak, since `wait4` would count the memory of this process too.
COMMAND = """
import sys, tsckpt.cli
status = tsckpt.cli.main(sys.argv[1:])
print(open("/proc/self/status").read(), "exit", status)
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for name, seed in ("a", 0), ("b", 1):
        row = np.random.default_rng(seed).random(1 << 15, np.float32)
        rows = {"large": 1 << 14} | {f"layer_{i}": 1 << 8 for i in range(64)}
        tsckpt.save(
            folder / name, {k: np.broadcast_to(row, (n, len(row))) for k, n in rows.items()}
        )
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("verify a --finite", 0),
        ("diff a b", 1),
        ("average a b --out out/mean", 0),
        ("convert a out/v2 --cast bfloat16", 0),
        ("convert a out/v1 --format v1", 0),
        ("convert a out/a.safetensors", 0),
        ("convert a out/a.npz", 0),
    ],
)
def test_memory(inputs, words, status):
    command = [sys.executable, "-c", COMMAND, *words.split()]
    start = time.perf_counter()
    output = subprocess.check_output(command, cwd=inputs, text=True)
    seconds = time.perf_counter() - start
    assert output.endswith(f"exit {status}\n")
    if written := re.search(r"out/\S+", words):
        last_row = tsckpt.tools.show(inputs / written[0], "large", -1)
        assert last_row.mean == pytest.approx(0.5, abs=0.01)
        shutil.rmtree(inputs / "out")
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", output)[1]) << 10
    record(Result(f"`tsckpt {words}`", seconds, [], peak, MAX_MEMORY))
