"""The tools read each byte about once, in batches, and their kernels agree with NumPy."""

import functools
import gc
import os
import sys
import tracemalloc

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, flip_byte, pieces, random_tensor, through_python
from tsckpt import ops, tools
from tsckpt._core import dtypes
from tsckpt._core.casts import computable
from tsckpt._kernels.arrays import _floats
from tsckpt._storage.local.filesystem import LocalFile
from tsckpt.tools._compare.values import ArrayComparator
from tsckpt.tools._verify.damage import _non_finite_bits

FLOATS = [dtype for dtype in dtypes.TENSORFLOW_DTYPES if dtype.is_float]
COMMANDS = {
    "verify": lambda path, out: tools.verify(path, finite=True).ok,
    "convert": lambda path, out: tools.convert(path, out).written,
    "average": lambda path, out: tools.average([path], out).written,
}


@pytest.fixture
def reads(monkeypatch):
    through_python(monkeypatch)
    read, sizes = LocalFile.read_some, []
    monkeypatch.setattr(LocalFile, "read_some", lambda *call: sizes.append(n := read(*call)) or n)
    return sizes


@functools.cache
def wide():
    return np.arange(2500 * 4096, dtype=np.float32).reshape(2500, 4096)


def save_in_columns(path, width, **options):
    boxes = [np.s_[0:2500, at : at + width] for at in range(0, 4096, width)]
    tsckpt.save(path, pieces("w", wide(), boxes), durable=False, **options)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("width", [8, 64, 128, 512, 1024])
def test_column_slices_are_read_about_twice_at_most(path, format, reads, command, width):
    save_in_columns(path, width, format=format)
    reads.clear()
    assert COMMANDS[command](path, f"{path}-out")
    assert sum(reads) < 2.3 * wide().nbytes
    if command != "verify":
        assert_same(tsckpt.load(f"{path}-out")["w"], wide())


@pytest.mark.parametrize("command", COMMANDS)
def test_threads_share_the_pass_over_a_tensor_without_chunk_checksums(path, reads, command):
    ops.SaveV2(path, ["w"], [""], [wide()])
    assert COMMANDS[command](path, f"{path}-out")
    assert sum(reads) < 2.3 * wide().nbytes


@pytest.mark.parametrize("ending", ["", ".safetensors", ".npz"])
def test_many_columns_are_joined_and_compared(path, ending):
    save_in_columns(path + ending, 32)
    tsckpt.save(f"{path}-whole", {"w": wide()}, durable=False)
    assert tools.diff(path + ending, f"{path}-whole").same


@pytest.mark.parametrize("width", [128, 512, 2048])
def test_the_memory_of_an_average_does_not_grow_with_its_sources(path, width):
    save_in_columns(path, width)
    tracemalloc.start()
    try:
        tools.average([path] * 8, f"{path}-mean")
        assert tracemalloc.get_traced_memory()[1] < 3 * wide().nbytes
    finally:
        tracemalloc.stop()
    assert_same(tsckpt.load(f"{path}-mean")["w"], wide())


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("command", COMMANDS)
def test_a_temporary_copy_ends_with_its_command(path, command):
    save_in_columns(path, 32)
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        assert COMMANDS[command](path, f"{path}-out")
        assert len(os.listdir("/proc/self/fd")) <= before
    finally:
        gc.enable()


def small_tensors(shift):
    kinds = ["float32", "float16", "int16"]
    return {f"t{i}": np.full((i % 5, 9), i + shift, kinds[i % 3]) for i in range(1000)}


def test_small_tensors_are_read_together(path, format, reads):
    tsckpt.save(a := f"{path}-a", small_tensors(0), format=format)
    tsckpt.save(b := f"{path}-b", small_tensors(2), format=format)
    reads.clear()
    assert [change.max_difference for change in tools.diff(a, b).changed] == [2] * 800
    assert tools.verify(a, finite=True).ok
    tools.average([a, b], f"{path}-mean")
    tools.convert(a, f"{path}-cast", cast="float64")
    assert len(reads) < 100
    expected = {k: v if v.dtype.kind == "f" else v + 1 for k, v in small_tensors(1).items()}
    assert_same(tsckpt.load(f"{path}-mean"), expected)
    expected = {
        k: v.astype(float) if v.dtype.kind == "f" else v for k, v in small_tensors(0).items()
    }
    assert_same(tsckpt.load(f"{path}-cast"), expected)


def test_one_pass_finds_both_damage_and_nan(path):
    tensors = {
        name: np.zeros(size)
        for name, size in zip("abcdef", [9, 9, 9, 10**6, 10**6, 0], strict=True)
    }
    tensors["c"][[4, 5]], tensors["e"][[999_999, 600_000]] = np.nan, -np.inf
    tsckpt.save(path, tensors)
    for offset in 80, 7_000_000:
        flip_byte(tsckpt.open(path).files[1], offset)
    verdict = tools.verify(path, finite=True)
    assert verdict.damaged == list("bcde")
    causes = [
        "checksum",
        "2 NaN and 0 Inf, the first at [4]",
        "checksum",
        "2 Inf, the first at [600000]",
    ]
    assert all(map(str.__contains__, verdict.problems, causes))


@pytest.mark.parametrize(
    "dtype", [d for d in dtypes.TENSORFLOW_DTYPES if d.is_inexact], ids=lambda d: d.name
)
def test_the_bits_of_nan_and_inf_are_known(dtype):
    values = random_tensor(dtype.name, (6000, 1))
    with np.errstate(all="ignore"):
        expected = ~np.isfinite(computable(values, dtype))[:, 0]
    found = [_floats.has_pattern(value, *_non_finite_bits(dtype.code)) for value in values]
    assert found == expected.tolist()
    assert any(found) or dtype.name == "float4_e2m1fn"


@pytest.mark.parametrize("tolerances", [(0, 0), (0.1, 0), (0, 0.5), (np.inf, 0)])
@pytest.mark.parametrize("first", FLOATS, ids=lambda dtype: dtype.name)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_compiled_comparison_agrees_with_numpy(first, tolerances):
    smooth = np.random.default_rng(0).normal(size=(2, 5003)).round(1)
    for second in first, dtypes.BY_NAME["float32"]:
        comparator = ArrayComparator(first, second, *tolerances)
        wild = random_tensor(first.name, (5003,), 1), random_tensor(second.name, (5003,), 2)
        tame = smooth[0].astype(first.numpy), smooth[1].astype(second.numpy)
        half_alike = wild[0], np.concatenate([wild[0][:4000].astype(second.numpy), tame[1][4000:]])
        for a, b in wild, tame, half_alike:
            assert comparator(a, b) == comparator.with_numpy(a, b)
