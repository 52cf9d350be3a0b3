import gzip
import io
import os
import pickle
import re
import zipfile

import numpy as np
import pytest

import tsckpt
from tests import forge
from tests.safety.lies import LIES
from tests.support import flip_byte, run_python
from tsckpt import errors
from tsckpt._storage.local.filesystem import LocalFileSystem

W = np.arange(6, dtype=np.float32).reshape(2, 3)
TENSORS = {"i": np.int64([-1, 300]), "s": np.array([b"no", b"yes"], object), "w": W}


def test_lying_files_are_refused_with_little_memory(tmp_path):
    script = "import runpy; runpy.run_module('tests.safety.lies', run_name='__main__')"
    assert run_python(script, tmp_path).splitlines() == [f"{name}: refused" for name in LIES]


@pytest.fixture
def looks(monkeypatch):
    """The paths that were looked up. On an object store, each is a request."""
    paths = []
    for method in LocalFileSystem.stat, LocalFileSystem.open:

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


def test_damage_is_reported_with_the_bytes_that_hold_it(path, format):
    tsckpt.save(path, {name: np.ones(70_000, np.float32) for name in "abc"}, format=format)
    flip_byte(file := tsckpt.open(path).files[-1], 400_000)
    pattern = rf"{file}: tensor 'b' fails its checksum \(bytes (\d+)-(\d+)\)"
    start, stop = re.fullmatch(pattern, str(*tsckpt.open(path).verify())).groups()
    assert int(start) <= 400_000 < int(stop)


def test_verify_sees_damage_to_the_index_after_opening(path, format):
    tsckpt.save(path, {}, format=format)
    checkpoint = tsckpt.open(path)
    flip_byte(checkpoint.files[0], 4)
    assert "the index fails its checksum" in str(*checkpoint.verify())


def archive(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "text")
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
        (
            "model.ckpt",
            archive("notes.txt"),
            "archive holds no file that is named like a checkpoint: .notes.txt",
        ),
        ("model.keras", archive("metadata.json"), "Keras"),
        ("model.ckpt", pickle.dumps({}, 2) * 2, "goes on after the end of its pickle"),
        ("model.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        ("model.bin", b"GGUF" + bytes(99), "GGUF"),
        ("model.pt", archive("m/data.pkl", "m/constants.pkl"), "TorchScript"),
        ("model.safetensors", b"GGUF" + bytes(99), "GGUF"),
        ("model.safetensors", b"<html>", "web page"),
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
