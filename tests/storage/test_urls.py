"""URLs as people have them, and web servers as they are."""

import itertools
import os
import pickle
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

import tsckpt
from tests.storage.servers import Gate, web_server
from tests.support import in_child, save_steps
from tsckpt import CheckpointManager, errors

fsspec = pytest.importorskip("fsspec")
pytestmark = [
    pytest.mark.usefixtures("no_pauses"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def site(tmp_path, gate):
    """The URL of a folder whose `run` has the steps 1 and 2."""
    save_steps(tmp_path / "run", [1, 2])
    with web_server(tmp_path, gate) as url:
        yield url


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_brief_outage_anywhere_is_outlasted(site, gate, status):
    CheckpointManager(f"{site}/run").restore()
    for first in range(len(gate.requests)):
        numbers, outage = itertools.count(), range(first, first + 4)
        gate.refusal = lambda *_, n=numbers, o=outage: status if next(n) in o else None
        manager = CheckpointManager(f"{site}/run")
        assert (manager.restore(), manager.steps()) == ({"step": 2}, [1, 2])


@pytest.mark.parametrize("status", [503, 403, 400])
@pytest.mark.parametrize("name", ["checkpoint", "ckpt-2.index", "ckpt-2.data"])
def test_a_lasting_failure_raises_and_names_its_file(site, gate, name, status):
    gate.refusal = lambda _, path: status if name in path else None
    with pytest.raises(OSError, match=f"HTTP {status}.*/run/{name}") as caught:
        CheckpointManager(f"{site}/run").restore()
    assert not isinstance(caught.value, FileNotFoundError)
    assert len(gate.requests) < 50


def test_a_server_that_has_gone_is_no_empty_run(tmp_path, gate):
    with web_server(tmp_path, gate) as url:
        pass
    with pytest.raises(ConnectionError, match="checkpoint"):
        CheckpointManager(f"{url}/run").steps()


def test_bytes_that_were_garbled_once_are_no_damage(mock_store, monkeypatch):
    manager, garbled = save_steps("mock://b/run", [1, 2]), []

    def around(verb, key, request):
        found = request()
        if verb == "GET" and ".data" in key and not garbled:
            garbled.append(key)
            return bytes(len(found[0])), *found[1:]
        return found

    monkeypatch.setattr(mock_store, "around", staticmethod(around))
    assert (manager.restore(), len(garbled)) == ({"step": 2}, 1)


@pytest.mark.parametrize("status", [403, 404])
def test_a_server_that_lists_nothing_serves_a_run(site, gate, status):
    gate.refusal = lambda verb, _: status if verb == "LIST" else None
    manager = CheckpointManager(f"{site}/run")
    assert (manager.steps(), manager.restore()) == ([1, 2], {"step": 2})
    assert tsckpt.load(f"{site}/run") == {"step": 2}


@pytest.mark.parametrize(
    ("name", "layout", "given"),
    [
        *[("m", {}, "m"), ("m", {}, "m.index"), ("m.safetensors", {}, "m.safetensors")],
        *[
            ("m", {"format": "v1"}, "m"),
            ("m", {"format": "v1", "max_shard_bytes": 12}, "m-?????-of-00002"),
        ],
    ],
)
def test_a_signed_url_needs_no_listing(site, gate, tmp_path, name, layout, given):
    def refusal(_, path):  # as S3 does for a client that may only get objects
        parts = urlsplit(path)
        return None if parts.query == "t=x/y" and (tmp_path / parts.path[1:]).is_file() else 403

    tsckpt.save(tmp_path / name, {"a": 1, "b": 2}, **layout)
    gate.refusal = refusal
    checkpoint = pickle.loads(pickle.dumps(tsckpt.open(f"{site}/{given}?t=x/y")))
    assert tsckpt.load(checkpoint.files[0]) == {"a": 1, "b": 2} and checkpoint["b"][()] == 2
    assert gate.count("LIST") == 0
    with pytest.raises(PermissionError) as caught:
        tsckpt.load(f"{site}/{given}?t=expired")
    assert "expired" not in str(caught.value)


def test_a_run_behind_a_signed_url_or_at_a_servers_root(site, gate, tmp_path):
    gate.refusal = lambda _, path: None if path.endswith("?t=x") else 403
    manager = CheckpointManager(f"{site}/run?t=x")
    assert (manager.restore(), tsckpt.load(manager.path(1))) == ({"step": 2}, {"step": 1})
    save_steps(tmp_path, [5])
    assert tsckpt.load(f"{site}?t=x") == {"step": 5}


@pytest.mark.posix
def test_a_forked_child_reads_what_its_parent_opened(site):
    checkpoint = tsckpt.open(f"{site}/run")
    assert in_child(lambda: np.testing.assert_equal(checkpoint["step"][()], 2)) == 0


def test_chains(site, tmp_path, mock_store):
    archive = shutil.make_archive(tmp_path / "run", "zip", tmp_path / "run")
    for url in f"zip://ckpt-2::{archive}", f"zip://::{archive}", f"simplecache::{site}/run/ckpt-2":
        assert tsckpt.load(tsckpt.open(url).path) == {"step": 2}
    assert tsckpt.load(f"zip://ckpt-1.index::{site}/run.zip") == {"step": 1}
    assert CheckpointManager(f"zip://::{archive}").steps() == [1, 2]
    save_steps("simplecache::mock://b/run", [1, 2, 2], max_to_keep=1)
    assert (tsckpt.load("mock://b/run"), len(mock_store.objects)) == ({"step": 2}, 3)


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_gives_nothing_that_has_been_replaced(mock_store, tmp_path, cache):
    options = {"storage_options": {cache: {"cache_storage": str(tmp_path)}}}
    for version, step in enumerate([1, 2, 2, 2]):
        CheckpointManager("mock://b/run").save(step, {"v": version}, metrics={"v": version})
        reader = CheckpointManager(f"{cache}::mock://b/run", **options)
        assert reader.restore() == reader.metrics(step) == {"v": version}


@pytest.mark.posix
def test_a_store_with_real_folders_has_them_made(tmp_path):
    save_steps(f"local://{tmp_path}/a/run", [1, 2], max_to_keep=1)
    assert (tsckpt.load(tmp_path / "a/run"), len(os.listdir(tmp_path / "a/run"))) == (
        {"step": 2},
        3,
    )


def test_two_colons_in_a_stores_path_begin_no_chain():
    for number in 1, 2:
        tsckpt.save(f"memory://colons/run::{number}/m", {"a": number})
    assert tsckpt.load("memory://colons/run::1") == {"a": 1}


def test_a_urls_host_configures_the_file_system(mock_store):
    class Hosted(mock_store):
        protocol = "hosted"

        def __init__(self, netloc):
            super().__init__()
            assert netloc == "ann@box:22"

        _strip_protocol = staticmethod(lambda path: urlsplit(path).path.strip("/"))
        _get_kwargs_from_urls = staticmethod(lambda path: {"netloc": urlsplit(path).netloc})

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    tsckpt.save("hosted://ann@box:22/run/model", {"a": 1})
    assert tsckpt.load("hosted://ann@box:22/run/mod*") == {"a": 1}
    assert sorted(mock_store.objects) == ["run/model.data-00000-of-00001", "run/model.index"]


@pytest.mark.parametrize("url", ["s3://bucket/m", "simplecache::gs://bucket/m", "oci://b/m"])
@pytest.mark.parametrize("use", [lambda p: tsckpt.save(p, {}), tsckpt.load, CheckpointManager])
def test_a_url_that_pathlib_has_cut_down_is_refused(tmp_path, monkeypatch, url, use):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match="URL that pathlib"):
        use(Path(url))
    with pytest.raises(errors.InvalidArgumentError, match="URL that pathlib"):
        use(Path("s3://bucket/m").resolve())
    assert os.listdir() == []
