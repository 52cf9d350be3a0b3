"""1 GiB of weights as two ranks of DeepSpeed and of FSDP2 save them: 64 layers of 16 MiB."""

import os
import shutil
import subprocess
import sys

import pytest

import tsckpt
from bench.commands import measured
from bench.race import Peer, race, record, warm
from tests.frameworks.support import torchrun

WIDTH = 2048
CONVERT = "convert {} out/model.safetensors"


@pytest.mark.parametrize("stage", [2, 3])
def test_zero(folder, stage):
    run = folder / f"zero{stage}"
    torchrun("zero.py", "large", folder, 2, str(WIDTH), str(stage))
    options = {"cwd": folder, "env": os.environ | {"DS_ACCELERATOR": "cpu"}, "capture_output": True}
    ours, script = CONVERT.format(run.name), [run / "zero_to_fp32.py", "--safe_serialization"]

    def python(*words):
        return lambda: subprocess.run([sys.executable, *words], check=True, **options)

    def prepare():
        shutil.rmtree(folder / "out", ignore_errors=True)
        os.sync()
        warm(*run.glob("*/*.pt"))

    def check(_):
        assert tsckpt.tools.diff(folder / "reference", folder / "out").same

    python(*script, run, "reference")()
    race(
        f"Convert 1 GiB of ZeRO stage {stage} to safetensors",
        python("-m", "tsckpt", *ours.split()),
        [Peer("zero_to_fp32.py", python(*script, run, "out"))],
        check,
        prepare,
        rounds=2,
    )
    prepare()
    record(measured(ours, folder))


def test_rank_files(folder):
    torchrun("rank_files.py", "large", folder, 2, str(WIDTH))
    result = measured(CONVERT.format("ranks"), folder)
    assert tsckpt.tools.diff(folder / "ranks", folder / "out").same
    assert tsckpt.open(folder / "out")["63.weight"].shape == (WIDTH, WIDTH)
    record(result)
