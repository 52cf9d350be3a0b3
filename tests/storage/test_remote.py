"""Over S3, against moto's server, and also against the one that TSCKPT_S3_ENDPOINT names."""

import os
import pickle
import uuid

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, random_tensor
from tsckpt import Piece, errors
from tsckpt._storage.remote.filesystem import RemoteFileSystem

s3fs = pytest.importorskip("s3fs")
W = random_tensor("float32", (600, 500))


@pytest.fixture(scope="module", params=["moto", *filter(None, [os.getenv("TSCKPT_S3_ENDPOINT")])])
def options(request):
    """The keyword arguments that reach the server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        endpoint, server = request.param, None
        if endpoint == "moto":
            server = pytest.importorskip("moto.server").ThreadedMotoServer(
                "127.0.0.1", 0, verbose=False
            )
            server.start()
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        yield {"storage_options": {"endpoint_url": endpoint, "key": "test", "secret": "test"}}
        if server:
            server.stop()


@pytest.fixture(scope="module")
def store(options):
    store = s3fs.S3FileSystem(**options["storage_options"])
    store.mkdirs("tests", exist_ok=True)
    return store


@pytest.fixture
def folder(store):
    return f"s3://tests/{uuid.uuid4().hex}"


def names_in(store, folder):
    store.invalidate_cache()
    return sorted(path.split("/", 2)[2] for path in store.find(folder))


@pytest.mark.parametrize(
    "layout", [{}, {"format": "v1"}, {"format": "v1", "max_shard_bytes": 10**6}]
)
def test_save_overwrite_load_and_read_in_part(store, folder, options, layout):
    tensors = {"w": W, "s": random_tensor("string", (9,)), "i": np.arange(5)}
    tsckpt.save(f"{folder}/m[1] é", {"old": W}, **layout, **options)
    tsckpt.save(f"{folder}/m[1] é", iter(tensors.items()), **layout, **options)
    assert_same(tsckpt.load(folder, **options), tensors)
    checkpoint = pickle.loads(pickle.dumps(tsckpt.open(f"{folder}/m[1] é", **options)))
    assert_same(checkpoint["w"][5::99, 7], W[5::99, 7])
    assert checkpoint.verify() == []
    assert names_in(store, folder) == sorted(map(os.path.basename, checkpoint.files))


def test_one_percent_of_a_large_tensor_transfers_under_three(folder, options, monkeypatch):
    big = random_tensor("float32", (6400, 2500))
    tsckpt.save(f"{folder}/m", {"w": big}, **options)
    store = RemoteFileSystem("s3", options["storage_options"]).store
    fetch, sizes = store.cat_file, []

    def counted(*arguments, **keywords):
        sizes.append(len(data := fetch(*arguments, **keywords)))
        return data

    monkeypatch.setattr(store, "cat_file", counted)
    assert_same(tsckpt.open(f"{folder}/m", **options)["w"][1000:1064], big[1000:1064])
    assert big.nbytes * 0.01 < sum(sizes) < big.nbytes * 0.03
    assert_same(tsckpt.load(f"{folder}/m", **options)["w"], big)


def test_failure_at_any_step_of_an_overwrite_leaves_one_generation(store, folder, options):
    def save(generation):
        tsckpt.save(f"{folder}/m", {"a": generation, "b": generation}, max_shard_bytes=8, **options)

    copy, found = RemoteFileSystem.copy, []
    for failing in range(99):
        save(0)
        with pytest.MonkeyPatch.context() as patch:
            calls = iter(range(failing, -1, -1))
            patch.setattr(RemoteFileSystem, "copy", lambda *c, n=calls: 1 / next(n) and copy(*c))
            try:
                save(1)
                break
            except ZeroDivisionError:
                found.append(tuple(map(int, tsckpt.load(f"{folder}/m", **options).values())))
        assert not any(".tsckpt" in name for name in names_in(store, folder))
    assert found == [(0, 0)] * 4 + [(1, 1)] * 3


def test_abandoned_upload_leaves_nothing(store, folder, options):
    with pytest.raises(errors.InvalidArgumentError):
        tsckpt.save(f"{folder}/m", {"w": np.zeros(60 << 17), "bad": None}, **options)
    assert names_in(store, folder) == []
    assert not store.call_s3("list_multipart_uploads", Bucket="tests").get("Uploads")


def test_replaced_checkpoint_is_an_error_even_unverified(folder, options):
    tsckpt.save(f"{folder}/m", {"w": W}, **options)
    checkpoint = tsckpt.open(f"{folder}/m", verify=False, **options)
    tsckpt.save(f"{folder}/m", {"w": W[::-1]}, **options)
    with pytest.raises(errors.NotFoundError, match="replaced"):
        checkpoint["w"][0]


def test_manager_and_parts(store, folder, options):
    with tsckpt.CheckpointManager(folder, 1, keep_best="loss", **options) as manager:
        for step in 1, 2:
            manager.save(step, {"w": [step]}, metrics={"loss": step}, background=True)
        pieces = [{"w": Piece([i], shape=[2], start=[i]), "step": 3} for i in (0, 1)]
        manager.commit_parts(3, [manager.save_part(3, tensors) for tensors in pieces])
    manager = tsckpt.CheckpointManager(folder, **options)
    assert (manager.steps(), manager.restore()["w"].tolist()) == ([1, 3], [0, 1])
    assert {name[:6] for name in names_in(store, folder)} == {"checkp", "ckpt-1", "ckpt-3"}


@pytest.mark.parametrize("stated", ["s3://tests/other/m", "/tests/other/m", "../other/m"])
def test_state_file_leads_nowhere_else(store, folder, options, stated, monkeypatch):
    tsckpt.save("s3://tests/other/m", {"w": 1}, **options)
    store.pipe(f"{folder}/checkpoint", f'model_checkpoint_path: "{stated}"'.encode())
    stamp, asked = RemoteFileSystem.stamp, []
    monkeypatch.setattr(RemoteFileSystem, "stamp", lambda fs, at: asked.append(at) or stamp(fs, at))
    with pytest.raises(errors.NotFoundError, match="state file names"):
        tsckpt.open(folder, **options)
    assert all(path.startswith(folder) and ".." not in path for path in asked)


def test_other_urls(tmp_path):
    for url in f"memory://{uuid.uuid4().hex}/m", f"file://{tmp_path}/m":
        tsckpt.save(url, {"w": W})
        tsckpt.save(url, {"w": W.T})
        assert_same(tsckpt.load(url), {"w": W.T})
    with pytest.raises(errors.InvalidArgumentError, match="nonsense"):
        tsckpt.load("nonsense://m")
