import collections
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import tsckpt
from tests.support import (
    FORMATS_AND_DTYPES,
    assert_same,
    listing,
    pieces,
    random_boxes,
    random_tensor,
)
from tsckpt import Piece, errors
from tsckpt._storage.local.file import LocalFile

W = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(("format", "dtype"), FORMATS_AND_DTYPES)
def test_every_dtype_round_trips_whole_and_in_pieces(path, format, dtype):
    shapes = {"scalar": (), "empty": (3, 0), "vector": (17,), "cube": (3, 4, 5)}
    tensors = {name: random_tensor(dtype, shape) for name, shape in shapes.items()}
    sliced = pieces("sliced", tensors["cube"], random_boxes((3, 4, 5), np.random.default_rng(1), 6))
    tsckpt.save(path, [*tensors.items(), *sliced], format=format, durable=False)
    loaded = tsckpt.load(path)
    assert_same(loaded, {**tensors, "sliced": tensors["cube"]})
    assert all(a.flags.writeable and a.flags.c_contiguous for a in loaded.values())
    assert tsckpt.open(path)["cube"].dtype_name == dtype
    assert tsckpt.open(path).verify() == []


def test_checkpoint_is_a_mapping_in_name_order(path, format):
    tsckpt.save(path, {"b": 1, "a": {"é": 2, "z": 3}}, format=format)
    with tsckpt.open(path) as checkpoint:
        assert list(checkpoint) == ["a/z", "a/é", "b"]
        assert ("b" in checkpoint, "c" in checkpoint, checkpoint.get("c", 5)) == (True, False, 5)
        assert checkpoint.get("b")[()] == 1
        assert checkpoint.format == format
        assert sorted(map(os.path.basename, checkpoint.files)) == listing(path)
    with pytest.raises(errors.InvalidArgumentError, match="closed"):
        checkpoint["b"].read()


def test_repr_is_a_short_table_of_plain_text(path):
    tsckpt.save(path, {"<b>\x1b[2J": W, **{f"t{i:02}": i for i in range(30)}})
    checkpoint = tsckpt.open(path)
    lines = repr(checkpoint).splitlines()
    assert lines[0] == f"<Checkpoint {path!r}: v2, 31 tensors>"
    assert lines[1:3] == ["  <b>\\x1b[2J  float32  (3, 4)", "  t00         int64    ()"]
    assert lines[21:] == ["  ... and 11 more"]
    assert "&lt;b&gt;" in checkpoint._repr_html_()


@pytest.mark.parametrize(
    "wrong", ["encoder/kernal", "Encoder/Kernel", "encoder/kernel:0", "kernel"]
)
def test_unknown_name_suggests_near_ones(path, wrong):
    tsckpt.save(path, {"encoder/kernel": W, "step": 1})
    with pytest.raises(KeyError, match=r"did you mean 'encoder/kernel'\?$"):
        tsckpt.load(path, [wrong])


def test_load_takes_names(path):
    tsckpt.save(path, {"ab": 1, "b": 2, "c": 3})
    assert list(tsckpt.load(path, ["c", "ab"])) == ["c", "ab"]
    assert list(tsckpt.load(path, "ab")) == ["ab"]
    assert tsckpt.load(path, []) == {}


def test_like_gives_the_same_nesting(path, format):
    Moments = collections.namedtuple("Moments", "mean count")
    state = {"layers": [W, (W + 1, {7: W + 2})], "m": Moments(0.5, 3), "tags": ["x", "y"]}
    tsckpt.save(path, {**state, "extra": 1}, format=format)
    loaded = tsckpt.load(path, like=state)
    assert list(loaded) == list(state)
    assert (type(loaded["layers"]), type(loaded["layers"][1])) == (list, tuple)
    assert_same(loaded["layers"][1][1][7], W + 2)
    assert (loaded["m"].count, loaded["tags"].tolist()) == (3, [b"x", b"y"])


def test_piece_in_like_reads_that_box(path):
    tsckpt.save(path, {"w": W})
    like = {"w": Piece(np.empty((3, 2), np.float32), shape=(3, 4), start=(0, 1))}
    assert_same(tsckpt.load(path, like=like), {"w": W[:, 1:3]})


@pytest.mark.parametrize("like", [W.T, W.astype(float), "text"])
def test_like_checks_shape_and_dtype(path, like):
    tsckpt.save(path, {"w": W})
    with pytest.raises(ValueError, match=r"tensor 'w': it is stored as float32 \(3, 4\), but like"):
        tsckpt.load(path, like={"w": like})


def test_progress_climbs_to_the_total(path, format):
    tensors = {"a": np.zeros(1 << 19), "b": np.zeros(1 << 19, np.int32), "s": ["x"], "c": 1}
    total = 12 * (1 << 19) + 16
    for run in (
        lambda report: tsckpt.save(path, tensors, format=format, progress=report),
        lambda report: tsckpt.load(path, progress=report),
        lambda report: tsckpt.open(path).verify(progress=report),
    ):
        calls = []
        run(lambda *call, calls=calls: calls.append(call))
        assert len(calls) > 1 and calls == sorted(calls) and calls[-1] == (total, total)
        assert {call[1] for call in calls} == {total}


def test_pickle_reopens_the_same_generation_or_says_it_is_gone(path, format):
    tsckpt.save(path, {"w": W}, format=format)
    pickled = pickle.dumps(tsckpt.open(path))
    assert_same(pickle.loads(pickled)["w"], W)
    tsckpt.save(path, {"w": W + 1}, format=format)
    with pytest.raises(errors.NotFoundError, match="replaced"):
        pickle.loads(pickled)


def test_relative_path_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tsckpt.save("model", {"w": W})
    checkpoint = tsckpt.open("model")
    monkeypatch.chdir("/")
    assert_same(pickle.loads(pickle.dumps(checkpoint))["w"], W)


def test_many_strings_are_verified_and_sampled_in_bounded_memory(path, format, monkeypatch):
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: True)  # or the buffers would be larger
    tsckpt.save(path, {"s": [b"%1000d" % i for i in range(30_000)]}, format=format, durable=False)
    checkpoint = tsckpt.open(path, threads=2)
    tracemalloc.start()
    try:
        assert (checkpoint.verify(), int(checkpoint["s"][12_345])) == ([], 12_345)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_path_tells_what_a_folder_meant(path):
    tsckpt.save(path, {"w": 1})
    assert tsckpt.open(os.path.dirname(path)).path == str(path)
