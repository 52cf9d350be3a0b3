import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tsckpt
from tests.support import (
    HOLDS,
    V2_DTYPES,
    assert_same,
    listing,
    pieces,
    random_boxes,
    random_tensor,
    storable,
)
from tsckpt import Piece, errors, tools

W = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("dtype", V2_DTYPES)
def test_every_dtype_round_trips_whole_and_in_pieces_or_is_refused(path, format, dtype):
    shapes = {"scalar": (), "empty": (3, 0), "vector": (17,), "cube": (3, 4, 5)}
    if (format, dtype) == ("safetensors", "float4_e2m1fn"):  # it holds them only in pairs
        shapes |= {"scalar": (2,), "vector": (18,)}
    tensors = {name: storable(dtype, shape, format) for name, shape in shapes.items()}
    sliced = pieces("sliced", tensors["cube"], random_boxes((3, 4, 5), np.random.default_rng(1), 6))
    if dtype not in HOLDS[format]:
        with pytest.raises(errors.UnimplementedError, match=f"cannot hold .*{dtype}") as refusal:
            tsckpt.save(path, tensors, format=format)
        assert (refusal.value.path, refusal.value.tensor, listing(path)) == (path, "scalar", [])
        return
    tsckpt.save(path, [*tensors.items(), *sliced], format=format, durable=False)
    loaded = tsckpt.load(path)
    assert_same(loaded, {**tensors, "sliced": tensors["cube"]})
    assert all(a.flags.writeable and a.flags.c_contiguous for a in loaded.values())
    assert tsckpt.open(path)["cube"].dtype_name == dtype
    assert tsckpt.open(path).verify() == []


def test_found_by_its_folder_by_any_file_and_by_a_pattern(tmp_path, path, format):
    tsckpt.save(path, {"w": W}, format=format)
    for other in tmp_path, *tsckpt.open(path).files:
        assert (tsckpt.open(other).path, tsckpt.open(other).format) == (path, format)
    assert_same(tsckpt.load(tmp_path / "mod*"), {"w": W})
    tsckpt.save(path.replace("model", "second"), {"w": W}, format=format)
    with pytest.raises(errors.InvalidArgumentError, match="2 checkpoints could be meant"):
        tsckpt.open(tmp_path)


def test_names_and_like_choose_what_is_loaded(path, format, number):
    tsckpt.save(path, {"layers": [W, {"b": W + 1}], "step": number(3)}, format=format)
    assert_same(tsckpt.load(path, ["step", "layers/0"]), {"step": np.array(3), "layers/0": W})
    column = Piece(np.empty((3, 1), np.float32), shape=(3, 4), start=(0, 2))
    first, second = tsckpt.load(path, like={"layers": (W, {"b": column})})["layers"]
    assert_same({"w": first, "b": second["b"]}, {"w": W, "b": W[:, 2:3] + 1})
    with pytest.raises(errors.TensorNotFoundError, match="did you mean 'step'"):
        tsckpt.load(path, "stepp")


def test_checkpoint_is_a_mapping_in_name_order(path, format, number):
    tsckpt.save(path, {"b": number(1), "a": {"é": number(2), "z": number(3)}}, format=format)
    with tsckpt.open(path) as checkpoint:
        assert list(checkpoint) == ["a/z", "a/é", "b"]
        assert ("b" in checkpoint, "c" in checkpoint, checkpoint.get("c", 5)) == (True, False, 5)
        assert checkpoint.get("b")[()] == 1
        assert checkpoint.format == format
        assert sorted(map(os.path.basename, checkpoint.files)) == listing(path)
    with pytest.raises(errors.InvalidArgumentError, match="closed"):
        checkpoint["b"].read()


def test_progress_climbs_to_the_total(path, format, number):
    tensors = {"a": np.zeros(1 << 19), "b": np.zeros(1 << 19, np.int32), "c": number(1)}
    tensors["s"] = ["x"] if "string" in HOLDS[format] else number(0.5)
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


@pytest.mark.parametrize("new", [{"a": W, "b": W + 2}, {"b": W, "a": W + 1}])
def test_pickle_reopens_the_same_generation_or_says_it_is_gone(path, format, new):
    tsckpt.save(path, {"a": W, "b": W + 1}, format=format)
    pickled = pickle.dumps(tsckpt.open(path))
    assert_same(pickle.loads(pickled)["a"], W)
    tsckpt.save(path, new, format=format)
    with pytest.raises(errors.NotFoundError, match="replaced"):
        pickle.loads(pickled)


