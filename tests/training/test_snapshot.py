"""What a background save copies, and the memory that it copies into."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, pieces, random_tensor
from tsckpt import CheckpointManager
from tsckpt._storage.local.file import LocalFile
from tsckpt._training.snapshot import Snapshots
from tsckpt._values.tensors import Tensors

LARGE = random_tensor("float32", (1100, 1000))


def test_every_layout_is_copied_before_save_returns(tmp_path):
    base = LARGE.copy()
    tensors = {
        "plain": base,
        "transposed": base.reshape(11, 100, 1000).transpose(2, 0, 1),
        "reversed": base[::-1, ::3],
        "repeated": np.broadcast_to(base[0], (50, 1000)),
        "swapped": base.view(">u4"),
        "narrow": base.view(random_tensor("bfloat16", ()).dtype),
        "small": base[0, :5],
    }
    expected = {k: np.array(v, v.dtype.newbyteorder("=")) for k, v in tensors.items()}
    with CheckpointManager(tmp_path) as manager:
        for step in 1, 2:
            base[...] = LARGE
            manager.save(step, tensors, background=True)
            base[...] = 0
            assert_same(manager.restore(), expected)


def test_a_generator_may_reuse_its_array(tmp_path):
    def generate():
        block = np.zeros((1, 50_000))
        for i in range(3):
            block[:] = i
            yield "w", tsckpt.Piece(block, shape=(3, 50_000), start=(i, 0))
        yield from pieces("x", LARGE, [np.s_[0:1100, 0:1], np.s_[0:1100, 1:1000]])

    with CheckpointManager(tmp_path) as manager:
        manager.save(1, generate(), background=True)
    assert manager.restore()["w"][:, -1].tolist() == [0, 1, 2]
    assert_same(manager.restore()["x"], LARGE)


def test_a_snapshot_that_is_still_in_use_is_never_overwritten():
    snapshots = Snapshots(threads=1)
    snapshots.recycle(snapshots.take("", Tensors({"w": LARGE})))
    in_use = snapshots.take("", Tensors({"w": LARGE}))
    snapshots.take("", Tensors({"w": np.zeros_like(LARGE)}))
    assert_same(dict(in_use), {"w": LARGE})


@pytest.fixture
def traced():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def test_buffers_are_kept_from_step_to_step_and_freed_on_close(tmp_path, traced):
    tensors = {str(i): LARGE for i in range(8)}
    size, manager = 8 * LARGE.nbytes, CheckpointManager(tmp_path, 1, durable=False, threads=1)
    manager.save(1, tensors, background=True)
    manager.wait()
    assert size < traced() < 1.1 * size
    assert len(pickle.dumps(manager)) < 10_000
    first = {id(buffer) for buffer in manager._snapshots._spare[LARGE.nbytes]}
    manager.save(2, tensors, background=True)
    manager.wait()
    assert {id(buffer) for buffer in manager._snapshots._spare[LARGE.nbytes]} == first
    manager.save(3, {"w": LARGE}, background=True)
    manager.wait()
    assert traced() < 0.2 * size
    manager.close()
    assert traced() < 0.05 * size
    manager.save(4, tensors, background=True)
    assert_same(manager.restore(), tensors)


def test_closing_frees_the_snapshot_of_a_save_that_failed(tmp_path, traced, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    monkeypatch.setattr(LocalFile, "reserve", fail)
    manager = CheckpointManager(tmp_path, durable=False, threads=1)
    gc.disable()
    try:
        manager.save(1, {str(i): LARGE for i in range(8)}, background=True)
        with pytest.raises(OSError, match="no room"):
            manager.close()
        assert traced() < LARGE.nbytes
    finally:
        gc.enable()
