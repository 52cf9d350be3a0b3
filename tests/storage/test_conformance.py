"""What every file system must do: the protocol, staging on top of it, and checkpoints on that."""

import contextlib
import os
import pickle
import uuid

import numpy as np
import pytest

import tsckpt
from tests.storage.servers import S3_SERVERS, s3_server
from tests.support import assert_same, random_tensor
from tsckpt import Piece, errors, tools
from tsckpt._core.errors import Subject
from tsckpt._storage.connect import connect
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.operations import Link, Put, Remove, Sync

W = random_tensor("float32", (600, 500))


@pytest.fixture(scope="module", params=["local", "file URL", "memory", *S3_SERVERS])
def storage(request, tmp_path_factory):
    """A root folder, and the storage options for it."""
    if request.param in S3_SERVERS:
        with s3_server(request.param) as options:
            yield "s3://tests", options
    elif request.param == "memory":
        pytest.importorskip("fsspec")
        yield "memory://tests", None
    else:
        root = tmp_path_factory.mktemp("storage")
        yield (f"file://{root}" if request.param == "file URL" else str(root)), None


@pytest.fixture
def options(storage):
    return {"storage_options": storage[1]}


@pytest.fixture
def url(storage):
    """Of a folder that is not there yet."""
    return join(storage[0], uuid.uuid4().hex)


@pytest.fixture
def fs(storage):
    return connect(*storage)[0]


@pytest.fixture
def folder(fs, url, storage):
    fs.make_folder(folder := connect(url, storage[1])[1])
    return folder


def put(fs, path, content):
    file = fs.create(path)
    assert file.write_some(0, memoryview(content)) == len(content)
    file.sync()
    file.close()
    return path


def get(fs, path):
    source = SourceFile(fs, path)
    return source.read(0, source.size, Subject("all"))


def files_below(fs, folder):
    """Their relative paths. Some stores go on listing a folder that has been emptied."""
    for name in fs.names_in(folder):
        if fs.is_file(path := join(folder, name)):
            yield name
        else:
            yield from (f"{name}/{inner}" for inner in files_below(fs, path))


def test_files_are_created_read_listed_and_removed(fs, folder):
    path = put(fs, join(folder, ".a[1] é"), b"abcdef")
    assert fs.serves(path) and fs.is_within(path, folder) and not fs.is_within(folder, path)
    assert (fs.names_in(folder), fs.stat(path).size) == ([".a[1] é"], 6)
    assert fs.is_file(path) and fs.is_folder(folder)
    assert not (fs.is_folder(path) or fs.is_file(folder))
    file, buffer = pickle.loads(pickle.dumps(fs)).open(path), memoryview(bytearray(4))
    assert (file.read_some(4, buffer), bytes(buffer[:2]), file.read_some(6, buffer)) == (
        2,
        b"ef",
        0,
    )
    assert file.stat() == fs.stat(path)
    del file
    fs.remove(path)
    assert fs.names_in(folder) == []


def test_what_is_not_there_is_no_error(fs, folder):
    for path in join(folder, "no"), join(put(fs, join(folder, "file"), b"1"), "below"):
        assert (fs.stat(path), fs.open(path), fs.names_in(path)) == (None, None, [])
        fs.remove(path)


def test_only_glob_takes_a_pattern(fs, folder):
    paths = [put(fs, join(folder, name), b"1") for name in ("b2", "b1", "c")]
    assert list(map(os.path.basename, fs.glob(join(folder, "b?")))) == ["b1", "b2"]
    assert all(map(fs.is_file, fs.glob(join(folder, "b?"))))
    assert fs.stat(join(folder, "b?")) is None
    fs.remove(join(folder, "b?"))
    assert all(map(fs.is_file, paths))


def test_a_folder_that_is_not_empty_stays(fs, folder):
    path = put(fs, join(folder, "a"), b"1")
    with contextlib.suppress(OSError):
        fs.remove_folder(folder)
    assert fs.is_file(path)


def is_able(action):
    try:
        return action() is not False
    except errors.UnimplementedError:
        return False


