import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same

EXAMPLES = Path(__file__).parents[1] / "examples"


def command(name, *arguments):
    return [sys.executable, EXAMPLES / name, *arguments]


def run(name, *arguments):
    return subprocess.check_output(command(name, *arguments), text=True).splitlines()


def test_demo():
    assert run("demo.py")[-1].endswith("equal to what was saved")


@pytest.mark.exhaustive
def test_training_ends_the_same_however_often_it_is_killed(tmp_path):
    expected, rng, starts = run("train.py", tmp_path / "calm")[-1], random.Random(0), []
    while len(starts) < 200 and (len(starts) < 12 or len(set(starts)) < 3):
        with subprocess.Popen(command("train.py", tmp_path / "rough"), stdout=-1) as process:
            starts.append(int(process.stdout.readline().split()[-1]))
            time.sleep(rng.uniform(0, 0.004 * len(starts)))
            process.kill()
    assert any(0 < start < 600 for start in starts)
    assert run("train.py", tmp_path / "rough")[-1] == expected
    assert_same(tsckpt.load(tmp_path / "rough"), tsckpt.load(tmp_path / "calm"))


def test_resharding_and_tensorflow_restores_the_whole(tf, path):
    assert len(run("reshard.py", path)) == 3
    expected = np.arange(120_000, dtype=np.float32).reshape(400, 300)
    assert_same(tf.train.load_variable(path, "table"), expected)


def test_dask(path):
    pytest.importorskip("distributed")
    assert run("with_dask.py", path) == ["chunks (4000, 200) equal True"]
