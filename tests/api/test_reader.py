import collections
import pickle
import tracemalloc

import numpy as np
import pytest

import tsckpt
from tests.support import (
    assert_same,
)
from tsckpt import Piece
from tsckpt._storage.local.filesystem import LocalFile

W = np.arange(12, dtype=np.float32).reshape(3, 4)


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


def test_like_gives_the_same_nesting(path):
    Moments = collections.namedtuple("Moments", "mean count")
    state = {"layers": [W, (W + 1, {7: W + 2})], "m": Moments(0.5, 3), "tags": ["x", "y"]}
    tsckpt.save(path, {**state, "extra": 1})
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


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        ("enc", ["enc.b", "enc/w"]),
        ("enc/", ["enc/w"]),
        ("step", ["step"]),
        (["enc/w", "enc"], ["enc.b", "enc/w"]),
    ],
)
def test_a_name_may_be_a_scope(path, scope, expected):
    tsckpt.save(path, dict.fromkeys(["enc/w", "enc.b", "encoder/w", "step", "step/more"], 1))
    assert sorted(tsckpt.load(path, scope)) == expected
    with pytest.raises(KeyError, match="no tensor 'en'"):
        tsckpt.load(path, "en")


def test_a_dotted_scope_is_nested_as_it_was_saved(path):
    tsckpt.save(path, {"model": {"enc.w": 1, "head.w": 2}})
    assert tsckpt.load(path, "model/enc", nested=True) == {"model": {"enc.w": 1}}


def test_ipython_is_given_the_names(path):
    tsckpt.save(path, {"b": 1, "a": {"w": 2}})
    assert tsckpt.open(path)._ipython_key_completions_() == ["a/w", "b"]
