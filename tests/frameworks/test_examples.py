import random
import re
import subprocess
import time

import pytest

import tsckpt
from tests.frameworks.support import assert_tensorflow_reads
from tests.states import exactly
from tests.test_examples import EXAMPLES, command, run

NAMES = ["train_pytorch.py", "train_flax.py"]


@pytest.mark.parametrize("name", NAMES)
def test_few_lines_are_about_checkpoints(name):
    lines = (EXAMPLES / name).read_text().splitlines()
    assert len([line for line in lines if re.search(r"manager|^state|% 10", line)]) <= 6


@pytest.mark.parametrize("name", NAMES)
def test_a_run_ends_the_same_however_often_it_is_killed(tf, tmp_path, name):
    expected, rng, starts = run(name, tmp_path / "calm")[-1], random.Random(0), []
    manager = tsckpt.CheckpointManager(rough := tmp_path / "rough")
    for _ in range(3):
        with subprocess.Popen(command(name, rough), stdout=subprocess.PIPE) as process:
            starts.append(int(process.stdout.readline().split()[-1]))
            while process.poll() is None and (manager.latest_step() or 0) == starts[-1]:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
    assert 0 < starts[1] < starts[2] < 1000
    assert run(name, rough)[-1] == expected
    states = [exactly(tsckpt.load(folder, nested=True)) for folder in (rough, tmp_path / "calm")]
    assert states[0] == states[1]
    assert_tensorflow_reads(tf, rough)
