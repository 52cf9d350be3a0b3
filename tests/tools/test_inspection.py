"""ls, show and verify."""

import os

import numpy as np
import pytest

import tsckpt
from tests.support import FIXTURES, V2_DTYPES, assert_same, flip_byte, pieces, random_tensor
from tsckpt import errors, tools


def test_ls_tells_which_file_holds_each_slice(path, format):
    w = pieces("w", np.ones((2, 4)), [np.s_[0:1, 0:4], np.s_[1:2, 0:4]])
    tsckpt.save(path, w, format=format, max_shard_bytes=32)
    found = tools.ls(path, slices=True)
    slices = dict(zip(["0,1:-", "1,1:-"], tsckpt.open(path).files[-2:], strict=True))
    assert found.tensors == [tools.TensorInfo("w", "w", None, "float64", (2, 4), 64, slices)]
    assert found.files == {file: os.path.getsize(file) for file in tsckpt.open(path).files}


def test_names_are_shown_and_taken_without_tensorflows_suffix():
    objects = FIXTURES / "tensorflow/objects"
    assert "kernel" in [tensor.short_name for tensor in tools.ls(objects).tensors]
    assert tools.show(objects, "kernel").shape == (3, 40)


def test_statistics_leave_out_what_is_not_finite(path):
    w = np.random.default_rng(0).normal(size=(3, 400_000)).astype(np.float32)
    w[0, :3], w[2, -1] = np.nan, -np.inf
    tsckpt.save(path, {"w": w}, durable=False)
    found, finite = tools.show(path, "w"), w[np.isfinite(w)].astype(float)
    assert (found.nan_count, found.inf_count, found.values) == (3, 1, None)
    assert (found.min, found.max) == (finite.min(), finite.max())
    assert found.mean == pytest.approx(finite.mean())
    assert [count for _, _, count in found.histogram] == np.histogram(finite)[0].tolist()


@pytest.mark.parametrize("dtype", V2_DTYPES)
def test_any_bits_of_any_dtype_are_summarised(path, dtype):
    tsckpt.save(path, {"w": (w := random_tensor(dtype, (30, 7)))}, durable=False)
    found = tools.show(path, "w", np.s_[::-2, 1:])
    assert_same(found.values, w[::-2, 1:])
    counted = found.nan_count + found.inf_count + sum(count for _, _, count in found.histogram)
    assert counted == (0 if dtype == "string" else 90)


@pytest.mark.parametrize("index", [..., np.s_[::-1, 3], np.s_[None, 2:, ::-3]])
def test_edges_print_as_the_whole_would(path, index):
    tsckpt.save(path, {"w": (w := np.arange(6000).reshape(30, 40, 5))})
    edges = tools.show(path, "w", index, max_values=10).edges
    assert np.array2string(edges, threshold=0) == np.array2string(w[index], threshold=0)


def test_show_names_a_bad_part(path):
    tsckpt.save(path, {"w": [1]})
    with pytest.raises(errors.InvalidArgumentError, match="tensor 'w'"):
        tools.show(path, "w", 5)


def test_verify_lists_all_damage(path):
    specs = ["", "", "", "8 0,4"]
    tsckpt.ops.SaveV2(path, ["a", "b", "c", "gap"], specs, [np.ones(4)] * 4)
    for offset in 0, 64:
        flip_byte(f"{path}.data-00000-of-00001", offset)
    verdict = tools.verify(path)
    assert (verdict.ok, verdict.damaged, len(verdict.problems)) == (False, ["a", "c", "gap"], 3)


def test_verify_reports_an_index_that_cannot_be_opened(path):
    tsckpt.save(path, {"w": 1})
    flip_byte(f"{path}.index", 3)
    assert "checksum" in tools.verify(path).problems[0]


def test_verify_finds_nan_and_inf_on_request(path):
    tsckpt.save(path, {"n": 1, "s": "", "w": [[1, 2], [np.inf, np.nan]], "z": complex(0, np.nan)})
    assert tools.verify(path).ok
    assert tools.verify(path, finite=True).problems == [
        f"{path}: tensor 'w' has 1 NaN and 1 Inf, the first at [1, 0]",
        f"{path}: tensor 'z' has 1 NaN and 0 Inf",
    ]
