"""Jobs under `torchrun`, with Gloo."""

import shutil

import pytest
import torch

import tsckpt
from tests.frameworks.support import (
    FSDP2,
    assert_equal,
    assert_tensorflow_reads,
    torchrun,
)
from tests.support import flip_byte

pytestmark = pytest.mark.posix


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("fsdp")), torchrun("fsdp.py", "save", folder, 2)


@FSDP2
def test_each_slice_is_stored_once_and_tensorflow_joins_them(tf, saved):
    folder, _ = saved
    listing = tsckpt.tools.ls(folder / "run", slices=True)
    tensors = {tensor.name: tensor for tensor in listing.tensors}
    assert list(tensors["optimizer/state/0/exp_avg"].slices) == ["0,4:-", "4,3:-"]
    numbers = [t.nbytes for t in listing.tensors if t.name != "model/2.weight"]  # which is tied
    assert sum(list(listing.files.values())[1:]) == sum(numbers)
    assert "model/0.weight" in tsckpt.open(folder / "ddp")
    assert_tensorflow_reads(tf, folder / "run")


@FSDP2
def test_pytorchs_own_distributed_checkpoint_of_that_step_holds_the_same(saved, path):
    folder, _ = saved
    assert len(tsckpt.open(folder / "dcp")["optimizer.state.0.exp_avg"].slices) == 2
    tsckpt.tools.convert(folder / "dcp", joined := f"{path}.safetensors")
    plain = "optimizer.param_groups.*", "step"
    difference = tsckpt.tools.diff(folder / "run", joined, rename={"/": "."}, exclude=plain)
    assert difference.same and difference.unchanged_count == 8 + 7 * 3
    assert tsckpt.load(joined, nested=True)["step"] == 3


@FSDP2
def test_one_ranks_failed_write_ends_the_same_way_on_all(saved):
    folder, (first, second) = saved
    for way in "failed", "failed in the background":
        assert first[way] == second[way]
        assert first[way][0] == "OSError" and "File too large" in first[way][1]
    assert tsckpt.CheckpointManager(folder / "run").steps() == [2, 3]
    assert not list((folder / "run").glob(".*"))


@pytest.mark.parametrize("size", [1, 3])
@FSDP2
def test_two_ranks_state_resumes_on_another_count(saved, size):
    folder, (expected, _) = saved
    results = torchrun("fsdp.py", "resume", folder, size)
    assert len(results) == size
    for found in results:
        assert_equal(found["restored"], expected[3])
        torch.testing.assert_close(found["trained"], expected[4])  # a mean of 3 is rounded
        assert (found["warnings"], found["named"]) == ([], None)


@FSDP2
def test_one_ranks_damaged_slice_ends_the_same_way_on_all(saved, tmp_path):
    folder, (expected, _) = saved
    shutil.copytree(folder / "run", tmp_path / "run")
    flip_byte(tsckpt.tools.ls(tmp_path / "run", slices=True).tensors[1].slices["4,3:-"], 0)
    first, second = torchrun("fsdp.py", "resume", tmp_path, 2)
    assert_equal(first, second)
    assert_equal(first["restored"], expected[2])
    assert_equal(first["trained"], expected[3])
    assert "step 3 is not intact" in first["warnings"][0]
    assert first["named"][0] == "DataLossError" and "slice 4,3:-" in first["named"][1]


def test_meshes_of_two_axes_and_groups_of_some_ranks(tmp_path):
    assert torchrun("fsdp.py", "layouts", tmp_path, 4) == [None] * 4


def test_a_rank_that_dies_leaves_none_waiting(tmp_path):
    ((kind, _),) = torchrun("fsdp.py", "death", tmp_path, 2)
    assert kind == "RuntimeError" and tsckpt.CheckpointManager(tmp_path / "run").steps() == []


def test_a_zero_optimizer_may_be_consolidated_or_within_an_object(tmp_path):
    for pairs in torchrun("fsdp.py", "zero", tmp_path, 2):
        for actual, expected in pairs:
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_ctrl_c_leaves_the_group_usable_or_else_broken_for_all(tmp_path):
    assert torchrun("fsdp.py", "interrupt", tmp_path, 2) == [
        ["KeyboardInterrupt", None, [2], "RuntimeError", "BrokenGroupError", [2]],
        ["RuntimeError", None, [2], "KeyboardInterrupt", "BrokenGroupError", [2]],
    ]


def test_a_signal_to_one_of_three_ranks_stops_all_at_one_step_in_100_trials(tmp_path):
    first, *others = torchrun("runs.py", "signals", tmp_path, 3)
    stops, (_, was_saving) = first
    assert others == [first, first] and len(stops) == 100 and was_saving
