"""What is particular to S3."""

import uuid

import numpy as np
import pytest

import tsckpt
from tests.storage.servers import S3_SERVERS, s3_server
from tests.support import assert_same, random_tensor
from tsckpt import errors
from tsckpt._storage.connect import connect
from tsckpt._storage.remote.filesystem import RemoteFileSystem

pytest.importorskip("s3fs")
W = random_tensor("float32", (600, 500))


@pytest.fixture(scope="module", params=S3_SERVERS)
def options(request):
    with s3_server(request.param) as storage_options:
        yield {"storage_options": storage_options}


@pytest.fixture
def store(options):
    return connect("s3://tests", **options)[0].store.fs


@pytest.fixture
def folder(store):
    return f"s3://tests/{uuid.uuid4().hex}"


def names_in(store, folder):
    store.invalidate_cache()
    return sorted(path.split("/", 2)[2] for path in store.find(folder))


def test_one_percent_of_a_large_tensor_transfers_under_three(store, folder, options, monkeypatch):
    big = random_tensor("float32", (6400, 2500))
    tsckpt.save(f"{folder}/m", {"w": big}, **options)
    fetch, sizes = store.cat_file, []

    def counted(*arguments, **keywords):
        sizes.append(len(data := fetch(*arguments, **keywords)))
        return data

    monkeypatch.setattr(store, "cat_file", counted)
    assert_same(tsckpt.open(f"{folder}/m", **options)["w"][1000:1064], big[1000:1064])
    assert big.nbytes * 0.01 < sum(sizes) < big.nbytes * 0.03
    assert_same(tsckpt.load(f"{folder}/m", **options)["w"], big)


def test_abandoned_upload_leaves_nothing(store, folder, options):
    with pytest.raises(errors.InvalidArgumentError):
        tsckpt.save(f"{folder}/m", {"w": np.zeros(60 << 17), "bad": object()}, **options)
    assert names_in(store, folder) == []
    assert not store.call_s3("list_multipart_uploads", Bucket="tests").get("Uploads")


@pytest.mark.parametrize("stated", ["s3://tests/other/m", "/tests/other/m", "../other/m"])
def test_state_file_leads_nowhere_else(store, folder, options, stated, monkeypatch):
    tsckpt.save("s3://tests/other/m", {"w": 1}, **options)
    store.pipe(f"{folder}/checkpoint", f'model_checkpoint_path: "{stated}"'.encode())
    stat, asked = RemoteFileSystem.stat, []
    monkeypatch.setattr(RemoteFileSystem, "stat", lambda fs, at: asked.append(at) or stat(fs, at))
    with pytest.raises(errors.NotFoundError, match="state file names"):
        tsckpt.open(folder, **options)
    assert all(path.startswith(folder) and ".." not in path for path in asked)


def test_unknown_protocol_is_named():
    with pytest.raises(errors.InvalidArgumentError, match="nonsense"):
        tsckpt.load("nonsense://m")
