import errno
import gc
import itertools
import os
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.safety.crashes import Watcher, write_state
from tests.support import (
    HOLDS,
    assert_same,
    listing,
    pieces,
    random_boxes,
    random_tensor,
    storable,
    through_python,
)
from tsckpt import Piece, errors
from tsckpt._storage.local.filesystem import LocalFile

W = np.arange(12, dtype=np.float32).reshape(3, 4)


def rows(start, stop):
    return Piece(W[start:stop], shape=W.shape, start=(start, 0))


@pytest.mark.parametrize(
    ("spans", "cause"),
    [([(0, 1), (2, 3)], "gap: no slice covers '1,1:-'"), ([(0, 2), (1, 3)], "overlap")],
)
def test_gaps_and_overlaps_are_refused_and_the_old_checkpoint_stays(path, format, spans, cause):
    tsckpt.save(path, {"w": W}, format=format)
    before = listing(path)
    with pytest.raises(errors.InvalidArgumentError, match=f"tensor 'w' has .*{cause}"):
        tsckpt.save(path, [("w", rows(*span)) for span in spans], format=format)
    assert listing(path) == before
    assert_same(tsckpt.load(path), {"w": W})


def test_empty_pieces_are_harmless(path, format):
    nothing = [Piece(np.zeros((0, 1)), shape=(0, 2), start=(0, i)) for i in (0, 1)]
    tensors = [("w", rows(0, 0)), ("w", rows(0, 3)), ("e", nothing[0]), ("e", nothing[1])]
    tsckpt.save(path, tensors, format=format)
    assert_same(tsckpt.load(path), {"w": W, "e": np.zeros((0, 2))})


def test_pairs_are_consumed_one_at_a_time(path, format):
    def generate():
        for i in range(3):
            box = [np.full(100_000, i)]
            last = weakref.ref(box[0])
            yield str(i), box.pop()
            assert last() is None

    tsckpt.save(path, generate(), format=format)
    assert tsckpt.open(path)["2"][-1] == 2


@pytest.mark.parametrize("size", [3, 200_000])
def test_writer_lets_a_value_be_reused(path, format, size):
    block = np.zeros((1, size), np.float32)
    with tsckpt.Writer(path, format=format) as writer:
        for i in range(3):
            block[:] = i
            writer.add("w", Piece(block, shape=(3, size), start=(i, 0)))
        assert not any(name.startswith("model") for name in listing(path))
    assert tsckpt.open(path)["w"][:, -1].tolist() == [0, 1, 2]
    with pytest.raises(errors.InvalidArgumentError, match="committed already"):
        writer.add("late", 1)


def test_writer_leaves_nothing_after_an_error_or_if_forgotten(path, format):
    with pytest.raises(ZeroDivisionError), tsckpt.Writer(path, format=format) as writer:
        writer.add("w", W)
        writer.add("x", 1 / 0)
    tsckpt.Writer(path, format=format).add("w", W)
    gc.collect()
    assert listing(path) == []


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_no_whole_tensor_temporary_even_if_transposed(path, format, dtype):
    array = random_tensor(dtype, (3000, 4000)).T
    tracemalloc.start()
    try:
        tsckpt.save(path, {"w": array}, format=format, durable=False, threads=2)
        saving = tracemalloc.get_traced_memory()[1]
        loaded = tsckpt.load(path, threads=2)["w"]
        loading = tracemalloc.get_traced_memory()[1] - array.nbytes
    finally:
        tracemalloc.stop()
    assert max(saving, loading) < array.nbytes / 5
    assert_same(loaded, array)


@pytest.mark.large
def test_tensor_over_4_gib_round_trips(path, format):
    array = np.arange(2**29 + 2**20 + 3, dtype=np.float64)
    tsckpt.save(path, {"big": array, "after": W}, format=format, durable=False)
    loaded = tsckpt.load(path)
    assert np.array_equal(loaded["big"], array)
    assert_same(loaded["after"], W)
    assert_same(tsckpt.open(path)["big"][-5:], array[-5:])


def test_writer_survives_a_refused_value(path, format):
    with tsckpt.Writer(path, format=format) as writer:
        writer.add("first", W)
        for name, value in ("w", object()), ("first", W), ("\ud800", W):
            with pytest.raises(errors.InvalidArgumentError) as refusal:
                writer.add(name, value)
            assert (refusal.value.path, refusal.value.tensor) == (path, name)
        writer.add("w", W)
    assert_same(tsckpt.load(path), {"first": W, "w": W})


