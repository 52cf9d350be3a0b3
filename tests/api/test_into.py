"""`load(into=)` with NumPy arrays. tests/frameworks has PyTorch's tensors."""

import argparse
import contextlib
import errno
import gc
import tracemalloc
import weakref
from collections import namedtuple

import numpy as np
import pytest

import tsckpt
from tests.states import Stateful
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
from tsckpt._storage.local.filesystem import LocalFile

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
    assert restored is not given and repr(given) == repr(state(3))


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


VIEWS = {
    "tied": lambda memory: (memory, memory[:]),
    "shifted": lambda memory: (memory[:-5], memory[5:]),
    "part": lambda memory: (memory, memory[::-3]),
    "turned": lambda memory: (memory.reshape(6, -1), memory.reshape(6, -1).T),
    "other dtype": lambda memory: (memory.view(np.uint8), memory),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_arrays_that_share_memory_must_have_been_saved_with_the_same_values(path, views, ending):
    values, memory = np.arange(600_000, dtype=np.float32), np.zeros(600_000, np.float32)
    values[7] = np.nan
    state, (a, b) = dict(zip("ab", views(memory), strict=True)), views(values)
    (changed := b.copy()).flat[b.size // 2] += 1
    tsckpt.save(path := path + ending, {"a": a, "b": changed})
    with pytest.raises(errors.InvalidArgumentError, match=r"'a': .*shares memory with 'b'"):
        tsckpt.load(path, into=state)
    assert not memory.any()
    tsckpt.save(path, {"a": a, "b": b})
    tsckpt.load(path, into=state, threads=4)
    assert_same(memory, values)


def test_arrays_that_are_interleaved_or_hold_strings_share_memory_or_not(path):
    tsckpt.save(path, {"a": W, "b": -W, "x": np.array([b"x", b"y"]), "y": np.array([b"y", b"z"])})
    numbers, texts = np.zeros((3, 8), np.float32), np.zeros(3, object)
    columns = {"a": numbers[:, ::2], "b": numbers[:, 1::2]}
    tsckpt.load(path, into=columns | {"x": texts[:2], "y": texts[1:]})
    assert_same(columns, {"a": W, "b": -W})
    assert texts.tolist() == [b"x", b"y", b"z"]
    with pytest.raises(errors.InvalidArgumentError, match="shares memory"):
        tsckpt.load(path, into={"y": texts[:2], "x": texts[1:]})


def test_the_templates_containers_get_the_new_values_too(path):
    def state(n):
        progress = argparse.Namespace(epoch=n, seen={n}, log=[{"loss": n}] * n)
        return {"w": W * n, "progress": progress, "pair": Pair(n, [n]), "best": {"loss": n}}

    for n in 1, 2:
        tsckpt.save(f"{path}{n}", state(n))
    given = state(0)
    log, seen, best = given["progress"].log, given["progress"].seen, given["best"]
    first = tsckpt.load(f"{path}1", into=given)
    assert repr(given) == repr(first) == repr(state(1))
    tsckpt.load(f"{path}2", into=given)
    assert repr(given) == repr(state(2))
    assert (log, seen, best) == ([{"loss": 2}] * 2, {2}, {"loss": 2})
    assert repr(first | {"w": W}) == repr(state(1))


def test_a_container_in_two_places_of_the_template_gets_no_value_of_the_other(path):
    tsckpt.save(path, {"w": W, "train": [1], "test": [2]})
    tsckpt.load(path, into=(given := {"w": W.copy(), "train": (log := []), "test": log}))
    assert (given["train"], given["test"]) == ([1], [2])
    tsckpt.save(path, {"w": W, "train": [1], "test": [1]})
    tsckpt.load(path, into=(given := {"w": W.copy(), "train": log, "test": log}))
    assert given["train"] is given["test"] is log and log == [1]


def test_a_template_with_nothing_to_fill_is_left_alone(path):
    tsckpt.save(path, {"step": 1, "log": [1]})
    assert tsckpt.load(path, into=(given := {"step": 0, "log": []})) == {"step": 1, "log": [1]}
    assert given == {"step": 0, "log": []}


@pytest.mark.parametrize("saved_size", [4, 5], ids=["restored", "refused"])
def test_a_template_is_freed_as_soon_as_it_is_dropped(path, saved_size):
    tsckpt.save(path, {"w": np.ones(saved_size), "object": Stateful({"w": W}), "log": {"a": 1}})
    state = {"w": np.zeros(4), "object": Stateful({"w": W}), "log": {"a": 0}}
    references = [weakref.ref(state[key]) for key in ("w", "object")]
    gc.disable()
    try:
        with contextlib.suppress(errors.InvalidArgumentError):
            tsckpt.load(path, into=state)
        del state
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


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
