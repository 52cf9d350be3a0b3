"""What a background save copies, and the memory that it copies into."""

import gc
import os
import pickle
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, in_child, on_rename, pieces, random_tensor
from tsckpt import CheckpointManager
from tsckpt._save.flatten import flatten
from tsckpt._storage.local.filesystem import LocalFile
from tsckpt._training import snapshot
from tsckpt._training.snapshot import Snapshots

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
        "medium": base[:30, :99:3].T,
        "medium and swapped": base.view(">u4")[1],
        "medium and narrow": base[2].view(random_tensor("bfloat16", ()).dtype)[1:],
        **{f"rows {i}": base[i : i + 25] for i in range(50)},  # they take several blocks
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
    snapshots.recycle(snapshots.take("", flatten({"w": LARGE}, "")))
    in_use = snapshots.take("", flatten({"w": LARGE}, ""))
    snapshots.take("", flatten({"w": np.zeros_like(LARGE)}, ""))
    assert_same(dict(in_use.state), {"w": LARGE})


@pytest.fixture
def blocks(monkeypatch):
    """A weak reference to each block that is allocated for a snapshot."""
    references, allocate = [], snapshot._allocate

    def watched(size):
        references.append(weakref.ref(block := allocate(size)))
        return block

    monkeypatch.setattr(snapshot, "_allocate", watched)
    return references


@pytest.fixture
def traced(blocks):
    """The memory in use. tracemalloc does not see the blocks that are mapped."""

    def mapped():
        alive = [block for reference in blocks if (block := reference()) is not None]
        return sum(block.nbytes for block in alive if not block.flags.owndata)

    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] + mapped()
    tracemalloc.stop()


def test_buffers_are_kept_from_step_to_step_and_freed_on_close(tmp_path, traced, blocks):
    tensors = {str(i): LARGE for i in range(8)}
    size, manager = 8 * LARGE.nbytes, CheckpointManager(tmp_path, 1, durable=False, threads=1)
    manager.save(1, tensors, background=True)
    manager.wait()
    assert size < traced() < 1.1 * size
    assert len(pickle.dumps(manager)) < 10_000
    manager.save(2, tensors, background=True)
    manager.wait()
    assert len(blocks) == 8 and traced() > size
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


def resident_bytes():
    """Of this process's anonymous memory, be it shared with another or not."""
    return int(Path("/proc/self/smaps_rollup").read_text().split("Anonymous:")[1].split()[0]) << 10


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps memory from a fork")
@pytest.mark.parametrize("is_in_flight", [False, True])
@pytest.mark.parametrize("each", [8 << 20, 64 << 10, 12 << 10])
def test_a_forked_child_holds_no_part_of_a_snapshot(tmp_path, monkeypatch, each, is_in_flight):
    size, reached, go_on = 32 << 20, threading.Event(), threading.Event()
    tensors = {str(i): np.ones(each, np.uint8) for i in range(size // each)}
    on_rename(monkeypatch, "checkpoint", lambda: (reached.set(), go_on.wait(30)))

    def child():
        assert resident_bytes() < in_parent - 0.9 * size

    with CheckpointManager(tmp_path, durable=False) as manager:
        manager.save(1, tensors, background=True)
        reached.wait(30)
        if not is_in_flight:
            go_on.set()
            manager.wait()
        in_parent = resident_bytes()
        status = in_child(child)
        go_on.set()
    assert status == 0
    assert_same(manager.restore(), tensors)


@pytest.mark.posix
def test_a_forked_child_can_save_with_its_parents_manager(tmp_path):
    tensors = {"large": LARGE, "medium": LARGE[0]}

    def child():
        manager.save(2, tensors, background=True)
        manager.close()

    with CheckpointManager(tmp_path, durable=False) as manager:
        manager.save(1, tensors, background=True)
        manager.wait()
        assert in_child(child) == 0
    assert_same(manager.restore(2), tensors)


@pytest.mark.posix
def test_a_child_that_was_forked_during_the_copy_saves_no_zeros(tmp_path):
    def tensors():
        yield "w", LARGE
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def save():
        with pytest.raises(tsckpt.errors.InvalidArgumentError, match="forked child"):
            manager.save(1, tensors(), background=True)
            manager.wait()

    manager = CheckpointManager(tmp_path)
    assert (in_child(save), manager.steps()) == (0, [])


def test_a_snapshot_that_does_not_fit_raises_a_memory_error(tmp_path):
    with pytest.raises(MemoryError):
        huge = np.broadcast_to(np.uint8(0), 1 << 60)
        CheckpointManager(tmp_path).save(1, {"w": huge}, background=True)
