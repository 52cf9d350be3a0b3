"""`load(into=)` with NumPy arrays. tests/frameworks has PyTorch's tensors."""

import errno
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest

import tsckpt
from tests.support import (
    HOLDS,
    assert_same,
    flip_byte,
    pieces,
    random_tensor,
    storable,
    through_python,
)
from tsckpt import CheckpointManager, Piece, errors
from tsckpt._storage.local.file import LocalFile

W = np.arange(12, dtype=np.float32).reshape(3, 4)
Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize("format", HOLDS)
def test_every_dtype_and_layout_is_filled_in_place(path, format):
    path += f".{format}" if format in ("safetensors", "npz") else ""
    tensors = {kind: storable(kind, (2, 3), format) for kind in HOLDS[format]}
    tensors |= {"large": random_tensor("float32", (700, 300)), "scalar": np.array(7), "none": W[:0]}
    tsckpt.save(path, tensors, format=format)
    for order in "CF":
        state = {name: np.zeros_like(array, order=order) for name, array in tensors.items()}
        arrays = dict(state)
        assert tsckpt.load(path, into=state) is state
        assert_same(arrays, tensors)


def test_nothing_is_copied_on_the_way(path):
    tsckpt.save(path, {"w": np.ones(5_000_000)}, durable=False)
    state = {"w": np.zeros(5_000_000)}
    tracemalloc.start()
    try:
        tsckpt.load(path, into=state, threads=2)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert state["w"].all()


def test_other_leaves_come_back_in_their_own_types(path):
    def state(n):
        plain = {"step": n, "rate": n / 2, "on": n > 0, "name": "é" * n, "raw": b"x" * n}
        return {"net": Pair([W * n], np.float16(n)), "betas": [n, n], "size": (n, n), **plain}

    tsckpt.save(path, state(3))
    given = state(0)
    restored = tsckpt.load(path, into=given)
    assert repr(restored) == repr(state(3))
    assert restored["net"].first[0] is given["net"].first[0]
    assert given["step"] == 0


def test_pieces_and_slices_and_an_object_graph(path):
    tsckpt.save(path, pieces("w", W, [np.s_[0:3, 0:1], np.s_[0:3, 1:4]]), object_graph=True)
    rows, whole = np.zeros((2, 4), np.float32), np.zeros_like(W)
    tsckpt.load(path, into={"w": Piece(rows, shape=W.shape, start=(1, 0))})
    tsckpt.load(path, into={"w": whole})
    assert_same({"rows": rows, "whole": whole}, {"rows": W[1:], "whole": W})


@pytest.mark.parametrize(
    ("leaf", "cause"),
    [
        (np.zeros((4, 3), np.float32), r"stored as float32 \(3, 4\), but into has float32 \(4, 3"),
        (np.zeros((3, 4)), "but into has float64"),
        (np.zeros((3, 4), object), "but into has string"),
        (np.zeros((3, 4), ">f4"), "cannot be filled in place"),
        (np.broadcast_to(np.float32(0), (3, 4)), "read-only"),
        (np.ma.zeros((3, 4), np.float32), "cannot be filled in place"),
        (object(), "object cannot be filled"),
        (0.0, r"but into has float64 \(\)"),
    ],
)
def test_a_mismatch_changes_nothing(path, leaf, cause):
    tsckpt.save(path, {"a": W, "z": W})
    first = np.zeros_like(W)
    with pytest.raises(
        errors.InvalidArgumentError, match=f"does not match: tensor 'z': .*{cause}"
    ) as caught:
        tsckpt.load(path, into={"a": first, "z": leaf})
    assert (caught.value.path, caught.value.tensor, first.any()) == (path, "z", False)


def test_one_error_lists_the_mismatches(path):
    tsckpt.save(path, {"a": W, "b": W})
    state = {"lost": W.copy(), "a": W.T.copy(), **{f"x{i}": 0 for i in range(20)}}
    with pytest.raises(errors.TensorNotFoundError, match=r"'lost'.*'a'.*'x7'.*and 12 more"):
        tsckpt.load(path, into=state)
    with pytest.raises(errors.InvalidArgumentError, match="only one of"):
        tsckpt.load(path, "a", into=state)


def test_a_file_that_is_cut_off_changes_nothing(path):
    tsckpt.save(path, {"a": W, "z": W})
    with open(tsckpt.open(path).files[1], "r+b") as file:
        file.truncate(50)
    state = {name: np.zeros_like(W) for name in "az"}
    with pytest.raises(errors.DataLossError) as caught:
        tsckpt.load(path, into=state)
    assert "overwritten" not in str(caught.value) and not state["a"].any()


def test_a_later_error_says_that_the_target_was_overwritten(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def fail(file, offset, buffer):
        if ".data" in file.path:
            raise OSError(errno.EIO, "Input/output error")
        return read(file, offset, buffer)

    tsckpt.save(path, {"w": W})
    state, read = {"w": np.zeros_like(W)}, LocalFile.read_some
    with pytest.raises(KeyboardInterrupt, match="partly overwritten"):
        tsckpt.load(path, into=state, progress=interrupt)
    flip_byte(tsckpt.open(path).files[1], 3)
    with pytest.raises(errors.DataLossError, match=r"'w' fails its checksum.*partly overwritten"):
        tsckpt.load(path, into=state)
    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "read_some", fail)
    with pytest.raises(OSError, match=r"Input/output.*partly overwritten"):
        tsckpt.load(path, into=state)


def test_arrays_that_share_memory_take_the_last_value(path):
    size = 3_000_000
    tsckpt.save(path, {name: np.full(size, i, np.uint8) for i, name in enumerate("abcd", 1)})
    memory = np.zeros(2 * size, np.uint8)
    tied, shifted = memory[:size], memory[size // 2 :][:size]
    tsckpt.load(path, into={"b": tied, "c": shifted, "a": tied, "d": memory[1::2]}, threads=4)
    assert memory[::2].tolist()[:: size // 4] == [1, 1, 3, 0]
    assert (memory[1::2] == 4).all()


def test_a_manager_leaves_nothing_of_a_damaged_step(tmp_path):
    manager, state = CheckpointManager(tmp_path), {"a": np.zeros(9), "z": np.zeros(9), "step": 0}
    for step in 1, 2:
        manager.save(step, {"a": np.full(9, step / 1), "z": np.full(9, step / 1), "step": step})
    flip_byte(tsckpt.open(manager.path(2)).files[1], 100)
    with pytest.warns(RuntimeWarning, match="step 2 is not intact"):
        assert manager.restore(into=state)["step"] == 1
    assert {*state["a"], *state["z"]} == {1}
    tsckpt.save(manager.path(1), {"a": np.ones(9)})
    with pytest.warns(RuntimeWarning), pytest.raises(KeyError, match="partly overwritten"):
        manager.restore(into=state)
