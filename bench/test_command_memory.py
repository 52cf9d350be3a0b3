"""The commands on 4 GiB, of which one tensor is half. Memory is the whole process's peak."""

import re
import shutil

import numpy as np
import pytest

import tsckpt
from bench.commands import measured
from bench.race import record

pytestmark = pytest.mark.large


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
    result = measured(words, inputs, status)
    if written := re.search(r"out/\S+", words):
        last_row = tsckpt.tools.show(inputs / written[0], "large", -1)
        assert last_row.mean == pytest.approx(0.5, abs=0.01)
        shutil.rmtree(inputs / "out")
    record(result)
