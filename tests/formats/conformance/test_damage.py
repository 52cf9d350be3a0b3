import contextlib
import os
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.support import (
    HOLDS,
    assert_same,
    flip_byte,
    pieces,
    random_tensor,
)
from tsckpt import errors, tools
from tsckpt._formats import registry

W = np.arange(6, dtype=np.float32).reshape(2, 3)
WITH_CHECKSUMS = [name for name in registry.writable_names() if name != "safetensors"]
with_checksums = pytest.mark.parametrize("format", WITH_CHECKSUMS)


def variations(content):
    for size in range(len(content)):
        yield content[:size]
    for at, byte in enumerate(content):
        values = (
            range(256) if "TSCKPT_EVERY_VALUE" in os.environ else (0, 255, byte ^ 1, byte ^ 128)
        )
        for value in set(values) - {byte}:
            yield content[:at] + bytes([value]) + content[at + 1 :]


def problems_at(path):
    """Only opening may raise. `verify` must list its problems, whatever they are."""
    try:
        checkpoint = tsckpt.open(path)
    except errors.CheckpointError as error:
        return [error]
    return checkpoint.verify()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of a damaged shard
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.exhaustive
def test_any_changed_byte_or_truncation_gives_right_values_or_an_error(path, format, sharded):
    """Without checksums, the values may be wrong, but nothing else may be."""
    abilities = registry.named(format)
    others = {"i": np.int64([-1, 300])}
    if "string" in HOLDS[format]:
        others["s"] = np.array([b"no", b"yes"], object)
    tensors = [*others.items(), *pieces("w", W, [np.s_[0:2, 0:1], np.s_[0:2, 1:3]])]
    limit = 32 if sharded and abilities.can_shard else None
    tsckpt.save(path, tensors[::-1] if sharded else tensors, format=format, max_shard_bytes=limit)
    refused = 0
    for file in map(Path, tsckpt.open(path).files):
        original = file.read_bytes()
        for content in variations(original):
            file.write_bytes(content)
            try:
                loaded = tsckpt.load(path)
            except errors.CheckpointError as error:
                refused += 1
                assert (
                    error.path.startswith(path) or file.suffix == ".json" or error.path == str(file)
                )
                assert problems_at(path) or "has no dtype for" in error.reason
            else:
                if format in WITH_CHECKSUMS:
                    assert_same(loaded, others | {"w": W})
            with contextlib.suppress(errors.CheckpointError):  # unverified, any values may come
                tsckpt.load(path, verify=False)
        file.write_bytes(original)
    assert refused > 500


@with_checksums
@pytest.mark.parametrize("count", [100, 500_000])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_damage_is_found_by_every_kind_of_read(path, format, dtype, count):
    array = np.arange(count, dtype=dtype) % 100 + 1000
    tsckpt.save(path, {"w": array}, format=format)
    damaged = tsckpt.open(path).files[-1]
    content = Path(damaged).read_bytes()
    start = content.find(array.tobytes())  # or -1, where V1 has varints
    flip_byte(damaged, start + array.nbytes // 2 if start >= 0 else len(content) // 2)
    reads = [lambda w: w.read(), lambda w: w[::2]]
    if format != "v1":
        reads.append(lambda w: w.mmap())
    for read in reads:
        with pytest.raises(errors.DataLossError) as failure:
            read(tsckpt.open(path)["w"])
        assert failure.value.path == damaged


@with_checksums
@pytest.mark.parametrize("verify", [True, False])
def test_verify_lists_every_problem_and_the_rest_stays_readable(path, format, verify):
    tensors = {name: random_tensor("float32", (300_000,), i) for i, name in enumerate("abcd")}
    tsckpt.save(path, tensors, format=format)
    checkpoint = tsckpt.open(path, verify=verify)
    for offset in 1_800_000, 4_200_000:
        flip_byte(checkpoint.files[-1], offset)
    found = [(type(error), error.path, error.tensor) for error in checkpoint.verify()]
    assert found == [(errors.DataLossError, checkpoint.files[-1], name) for name in "bd"]
    assert tools.verify(path).damaged == ["b", "d"]
    assert_same(checkpoint["c"], tensors["c"])
    unverified = tsckpt.load(path, verify=False)["b"]
    assert (unverified.view("u4") != tensors["b"].view("u4")).sum() == 1


@pytest.mark.parametrize("count", [500, 500_000])
def test_file_cut_off_after_opening(path, format, count):
    tsckpt.save(path, {"w": np.zeros(count)}, format=format)
    checkpoint = tsckpt.open(path)
    os.truncate(checkpoint.files[-1], count * 4)
    with pytest.raises(errors.DataLossError, match=r"tensor 'w'.*cut off"):
        checkpoint["w"].read()
    assert "w" in [problem.tensor for problem in checkpoint.verify()]
