import contextlib
import gzip
import io
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests import forge
from tests.safety.lies import LIES
from tests.support import assert_same, flip_byte, pieces, random_tensor, run_python
from tsckpt import errors
from tsckpt._storage.local.filesystem import LocalFileSystem

W = np.arange(6, dtype=np.float32).reshape(2, 3)
TENSORS = {"i": np.int64([-1, 300]), "s": np.array([b"no", b"yes"], object), "w": W}


def variations(content):
    for size in range(len(content)):
        yield content[:size]
    for at, byte in enumerate(content):
        values = (
            range(256) if "TSCKPT_EVERY_VALUE" in os.environ else (0, 255, byte ^ 1, byte ^ 128)
        )
        for value in set(values) - {byte}:
            yield content[:at] + bytes([value]) + content[at + 1 :]


@pytest.mark.parametrize("max_shard_bytes", [None, 32])
def test_any_changed_byte_or_truncation_gives_right_values_or_an_error(
    path, format, max_shard_bytes
):
    columns = pieces("w", W, [np.s_[0:2, 0:1], np.s_[0:2, 1:3]])
    tensors = [("i", TENSORS["i"]), ("s", TENSORS["s"]), *columns]
    tsckpt.save(path, tensors, format=format, max_shard_bytes=max_shard_bytes)
    refused = 0
    for file in map(Path, tsckpt.open(path).files):
        original = file.read_bytes()
        for content in variations(original):
            file.write_bytes(content)
            try:
                loaded = tsckpt.load(path)
            except errors.CheckpointError:
                refused += 1
                with contextlib.suppress(errors.CheckpointError):
                    assert tsckpt.open(path).verify()
            else:
                assert_same(loaded, TENSORS)
            with contextlib.suppress(errors.CheckpointError):
                tsckpt.load(path, verify=False)
        file.write_bytes(original)
    assert refused > 500


def test_lying_files_are_refused_with_little_memory(tmp_path):
    script = "import runpy; runpy.run_module('tests.safety.lies', run_name='__main__')"
    assert run_python(script, tmp_path).splitlines() == [f"{name}: refused" for name in LIES]


@pytest.fixture
def looks(monkeypatch):
    """The paths that were looked up. On an object store, each is a request."""
    paths = []
    for method in LocalFileSystem.stamp, LocalFileSystem.open:

        def counted(fs, path, method=method):
            paths.append(path)
            return method(fs, path)

        monkeypatch.setattr(LocalFileSystem, method.__name__, counted)
    return paths


@pytest.mark.parametrize("shard", [0, 4999])
def test_missing_v2_shards_are_not_looked_for_one_by_one(path, looks, shard):
    entries = {name: forge.entry(4, (1,), b"\7", shard=n) for name, n in [(b"a", shard), (b"b", 5)]}
    forge.v2(path, entries, b"\7", header=forge.field(1, 5000))
    os.rename(f"{path}.data-00000-of-00001", f"{path}.data-{shard:05d}-of-05000")
    with tsckpt.open(path) as checkpoint:
        assert checkpoint["a"][0] == 7
        with pytest.raises(errors.NotFoundError, match="00005-of-05000: this file is missing"):
            checkpoint["b"][0]
    with pytest.raises(errors.NotFoundError, match="00005-of-05000: this file is missing"):
        tsckpt.ops.MergeV2Checkpoints(checkpoint_prefixes=[path], destination_prefix=f"{path}2")
    assert len(looks) < 100


@pytest.mark.parametrize("shard", ["00003", "04999"])
def test_missing_v1_shards_are_not_looked_for_one_by_one(path, looks, shard):
    tsckpt.save(path, {"a": 7}, format="v1")
    os.rename(path, f"{path}-{shard}-of-05000")
    with pytest.raises(errors.NotFoundError, match="4999 of its 5000 shards are missing"):
        tsckpt.open(f"{path}-{shard}-of-05000")
    assert len(looks) < 100


@pytest.mark.parametrize("verify", [True, False])
def test_verify_lists_every_problem_and_the_rest_stays_readable(path, format, verify):
    tensors = {name: random_tensor("float32", (70_000,), i) for i, name in enumerate("abcd")}
    tsckpt.save(path, tensors, format=format)
    checkpoint = tsckpt.open(path, verify=verify)
    for offset in 400_000, 1_000_000:
        flip_byte(checkpoint.files[-1], offset)
    problems = checkpoint.verify()
    assert all(isinstance(problem, errors.DataLossError) for problem in problems)
    pattern = rf"{checkpoint.files[-1]}: tensor '(.)' fails its checksum \(bytes (\d+)-(\d+)\)"
    found = [re.fullmatch(pattern, str(problem)).groups() for problem in problems]
    assert [name for name, _, _ in found] == ["b", "d"]
    assert int(found[0][1]) <= 400_000 < int(found[0][2])
    assert_same(checkpoint["c"], tensors["c"])


def test_verify_sees_damage_to_the_index_after_opening(path, format):
    tsckpt.save(path, {}, format=format)
    checkpoint = tsckpt.open(path)
    flip_byte(checkpoint.files[0], 4)
    assert "the index fails its checksum" in str(*checkpoint.verify())


def test_file_cut_off_after_opening(path, format):
    tsckpt.save(path, {"w": np.zeros(500_000)}, format=format)
    checkpoint = tsckpt.open(path)
    os.truncate(checkpoint.files[-1], 1_000_000)
    with pytest.raises(errors.DataLossError, match=r"tensor 'w'.*cut off"):
        checkpoint["w"].read()


def npz():
    np.savez(buffer := io.BytesIO(), w=W)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "model.ckpt",
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        ("model.ckpt", b"", "empty"),
        ("model.ckpt.index", b"\0\0\6\x08\1" + bytes(99), "cut off"),
        ("model.ckpt", npz(), "PyTorch"),
        ("model.ckpt", pickle.dumps({}, 2), "PyTorch"),
        ("model.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        ("model.ckpt", b"\2" + bytes(7) + b"{}", "safetensors format"),
        ("model.ckpt", gzip.compress(b"data"), "gzip"),
        ("model.ckpt.index", b"<!DOCTYPE html><title>404</title>", "web page"),
        ("model.ckpt.meta", b"\n\x05graph", "graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mix_ups_are_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    for path in tmp_path / name, tmp_path:
        with pytest.raises(errors.DataLossError, match=f"{name}: .*{cause}"):
            tsckpt.open(path)


def test_named_pipe_does_not_hang_a_read(path):
    tsckpt.save(path, TENSORS)
    os.unlink(data := f"{path}.data-00000-of-00001")
    os.mkfifo(data)
    with pytest.raises(errors.NotFoundError, match="missing"):
        tsckpt.load(path)


def test_over_long_name_is_refused(path):
    with pytest.raises(errors.InvalidArgumentError, match="limit of 65536 bytes"):
        tsckpt.save(path, {"x" * 65_537: 1})


def test_v1_outlives_damage_to_its_first_tensor(path):
    tsckpt.save(path, {"a": np.ones(50_000), "b": 2}, format="v1")
    flip_byte(path, 1000)
    assert tsckpt.load(path, "b") == {"b": 2}
    assert "tensor 'a'" in str(*tsckpt.open(path).verify())
