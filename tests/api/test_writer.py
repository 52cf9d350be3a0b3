import os

import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, listing, random_tensor
from tsckpt import Piece, errors
from tsckpt._formats.tensorflow.v1 import writer as v1_writer

W = np.arange(12, dtype=np.float32).reshape(3, 4)


def rows(start, stop):
    return Piece(W[start:stop], shape=W.shape, start=(start, 0))


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return W


class OnlyDLPack:
    __dlpack__, __dlpack_device__ = W.__dlpack__, W.__dlpack_device__


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, np.int64(3)),
        (0.5, np.float64(0.5)),
        (True, np.True_),
        (1j, np.complex128(1j)),
        ([2**63, 0], np.uint64([2**63, 0])),
        (ml_dtypes.bfloat16(1), np.array(1, ml_dtypes.bfloat16)),
        ([[1, 2], [3, 4]], np.int64([[1, 2], [3, 4]])),
        ("é\0", np.array("é\0".encode(), object)),
        (["a", b"b\0"], np.array([b"a", b"b\0"], object)),
        (np.array([b"a", b"bc"]), np.array([b"a", b"bc"], object)),
        (np.array([["é"], [""]]).T, np.array([["é".encode(), b""]], object)),
        (np.array(["é"], np.dtypes.StringDType()), np.array(["é".encode()], object)),
        (W.astype(">f4"), W),
        (W.astype(">c8").T, W.astype("c8").T),
        (np.broadcast_to(W[0], (2, 4)), W[[0, 0]]),
        (OnlyArray(), W),
        (OnlyDLPack(), W),
    ],
)
def test_values_become_tensors(path, value, expected):
    tsckpt.save(path, {"x": value})
    assert_same(tsckpt.load(path)["x"], expected)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "object is not a tensor"),
        (np.ma.masked_array([1], [True]), "mask"),
        (np.datetime64("2020"), "no dtype for datetime64"),
        (np.zeros(1, "i4,f4"), "no dtype"),
        (np.array([1, "a"], object), "object of type int"),
        (np.array([1, "a"], object), "object of type int"),
        (Piece([[1], []], shape=(2, 1), start=(0, 0)), "differ in length"),
        (Piece([2**64], shape=[1], start=[0]), "64-bit"),
        (Piece([2**60 + 1, 0.5], shape=[2], start=[0]), "rounded"),
        (Piece(W, shape=(3, 4), start=(1, 0)), "does not fit"),
    ],
)
def test_value_that_would_lose_something_is_refused_by_name(path, value, cause):
    with pytest.raises(errors.InvalidArgumentError, match=f"tensor 'a/x': .*{cause}"):
        tsckpt.save(path, {"first": W, "a": {"x": value}})
    assert listing(path) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "v3"}, "format"),
        ({"threads": 0}, "threads"),
        ({"max_shard_bytes": "1GB"}, "max_shard_bytes"),
        ({"storage_options": {"a": 1}}, "storage_options"),
        ({"tensors": W}, "expected a mapping"),
        ({"tensors": [W]}, "pair"),
        ({"tensors": {object(): W}}, "cannot be a name"),
        ({"tensors": {"a/b": W, "a": {"b": W}}}, "'a/b': that name is taken"),
        ({"progress": True}, "progress"),
        ({"path": "model.index"}, "save to its prefix, 'model'"),
        ({"path": "folder/"}, "names a folder"),
        ({"path": "model.safetensors", "format": "v2"}, "does not suit v2"),
        ({"path": "model.NPZ", "format": "safetensors"}, "end the name with .safetensors"),
        ({"format": "npz"}, "end the name with .npz"),
        ({"path": "model.npz", "max_shard_bytes": 9}, "npz cannot be written in shards"),
        ({"path": "model.npz", "object_graph": True}, "npz cannot hold an object graph"),
    ],
)
def test_bad_arguments_are_refused(path, options, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tsckpt.save(**{"path": path, "tensors": {}, **options})


def test_odd_names_survive(path):
    names = ["\0", "\0w\0\x01\0", "\udcff", "a b\n", "x" * 60_000]
    tsckpt.save(path, [(name, rows(i, i + 1)) for name in names for i in range(3)])
    assert_same(tsckpt.load(path), dict.fromkeys(names, W))


@pytest.mark.parametrize("write", [tsckpt.save, tsckpt.save_part])
def test_save_cannot_hide_a_folders_checkpoints(tmp_path, write):
    tsckpt.save(tmp_path / "run/model", {"w": 1})
    with pytest.raises(errors.InvalidArgumentError, match="names a folder"):
        write(tmp_path / "run", {"w": 2})
    assert os.listdir(tmp_path) == ["run"]


def test_folder_made_later_does_not_stop_saves(path):
    tsckpt.save(path, {"w": 1})
    os.mkdir(path)
    tsckpt.save(path, {"w": 2})
    assert tsckpt.load(path) == {"w": 2}


def test_missing_folders_are_made_and_unmade(tmp_path):
    with pytest.raises(errors.InvalidArgumentError):
        tsckpt.save(tmp_path / "a/b/model", {"w": W, "x": object()})
    assert os.listdir(tmp_path) == []
    tsckpt.save(tmp_path / "a/b/model", {})
    assert tsckpt.load(tmp_path / "a/b") == {}


def test_writer_never_commits_half_of_a_value(path):
    writer = tsckpt.Writer(path)
    with pytest.raises(errors.InvalidArgumentError, match="'n/b'"):
        writer.add("n", {"a": 1, "b": object()})
    with pytest.raises(errors.InvalidArgumentError, match="failed already"):
        writer.close()
    assert listing(path) == []


def test_max_shard_bytes_spreads_and_cuts(path, format):
    tensors = {"big": random_tensor("float32", (7, 900)), "small": W, "tiny": np.float32(1)}
    tsckpt.save(path, tensors, format=format, max_shard_bytes=3000)
    checkpoint = tsckpt.open(path)
    data = [file for file in checkpoint.files if not file.endswith(".index")]
    assert len(data) >= 9
    assert max(map(os.path.getsize, data)) <= (3000 if format == "v2" else 3300)
    assert_same(tsckpt.load(path), tensors)


def test_what_tensorflow_could_not_join_is_left_whole(path):
    tsckpt.save(path, {"h": np.zeros(99, np.float16), "s": ["text"] * 99}, max_shard_bytes=64)
    assert [len(tensor.slices) for tensor in tsckpt.open(path).values()] == [1, 1]


@pytest.mark.parametrize("dtype", ["int8", "float64", "string"])
def test_v1_splits_a_tensor_over_its_slice_limit(path, monkeypatch, dtype):
    monkeypatch.setattr(v1_writer, "MAX_SLICE_BYTES", 2000)
    array = random_tensor(dtype, (3, 500))
    tsckpt.save(path, {"w": array}, format="v1")
    assert len(tsckpt.open(path)["w"].slices) > 3
    assert_same(tsckpt.load(path)["w"], array)


def test_long_strings_round_trip(path, format):
    strings = np.array([b"a", os.urandom(3 << 20), b"", b"b" * 600_000], object)
    tsckpt.save(path, {"s": strings}, format=format)
    assert_same(tsckpt.load(path)["s"], strings)


def test_variants_are_carried_untouched_and_can_be_sliced(path):
    variants = np.array([tsckpt.Variant.from_bytes(bytes([10, 1, i])) for i in range(4)])
    halves = [("v", Piece(variants[i : i + 2], shape=(4,), start=(i,))) for i in (0, 2)]
    tsckpt.save(path, [*halves, ("one", variants[0])])
    assert_same(tsckpt.open(path)["v"][1:3], variants[1:3])
    assert tsckpt.open(path)["one"][()] == variants[0]


@pytest.mark.large
def test_string_over_4_gib_round_trips(path):
    strings = np.array([b"short", bytes(2**32 + 1)], object)
    tsckpt.save(path, {"s": strings}, durable=False)
    assert tsckpt.load(path)["s"].tolist() == strings.tolist()
