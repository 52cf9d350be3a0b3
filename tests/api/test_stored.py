import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, pieces, random_boxes, random_tensor, through_python
from tsckpt import errors, ops
from tsckpt._formats import cache
from tsckpt._storage.local.filesystem import LocalFile

W = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def w(path):
    tsckpt.save(path, {"w": W})
    return tsckpt.open(path)["w"]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "int32", "string"])
@pytest.mark.parametrize("writer", ["save", "ops"])
def test_parts_of_a_tensor_that_spans_many_segments(path, format, writer, dtype, verify):
    array = random_tensor(dtype, (70, 31, 11 if dtype == "string" else 301))
    if writer == "save":
        tsckpt.save(path, {"a": np.int8(1), "w": array}, format=format, durable=False)
    else:
        (ops.SaveSlices if format == "v1" else ops.SaveV2)(
            path, ["a", "w"], ["", ""], [True, array]
        )
    indices = np.s_[33, :, 5:9, ::-7, ..., 3:60:2, -1]
    indices = [*indices, np.s_[:, 4], np.s_[..., 7], np.s_[5:65, ::3, ::-2], (69, 30, 10)]
    kept_open = tsckpt.open(path, verify=verify, threads=3)["w"]
    for index in indices:
        assert_same(tsckpt.open(path, verify=verify)["w"][index], array[index])
        assert_same(kept_open[index], array[index])


def test_attributes(w):
    assert (w.name, w.shape, w.ndim, w.size, len(w)) == ("w", (4, 6), 2, 24, 4)
    assert (w.dtype, w.dtype_name, w.nbytes) == (np.float32, "float32", 96)
    assert w.slices == (tsckpt.TensorSlice.parse("-:-"),)
    assert repr(w) == "<StoredTensor 'w': float32 (4, 6)>"
    assert_same(np.asarray(w), W)
    assert_same(np.array(list(w)), W)
    assert_same(pickle.loads(pickle.dumps(w))[1], W[1])


def test_nbytes_of_strings_is_their_size_on_disk(path, format):
    tsckpt.save(path, {"s": [b"x" * 1000] * 3}, format=format)
    assert 3000 < tsckpt.open(path)["s"].nbytes < 3050


@pytest.mark.parametrize("out", [np.zeros((4, 6)), W[:3].copy(), np.broadcast_to(W, W.shape), []])
def test_unfit_buffer_is_refused(w, out):
    with pytest.raises(errors.InvalidArgumentError, match="tensor 'w': out"):
        w.read(out=out)


@pytest.mark.parametrize(
    "index",
    [
        *[4, -5, (0, 0, 0), True, 1.0, "a", np.s_[::0], (..., ...)],
        *[[4], [0.5], ["a"], [True], [[0], [0, 1]], ([0], [0]), ([0], 6), ([0], 0, 0), [2**64]],
    ],
)
def test_bad_index_is_an_index_error_that_names_the_tensor(w, index):
    with pytest.raises(IndexError, match="tensor 'w'"):
        w[index]


def test_covers_sees_a_selection_that_steps_over_a_gap(path):
    ops.SaveV2(path, ["w", "w"], ["4 6 0,1:-", "4 6 2,2:-"], [W[:1], W[2:]])
    w = tsckpt.open(path)["w"]
    assert [w.covers(index) for index in np.s_[..., 1, ::2, 2:, 1:1]] == [0, 0, 1, 1, 1]
    assert_same(w[::2], W[::2])
    assert [str(problem) for problem in tsckpt.open(path).verify()] == [
        f"{path}: tensor 'w' is only partly stored; no slice covers '1,1:-'"
    ]


@pytest.mark.parametrize(("dtype", "size"), [("f4", 60_000), ("i8", 60_000), ("i4", 1_200_000)])
def test_parts_of_many_v1_tensors_do_not_pile_up(path, monkeypatch, dtype, size):
    monkeypatch.setattr(cache, "_MAX_BYTES", 1 << 20)
    tsckpt.save(path, {i: np.full(size, i, dtype) for i in range(40)}, format="v1", durable=False)
    checkpoint = tsckpt.open(path)
    tracemalloc.start()
    try:
        assert [checkpoint[str(i)][7] for i in range(40)] == list(range(40))
        assert tracemalloc.get_traced_memory()[0] < 3 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "index",
    [
        *[[3, 1, 1, -1], [], [[0, 1], [4, 0]], np.uint8([2]), range(1, 4), np.arange(5) % 2 == 0],
        *np.s_[([4, 0], ...), (..., [2, 0]), (None, [1], -1)],
        np.s_[[1, 2], ::-2],
        np.s_[0, :, [2, 1]],
        np.s_[1:1, [0]],
    ],
    ids=repr,
)
def test_a_list_gathers_as_in_numpy(path, format, index):
    cube = np.arange(60.0).reshape(5, 4, 3)
    tsckpt.save(
        path,
        pieces("w", cube, random_boxes(cube.shape, np.random.default_rng(0), 5)),
        format=format,
    )
    assert_same(tsckpt.open(path)["w"][index], cube[index])


def test_gathering_passes_once_over_a_tensor_with_one_checksum(path, monkeypatch):
    table = np.arange(2**20, dtype=np.float32).reshape(-1, 64)
    ops.SaveV2(path, ["w"], [""], [table])
    stored, sizes, read = tsckpt.open(path)["w"], [], LocalFile.read_some
    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "read_some", lambda *a: sizes.append(n := read(*a)) or n)
    assert_same(stored[rows := list(range(0, len(table), 1000))], table[rows])
    assert sum(sizes) < 1.5 * table.nbytes


def test_one_element_is_a_number(path):
    tsckpt.save(path, {"half": np.array([[1.5]], ml_dtypes.bfloat16), "step": 7, "w": W})
    half, step, w = tsckpt.open(path).values()
    assert (float(half), int(step), complex(step), float(step)) == (1.5, 7, 7, 7)
    with pytest.raises(TypeError, match="'w' has 24 elements"):
        float(w)


def test_gathering_many_columns_passes_over_the_tensor_once(path, monkeypatch):
    tsckpt.save(path, {"w": (table := np.arange(2**20, dtype=np.float32).reshape(-1, 256))})
    stored, sizes, read = tsckpt.open(path)["w"], [], LocalFile.read_some
    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "read_some", lambda *a: sizes.append(n := read(*a)) or n)
    assert_same(stored[:, columns := list(range(3, 256, 2))], table[:, columns])
    assert sum(sizes) <= table.nbytes
