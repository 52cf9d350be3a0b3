"""1 GiB as PyTorch saves it: 256 tensors of 2 MiB, and one of 512 MiB."""

import compileall
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tsckpt
from bench.commands import measured
from bench.race import Peer, race, record, warm
from tests.fixtures.make_pytorch import InColumns

SHAPES = {"large": (1 << 14, 1 << 13)} | {f"layer.{i}": (512, 1024) for i in range(256)}
TORCHS_LISTING = """
import sys, torch
for name, tensor in torch.load(sys.argv[1], mmap=True).items():
    print(name, tensor.dtype, list(tensor.shape))
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytorch")
    state = {name: torch.rand(shape) for name, shape in SHAPES.items()}
    torch.save(state, folder / "model.pt")
    dcp.save(state, checkpoint_id=folder / "dcp", planner=InColumns())
    del state
    yield folder
    shutil.rmtree(folder)


def test_list(inputs):
    compileall.compile_dir(Path(tsckpt.__file__).parent, quiet=1)  # as pip does on installing

    def python(*words):
        command = [sys.executable, *words, inputs / "model.pt"]
        return lambda: subprocess.check_output(command, text=True)

    def check(output):
        assert {line.partition(" ")[0] for line in output.splitlines()} >= set(SHAPES)

    peer = Peer("torch.load, mapped", python("-c", TORCHS_LISTING))
    race(
        "List a 1 GiB `.pt` in a new process",
        python("-m", "tsckpt", "ls"),
        [peer],
        check,
        touched=0,
    )


def test_load(inputs):
    file = inputs / "model.pt"
    last_row = torch.load(file, mmap=True)["large"][-1].numpy().copy()

    def check(state):
        assert len(state) == len(SHAPES) and np.array_equal(state["large"][-1], last_row)

    peer = Peer("torch.load", lambda: torch.load(file))
    race(
        "Load it", lambda: tsckpt.load(file), [peer], check, lambda: warm(file), touched=1200 << 20
    )


@pytest.mark.parametrize(
    "words",
    [
        "model.pt out/v2",
        "model.pt out/m.safetensors --max-shard-size 400MB",
        "model.pt out/m.safetensors --transpose *",
        "dcp out/v2",
        "dcp out/m.safetensors",
    ],
)
def test_convert(inputs, words):
    result = measured(f"convert {words}", inputs)
    transpose = "*" if "--transpose" in words else ()
    assert tsckpt.tools.diff(inputs / "model.pt", inputs / "out", transpose=transpose).same
    shutil.rmtree(inputs / "out")
    record(result)
