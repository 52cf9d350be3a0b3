"""In a zonal bucket of Google's, an object replaces the old one at its first write, for good."""

import contextlib

import numpy as np
import pytest

import tsckpt
from tsckpt._storage.remote import stores

pytest.importorskip("aiohttp")
pytest.importorskip("fsspec")
pytestmark = pytest.mark.usefixtures("all_files_are_large", "no_pauses")


@pytest.fixture
def bucket(mock_store, monkeypatch):
    """Has the mock store behave as gcsfs does there, and gives every state that it has been in."""
    from tests.storage.mock_store import _File

    states = []

    def upload(key, data):
        real_upload(key, data)
        states.append(dict(mock_store.objects))

    def write(file, data):
        count = real_write(file, data)
        upload(file.path, file.buffer.getvalue()[:-1])
        return count

    def move(fs, source, target):
        fs.objects[target] = fs.objects.pop(source)
        states.append(dict(fs.objects))

    def refuse_copy(*_):
        raise NotImplementedError("Server-side copy involving Zonal buckets is not supported.")

    real_upload, real_write = mock_store.upload, _File.write
    members = {
        "upload": staticmethod(upload),
        "mv_file": move,
        "cp_file": refuse_copy,
        "requests_timeout": None,
        "split_path": lambda _, path: ["bucket"],
        "_sync_lookup_bucket_layout": lambda *_: "zonal",
        "_uses_grpc_write_path": lambda _, layout: layout == "zonal",
    }
    for name, value in members.items():
        monkeypatch.setattr(mock_store, name, value, raising=False)
    monkeypatch.setattr(_File, "write", write)
    monkeypatch.setattr(stores._GCS, "package", None)
    monkeypatch.setitem(stores._BY_PROTOCOL, "mock", stores._GCS)
    return states


def version_at(url):
    (version,) = set(tsckpt.load(url)["w"].tolist())
    return version


@pytest.mark.parametrize(
    ("name", "options"), [("m", {}), ("m", {"format": "v1"}), ("m.safetensors", {}), ("m.npz", {})]
)
def test_a_crash_after_any_write_leaves_a_whole_checkpoint(bucket, mock_store, name, options):
    for version in 0, 1:
        bucket.clear()
        tsckpt.save(url := f"mock://bucket/{name}", {"w": np.full(99, version)}, **options)
    versions = []
    for mock_store.objects in bucket:
        versions.append(version_at(url))
    assert versions == sorted(versions) and set(versions) == {0, 1}


def test_a_crash_after_any_write_of_a_step_leaves_a_whole_run(bucket, mock_store):
    manager = tsckpt.CheckpointManager(url := "mock://bucket/run", 1, incremental=True)
    for version in 0, 1:
        bucket.clear()
        manager.save(version, {"w": np.full(99, version), "frozen": np.ones(9999)})
    assert {version_at(url) for mock_store.objects in bucket} == {0, 1}


@pytest.mark.parametrize("failure", ["tensors", "rename"])
def test_a_failed_save_costs_nothing(bucket, mock_store, monkeypatch, failure):
    def tensors():
        yield "w", np.ones(2 << 20)
        if failure == "tensors":
            raise PermissionError

    def refuse(*_):
        raise PermissionError

    tsckpt.save(url := "mock://bucket/m.npz", {"w": np.zeros(9)})
    monkeypatch.setattr(mock_store, "mv_file", refuse)
    with pytest.raises(PermissionError), contextlib.closing(tensors()) as pairs:
        tsckpt.save(url, pairs)
    assert version_at(url) == 0 and len(mock_store.objects) == 1