@settings(max_examples=150)
@given(
    array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6),
    st.integers(0, 6),
    st.data(),
)
def test_indexing_agrees_with_numpy(path, format, shape, cuts, data):
    kinds = ["float32", "int64", "float16", "string", "complex128", "bool"]
    array = storable(
        data.draw(st.sampled_from([k for k in kinds if k in HOLDS[format]])), shape, format
    )
    boxes = random_boxes(shape, np.random.default_rng(data.draw(st.integers(0, 99))), cuts)
    tsckpt.save(path, pieces("w", array, boxes), format=format, durable=False)
    with tsckpt.open(path) as checkpoint:
        for _ in range(4):
            index = data.draw(basic_indices(shape, allow_newaxis=True))
            assert type(checkpoint["w"][index]) is type(array[index])
            assert_same(checkpoint["w"][index], array[index])


@pytest.mark.parametrize("verify", [True, False])
def test_parts_of_a_large_tensor(path, format, verify):
    array = random_tensor("float32", (70, 31, 301))
    tsckpt.save(path, {"a": np.int8(1), "w": array}, format=format, durable=False)
    stored = tsckpt.open(path, verify=verify, threads=3)["w"]
    for index in np.s_[33], np.s_[..., 7], np.s_[5:65, ::3, ::-2], np.s_[69, 30, 10], np.s_[...]:
        assert_same(stored[index], array[index])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("index", np.s_[..., 1:3])
def test_reads_into_the_callers_array(path, format, order, index):
    tsckpt.save(path, {"w": W}, format=format)
    out = np.zeros(W[index].shape, np.float32, order)
    assert tsckpt.open(path)["w"].read(index, out=out) is out
    assert_same(out, W[index])


@pytest.mark.posix
def test_mmap_is_a_read_only_view_that_outlives_the_checkpoint(path, format):
    big = random_tensor("float64", (20_000,))
    tsckpt.save(path, {"odd": np.int8(1), "big": big, "none": np.zeros((0, 2))}, format=format)
    with tsckpt.open(path) as checkpoint:
        assert checkpoint["none"].mmap().shape == (0, 2)
        if format == "v1":
            with pytest.raises(errors.UnimplementedError, match=r"use read\(\)"):
                checkpoint["big"].mmap()
            return
        view = checkpoint["big"].mmap()
    tsckpt.save(path, {}, format=format)
    assert_same(view, big)
    assert not view.flags.writeable
    assert view.flags.aligned


@pytest.mark.posix
def test_open_checkpoint_keeps_its_values_when_it_is_replaced(path, format):
    tsckpt.save(path, {"w": W}, format=format)
    checkpoint = tsckpt.open(path)
    tsckpt.save(path, {"w": W + 1}, format=format)
    assert_same(checkpoint["w"], W)
    assert_same(tsckpt.load(path)["w"], W + 1)


def test_tools_read_it(tmp_path, path, format, number):
    tsckpt.save(path, {"w": W, "step": number(3)}, format=format)
    listed = tools.ls(path)
    assert (listed.format, [tensor.nbytes for tensor in listed.tensors]) == (format, [8, 48])
    assert tools.show(path, "w", np.s_[1]).max == 7
    assert tools.verify(path, finite=True).ok
    tools.convert(path, tmp_path / "copy", cast="float16")
    assert [change.name for change in tools.diff(path, tmp_path / "copy").changed] == ["w"]


@pytest.fixture
def shared(path, format):
    tensors = {dtype: random_tensor(dtype, (300, 700)) for dtype in ("float32", "int64")}
    if "string" in HOLDS[format]:
        tensors["string"] = storable("string", (300, 50), format)
    tsckpt.save(path, tensors, format=format, durable=False)
    checkpoint = tsckpt.open(path)

    def read_some(seed):
        for name, array in tensors.items():
            assert_same(checkpoint[name][seed :: seed + 1], array[seed :: seed + 1])

    return checkpoint, read_some


def test_reads_from_many_threads(shared):
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(shared[1], range(40)))) == 40


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_reads_after_fork(shared):
    shared[1](0)
    children = [
        multiprocessing.get_context("fork").Process(target=shared[1], args=(i,)) for i in (0, 1)
    ]
    for child in children:
        child.start()
    shared[1](2)
    assert [child.join(60) or child.exitcode for child in children] == [0, 0]


def test_closing_during_reads_gives_right_values_or_an_error(shared):
    checkpoint, read_some = shared
    with ThreadPoolExecutor(4) as pool:
        reads = [pool.submit(read_some, 0) for _ in range(200)]
        reads[0].result()
        checkpoint.close()
    failures = [read.exception() for read in reads if read.exception()]
    assert failures
    assert all(isinstance(e, errors.InvalidArgumentError) and "closed" in str(e) for e in failures)
