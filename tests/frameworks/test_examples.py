import functools
import os
import random
import re
import subprocess
import sys
import time

import pytest

import tsckpt
from tests import manual
from tests.frameworks.support import FSDP2, JOBS, ON_LOOPBACK, assert_tensorflow_reads, free_port
from tests.states import exactly
from tests.test_examples import EXAMPLES, command, run

DOCS = EXAMPLES.parent / "docs"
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


@pytest.mark.parametrize("page", ["training.md", "pytorch.md", "jax.md"])
def test_a_pages_first_program_resumes(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for expected in None, 10:
        exec(manual.first_program(DOCS / page), names := {})
        assert (names["manager"].restored_step, names["state"]["step"]) == (expected, 10)


@pytest.mark.posix
@FSDP2
def test_the_manuals_distributed_job_resumes_on_other_rank_counts(tmp_path):
    def resumed_ranks(*launcher):
        command, env = [sys.executable, *launcher, "train.py"], os.environ | ON_LOOPBACK
        output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=300)
        return output.count("resumed at step 10")

    def torchrun(size):
        address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        return JOBS / "torchrun.py", f"--nproc-per-node={size}", *address

    (tmp_path / "train.py").write_text(manual.first_program(DOCS / "distributed.md"))
    assert resumed_ranks(*torchrun(2)) == 0
    with tsckpt.open(tmp_path / "run") as checkpoint:
        assert len(checkpoint["model/weight"].slices) == 2
    assert resumed_ranks(*torchrun(3)) == 3
    assert resumed_ranks() == 1


def test_the_gpu_benchmark_runs_on_the_cpu(tmp_path, monkeypatch):
    from bench import gpu

    monkeypatch.setattr(gpu, "GPT2", {"w": (300, 300), "b": (3,)})
    monkeypatch.setattr(gpu, "measure", functools.partial(gpu.measure, rounds=1, touched=0))
    monkeypatch.setattr(os, "sync", lambda: None)
    assert [len(result.peers) for result in gpu.races(tmp_path, "cpu")] == [2, 2, 2]
