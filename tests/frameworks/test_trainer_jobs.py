"""Trainers and Accelerate in processes of their own: on two ranks, killed, and launched."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tsckpt
from tests.frameworks.support import JOBS, ON_LOOPBACK, free_port, run_job
from tests.manual import first_program
from tsckpt import tools


@pytest.mark.parametrize("is_lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_is_killed_50_times_ends_as_a_calm_one_does(tmp_path, ranks, is_lora):
    counts = json.loads(run_job("trainer_ranks.py", "kills", tmp_path, ranks, *["lora"] * is_lora))
    assert counts.pop("runs") > 1 and counts == {"within saves": 25, "at any time": 25}


@pytest.mark.parametrize(
    ("task", "left"),
    [
        ("damage", ["checkpoint-12", "checkpoint-13"]),
        ("best", ["checkpoint-3"]),
        ("fsdp", ["checkpoint-11", "checkpoint-9"]),
        ("nodes", [["checkpoint-11", "checkpoint-9"]] * 2),
    ],
)
def test_two_ranks(tmp_path, task, left):
    assert json.loads(run_job("trainer_ranks.py", task, tmp_path, 2)) == left


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_manuals_recipe_resumes_exactly_under_accelerate_launch(tmp_path, ranks):
    program = first_program(Path(__file__).parents[2] / "docs/accelerate.md")
    (tmp_path / "train.py").write_text(f"{program}assert accelerator.num_processes == {ranks}")

    def launch():
        command = [sys.executable, JOBS / "accelerate_command.py", "launch"]
        if ranks > 1:  # `--cpu` would need MPI
            command += ["--multi_gpu", f"--main_process_port={free_port()}"]
        command += [f"--num_processes={ranks}", "--main_process_ip=127.0.0.1", "train.py"]
        environment = os.environ | ON_LOOPBACK | {"ACCELERATE_USE_CPU": "true"}
        subprocess.run(command, cwd=tmp_path, env=environment, timeout=300, check=True)

    launch()
    tools.convert(run := tmp_path / "run", tmp_path / "calm")
    for step in 4, 3:
        tsckpt.CheckpointManager(run).remove(step)
    launch()
    assert tsckpt.CheckpointManager(run).steps() == [2, 3, 4]
    assert tools.diff(tmp_path / "calm", run).changed == []