@pytest.mark.parametrize("size", [3, 200_000])
def test_a_whole_array_may_be_reused_once_it_is_added_or_yielded(path, format, size):
    array = np.zeros(size, np.float32)

    def generate():
        for i in range(3):
            array[:] = i
            yield str(i), array

    expected = {str(i): np.full(size, i, np.float32) for i in range(3)}
    with tsckpt.Writer(path, format=format) as writer:
        for name, value in generate():
            writer.add(name, value)
    assert_same(tsckpt.load(path), expected)
    tsckpt.save(path, generate(), format=format)
    assert_same(tsckpt.load(path), expected)


def test_large_pieces_are_joined_in_bounded_memory(path, format):
    array = random_tensor("float32", (3000, 4000))
    boxes = random_boxes(array.shape, np.random.default_rng(0), 12)
    tracemalloc.start()
    try:
        tsckpt.save(path, pieces("w", array, boxes), format=format, durable=False, threads=2)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 4
    finally:
        tracemalloc.stop()
    assert_same(tsckpt.load(path), {"w": array})


def test_pieces_in_a_dict_are_joined(path, format):
    """Only names that the walker joins can give one tensor several pieces that are borrowed."""
    tsckpt.save(path, {"a": {"w": rows(1, 3)}, "a/w": rows(0, 1)}, format=format)
    assert_same(tsckpt.load(path), {"a/w": W})


def test_odd_layouts_are_written_in_c_order_and_little_endian(path, format):
    tensors = {"transposed": W.T, "reversed": W[::-1, ::2], "swapped": W.astype(">f4")}
    tsckpt.save(path, tensors, format=format)
    assert_same(tsckpt.load(path), tensors | {"swapped": W})


def test_short_reads_and_writes_are_survived(path, format, monkeypatch):
    through_python(monkeypatch)
    read, write = LocalFile.read_some, LocalFile.write_some
    sizes = itertools.cycle([1, 7, 4096, 100_001])
    monkeypatch.setattr(LocalFile, "read_some", lambda f, at, to: read(f, at, to[: next(sizes)]))
    monkeypatch.setattr(LocalFile, "write_some", lambda f, at, b: write(f, at, b[: next(sizes)]))
    shapes = {"float32": (700_000,), "int16": (700_000,), "string": (9000,), "int8": (3,)}
    tensors = {k: storable(k, shape, format) for k, shape in shapes.items() if k in HOLDS[format]}
    tsckpt.save(path, iter(tensors.items()), format=format)
    assert_same(tsckpt.load(path), tensors)


def save_generation(path, format, generation):
    tsckpt.save(path, ((name, np.full(4, generation)) for name in "ab"), format=format, threads=1)


def generation_at(path):
    (generation,) = set(np.concatenate([tsckpt.load(path)[name] for name in "ab"]).tolist())
    return generation


@pytest.mark.posix
def test_a_crash_at_any_step_leaves_one_whole_generation(tmp_path_factory, tmp_path, path, format):
    def generations(states):
        for state in states:
            write_state(folder := tmp_path_factory.mktemp("crash") / "state", state)
            yield generation_at(folder / Path(path).name)

    save_generation(path, format, 1)
    with Watcher(tmp_path) as watcher:
        save_generation(path, format, 2)
    assert set(generations(watcher.killed_states | watcher.power_loss_states)) == {1, 2}
    assert set(generations(watcher.final_power_loss_states)) == {2}


@pytest.mark.filterwarnings("error")  # such as for an exception in a finaliser
def test_a_full_disk_leaves_the_old_checkpoint_and_no_debris(path, format, monkeypatch):
    def full(file, offset, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    save_generation(path, format, 1)
    before = listing(path)
    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "write_some", full)
    for size in 4, 400_000:
        with pytest.raises(OSError, match="No space"):
            tsckpt.save(path, {"a": np.zeros(size)}, format=format)
    gc.collect()
    assert (generation_at(path), listing(path)) == (1, before)


def test_it_replaces_what_the_ops_wrote_under_that_name(path, format):
    tsckpt.ops.SaveV2(path, ["old"], [""], [W])
    save_generation(path, format, 2)
    assert generation_at(path) == 2
    assert listing(path) == sorted(map(os.path.basename, tsckpt.open(path).files))
