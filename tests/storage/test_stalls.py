"""A connection that goes silent, and a rename that is denied for a moment."""

import errno
import itertools
import os
import threading
import types
from unittest.mock import Mock

import pytest

import tsckpt
from tests.storage.servers import Gate, s3_server, web_server
from tsckpt._storage import retry
from tsckpt._storage.remote import filesystem, stores, uploads

pytestmark = pytest.mark.usefixtures("no_pauses")


@pytest.fixture
def impatient(monkeypatch):
    pytest.importorskip("fsspec")
    for module in stores, uploads:
        monkeypatch.setattr(module, "SILENCE_SECONDS", 2)
    monkeypatch.setattr(retry, "_MAX_RETRYING_SECONDS", 0.5)
    monkeypatch.setattr(filesystem, "_PROBE_SECONDS", 0.5)


@pytest.fixture
def ended():
    """What a silent server waits for."""
    yield (event := threading.Event())
    event.set()


def test_a_silent_http_request_is_made_again(tmp_path, impatient, ended):
    def silent_once(verb, path):
        if verb == "GET" and path.endswith("safetensors") and not next(numbers):
            ended.wait(60)

    gate, numbers = Gate(), itertools.count()
    gate.refusal = silent_once
    tsckpt.save(tmp_path / "m.safetensors", {"w": 1})
    with web_server(tmp_path, gate) as url:
        assert tsckpt.load(f"{url}/m.safetensors") == {"w": 1}
        assert next(numbers) > 1 and not ended.is_set()
        ended.set()


def test_a_silent_store_is_not_waited_for_again_and_serves_once_it_is_back(impatient, ended):
    def silent_from_the_data_on(verb, path):
        if unanswered or ".data" in path:
            unanswered.append(verb)
            ended.wait(100)
            return 500

    gate, unanswered = Gate(), []
    with s3_server("moto", gate) as options:
        options |= {"config_kwargs": {"retries": {"max_attempts": 0}}}
        manager = tsckpt.CheckpointManager("s3://tests/silent", storage_options=options)
        manager.save(1, {"w": 1})
        gate.refusal = silent_from_the_data_on
        with pytest.raises(TimeoutError, match="s3://tests/silent"):
            manager.save(2, {"w": 2})
        assert unanswered[:2] == ["PUT"] * 2
        assert "HEAD" in unanswered and "DELETE" not in unanswered  # cleaning up only probes
        gate.__init__(), ended.set()
        manager.save(3, {"w": 3})
        assert (manager.steps(), manager.restore()) == ([1, 3], {"w": 3})


def test_a_users_own_options_win_over_ours(monkeypatch):
    pytest.importorskip("s3fs")
    configured = {"s3": {"config_kwargs": {"read_timeout": 7}}}
    monkeypatch.setattr("fsspec.config.conf", configured)
    chosen = stores.client_options("s3", {})["config_kwargs"]
    assert chosen == {"read_timeout": 7, "max_pool_connections": 64}
    given = {"config_kwargs": {"max_pool_connections": 3}}
    assert stores.client_options("s3", given)["config_kwargs"]["max_pool_connections"] == 3


@pytest.mark.parametrize("kind", [stores._FTP, stores._SFTP])
def test_a_file_servers_connection_is_replaced_after_a_time_out(mock_store, monkeypatch, kind):
    def around(verb, key, request):
        if connection.is_dead:
            raise TimeoutError("timed out")
        return request()

    tsckpt.save("mock://bucket/m", {"w": 1})
    connection = types.SimpleNamespace(is_dead=True)
    reconnect = Mock(side_effect=lambda: setattr(connection, "is_dead", False))
    monkeypatch.setitem(stores._BY_PROTOCOL, "mock", kind)
    members = {
        "around": staticmethod(around),
        "ftp": Mock(),
        "client": Mock(),
        "_connect": reconnect,
    }
    for name, value in members.items():
        monkeypatch.setattr(mock_store, name, value, raising=False)
    assert tsckpt.load("mock://bucket/m") == {"w": 1} and reconnect.call_count == 1


@pytest.mark.parametrize("code", [errno.EACCES, errno.EPERM])
def test_any_rename_may_be_denied_for_a_moment_but_not_for_good(path, monkeypatch, code):
    def replace(source, target):
        if next(numbers) in denied:
            raise PermissionError(code, os.strerror(code), source)
        real(source, target)

    tsckpt.save(path, {"step": -1})
    real = os.replace
    monkeypatch.setattr(os, "replace", replace)
    for first in range(12):
        numbers, denied = itertools.count(), range(first, first + 3)
        tsckpt.save(path, {"step": first})
        assert tsckpt.load(path) == {"step": first}
    assert next(numbers) <= first  # so every rename has been denied
    numbers, denied = itertools.count(), range(1000)
    with pytest.raises(PermissionError):
        tsckpt.save(path, {"step": 99})
    assert tsckpt.load(path) == {"step": first}
