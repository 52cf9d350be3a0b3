import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tsckpt
from tests.support import assert_same, flip_byte, pieces, random_boxes, random_tensor
from tsckpt import errors, ops
from tsckpt._formats import cache

W = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def w(path):
    tsckpt.save(path, {"w": W})
    return tsckpt.open(path)["w"]


@settings(max_examples=150)
@given(
    array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6),
    st.sampled_from(["float32", "int64", "float16", "string", "complex128", "bool"]),
    st.integers(0, 6),
    st.data(),
)
def test_indexing_agrees_with_numpy(path, format, shape, dtype, cuts, data):
    array = random_tensor(dtype, shape)
    boxes = random_boxes(shape, np.random.default_rng(data.draw(st.integers(0, 99))), cuts)
    tsckpt.save(path, pieces("w", array, boxes), format=format, durable=False)
    with tsckpt.open(path) as checkpoint:
        for _ in range(4):
            index = data.draw(basic_indices(shape, allow_newaxis=True))
            assert type(checkpoint["w"][index]) is type(array[index])
            assert_same(checkpoint["w"][index], array[index])


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "int32", "string"])
@pytest.mark.parametrize("writer", ["save", "ops"])
def test_parts_of_a_tensor_that_spans_many_steps(path, format, writer, dtype, verify):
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


def test_reads_into_a_strided_buffer(w):
    out = np.zeros((6, 4), np.float32).T[::2]
    assert w.read(np.s_[1:3], out=out) is out
    assert_same(out, W[1:3])


@pytest.mark.parametrize("out", [np.zeros((4, 6)), W[:3].copy(), np.broadcast_to(W, W.shape), []])
def test_unfit_buffer_is_refused(w, out):
    with pytest.raises(errors.InvalidArgumentError, match="tensor 'w': out"):
        w.read(out=out)


@pytest.mark.parametrize(
    "index", [4, -5, (0, 0, 0), [0, 1], True, 1.0, "a", np.s_[::0], (..., ...)]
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


@pytest.mark.posix
def test_mmap_is_a_read_only_view_that_outlives_the_checkpoint(path):
    big = random_tensor("float64", (20_000,))
    tsckpt.save(path, {"odd": np.int8(1), "big": big, "none": np.zeros((0, 2))})
    with tsckpt.open(path) as checkpoint:
        view, empty = checkpoint["big"].mmap(), checkpoint["none"].mmap()
    tsckpt.save(path, {})
    assert_same(view, big)
    assert (view.flags.writeable, view.flags.aligned, empty.shape) == (False, True, (0, 2))


def test_mmap_verifies_first(path, w):
    flip_byte(f"{path}.data-00000-of-00001", 5)
    with pytest.raises(errors.DataLossError, match="checksum"):
        w.mmap()


def test_mmap_says_what_it_cannot_map(path):
    tsckpt.save(path, {"w": W}, format="v1")
    with pytest.raises(errors.UnimplementedError, match=r"use read\(\)"):
        tsckpt.open(path)["w"].mmap()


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
