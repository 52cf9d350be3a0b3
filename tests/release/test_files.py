"""What each release wrote must always open. `freeze.py` calls `write` to add a version's."""

import shutil

import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.states import every_kind_of_state, exactly, pytorch_sample
from tests.support import FIXTURES, RELEASED, assert_same, flip_byte, pieces
from tsckpt.data import TensorSliceDataset

STATES = FIXTURES / "states"
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
V1 = {"grid": GRID, "step": np.array(-7), "words": np.array([b"", b"\xff"], object)}
V2 = V1 | {"half": np.array([0.5, -2], ml_dtypes.bfloat16), "empty": np.zeros((0, 2))}
NUMBERS = {"grid": GRID, "step": V1["step"], "empty": V2["empty"]}
EXPORTS = ["export.safetensors", "export.npz"]
SHARDED_STATE = {"layers": [GRID, GRID + 1], "step": 3, "best": None}
CHUNKED = (np.arange((128 << 10) + 1) % 251).astype(np.uint8)


def sliced(tensors):
    yield from pieces("grid", GRID, [np.s_[0:1, 0:6], np.s_[1:4, 0:2], np.s_[1:4, 2:6]])
    yield from ((name, value) for name, value in tensors.items() if name != "grid")


def new_iterator():
    return iter(TensorSliceDataset({"x": np.arange(20)}).shuffle(3).shard(2, 1).batch(4).repeat())


def write(folder):
    folder.mkdir(parents=True)
    tsckpt.save(folder / "v1", sliced(V1), format="v1", max_shard_bytes=100)
    tsckpt.save(folder / "v2", sliced(V2), max_shard_bytes=100)
    tsckpt.save(folder / "chunked", {"w": CHUNKED})
    tsckpt.save(folder / "objects", {"a.b": tsckpt.Variant(GRID)}, object_graph=True)
    for name in EXPORTS:
        tsckpt.save(folder / name, sliced(NUMBERS))
    manager, batches = tsckpt.CheckpointManager(folder / "run"), new_iterator()
    for step, loss in enumerate([3, 1, 2, np.nan], 1):
        next(batches)
        manager.save(step, {"data": batches.state_dict()}, metrics={"loss": loss})


@pytest.fixture(params=sorted(RELEASED.glob("*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


def test_tensors(folder):
    assert_same(tsckpt.load(folder / "v1"), V1)
    assert_same(tsckpt.load(folder / "v2"), V2)
    like = {"a.b": tsckpt.Variant(0)}
    assert_same(tsckpt.load(folder / "objects", like=like)["a.b"].item().tensor, GRID)


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(folder, name):
    assert_same(tsckpt.load(folder / name), NUMBERS)


def test_chunk_checksums_verify_a_part_by_itself(folder):
    assert_same(tsckpt.load(folder / "chunked")["w"], CHUNKED)
    flip_byte(folder / "chunked.data-00000-of-00001", 0)
    assert_same(tsckpt.open(folder / "chunked")["w"][70_000:], CHUNKED[70_000:])


def test_a_state_with_its_structure_and_metadata():
    assert exactly(tsckpt.load(STATES / "python", nested=True)) == exactly(every_kind_of_state())
    assert tsckpt.open(STATES / "python").metadata == {"note": ["é", 1.5, None]}


def test_the_tensors_of_a_state_of_pytorch_and_jax():
    """tests/frameworks/test_samples.py wrote it, and restores it into the frameworks' objects."""
    state = tsckpt.load(STATES / "frameworks", nested=True)
    assert_same(dict(state["model"]), dict.fromkeys(["0.weight", "1.weight"], GRID[:2, :2]))
    assert state["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)


def test_a_state_in_safetensors_shards():
    file = STATES / "shards/model.safetensors"
    assert exactly(tsckpt.load(file, nested=True)) == exactly(SHARDED_STATE)
    assert tsckpt.open(file).metadata == {"note": "é", "epoch": 3}


def test_the_plain_values_of_a_converted_pickle():
    assert exactly(tsckpt.load(STATES / "converted", nested=True)) == exactly(pytorch_sample())


def test_run_goes_on(folder):
    manager, batches = tsckpt.CheckpointManager(folder / "run", 1, keep_best="loss"), new_iterator()
    batches.load_state_dict(manager.restore(like={"data": batches.state_dict()})["data"])
    assert [next(batches)["x"].tolist() for _ in range(3)] == [
        [19, 15, 2, 4],
        [3, 8],
        [11, 1, 16, 5],
    ]
    manager.save(5, {"data": batches.state_dict()})
    assert manager.steps() == [2, 5]