def test_abilities_are_as_stated(fs, folder):
    a, b, c = (join(folder, name) for name in "abc")
    put(fs, a, b"new"), put(fs, b, b"older")
    assert is_able(lambda: fs.open(a).map()) == fs.abilities.map
    assert is_able(lambda: fs.link(a, c)) == fs.abilities.link
    assert is_able(lambda: fs.open_lock(a)) == fs.abilities.lock
    assert is_able(lambda: fs.rename(a, b)) == fs.abilities.rename
    if not fs.abilities.rename:
        fs.copy(a, b)
    assert get(fs, b) == b"new"
    if fs.abilities.lock:
        first, second = fs.open_lock(b), fs.open_lock(b)
        assert (first.try_lock(), second.try_lock()) == (True, False)
        first.close()
        assert second.try_lock()
    if fs.abilities.write_in_any_order:
        file = fs.create(path := join(folder, "d"))
        file.write_some(1, memoryview(b"2")), file.write_some(0, memoryview(b"1")), file.close()
        assert get(fs, path) == b"12"


def test_staged_files_are_hidden_until_they_are_put_and_then_leave_nothing(fs, folder):
    kept, gone = put(fs, join(folder, "kept"), b"old"), put(fs, join(folder, "gone"), b"1")
    with contextlib.closing(new_staging(fs, kept)) as staging:
        staged = staging.create_with(b"new")
        staging.create().write_at(0, memoryview(b"never finished"))
        assert {name for name in fs.names_in(folder) if name[0] != "."} == {"kept", "gone"}
        operations = [Link(staged, join(folder, "twin")), Put(staged, kept), Remove(gone), Sync()]
        staging.transact(lambda transaction: transaction.apply(operations))
    assert {name: get(fs, join(folder, name)) for name in fs.names_in(folder)} == {
        "kept": b"new",
        "twin": b"new",
    }


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("m[1] é", {}),
        ("m[1] é", {"format": "v1"}),
        ("m[1] é", {"format": "v1", "max_shard_bytes": 10**6}),
        ("m[1] é.safetensors", {}),
        ("m[1] é.npz", {}),
    ],
)
def test_save_overwrite_load_and_read_in_part(fs, url, options, name, layout):
    path, tensors = join(url, name), {"w": W, "i": np.arange(5)}
    tsckpt.save(path, {"old": W}, **layout, **options)
    tsckpt.save(path, iter(tensors.items()), **layout, **options)
    assert_same(tsckpt.load(url, **options), tensors)
    checkpoint = pickle.loads(pickle.dumps(tsckpt.open(path, **options)))
    assert_same(checkpoint["w"][5::99, 7], W[5::99, 7])
    assert checkpoint.verify() == []
    names = fs.names_in(os.path.dirname(checkpoint.path))
    assert sorted(names) == sorted(map(os.path.basename, checkpoint.files))


@pytest.mark.posix
@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
def test_replaced_checkpoint_gives_its_old_values_or_an_error(fs, url, options, name):
    tsckpt.save(path := join(url, name), {"w": W}, **options)
    checkpoint = tsckpt.open(path, verify=False, **options)
    tsckpt.save(path, {"w": W[::-1]}, **options)
    if fs.abilities.rename:
        assert_same(checkpoint["w"][0], W[0])
    else:
        with pytest.raises(errors.NotFoundError, match="replaced"):
            checkpoint["w"][0]


def test_manager_and_parts(fs, url, options):
    with tsckpt.CheckpointManager(url, 1, keep_best="loss", **options) as manager:
        for step in 1, 2:
            manager.save(step, {"w": [step]}, metrics={"loss": step}, background=True)
        pieces = [{"w": Piece([i], shape=[2], start=[i]), "step": 3} for i in (0, 1)]
        manager.commit_parts(3, [manager.save_part(3, tensors) for tensors in pieces])
    manager = tsckpt.CheckpointManager(url, **options)
    assert (manager.steps(), manager.restore()["w"].tolist()) == ([1, 3], [0, 1])
    names = files_below(fs, os.path.dirname(manager.path(1)))
    assert {name[:6] for name in names} == {"checkp", "ckpt-1", "ckpt-3"}


def test_tools_go_between_it_and_a_local_path(url, options, path):
    tsckpt.save(path, {"w": W})
    tools.convert(path, there := join(url, "m.safetensors"), **options)
    assert tools.diff(path, there, **options).same
