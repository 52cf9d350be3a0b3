"""What any object store may do to a writer or a reader, shown on a mock."""

import errno
import gc
import itertools
import types

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same
from tsckpt import errors
from tsckpt._storage.remote import stores
from tsckpt._storage.remote.errors import translated
from tsckpt._storage.staging import copying

pytestmark = pytest.mark.usefixtures("no_pauses")
URL = "mock://bucket/m"
LAYOUTS = [{}, {"max_shard_bytes": 8}, {"format": "v1"}, {"format": "v1", "max_shard_bytes": 12}]


def save(generation, **layout):
    tsckpt.save(URL, {"a": generation, "b": generation}, **layout)


def watch(monkeypatch, store, around):
    monkeypatch.setattr(store, "around", staticmethod(around))


@pytest.mark.parametrize("held_bytes", [0, 1000])
@pytest.mark.parametrize("kind", [stores.Store, stores._Hub])
@pytest.mark.parametrize(("old", "new"), list(itertools.product([None, *LAYOUTS], LAYOUTS)))
def test_after_any_request_of_a_save_one_generation_is_there(
    mock_store, monkeypatch, old, new, kind, held_bytes
):
    monkeypatch.setitem(stores._BY_PROTOCOL, "mock", kind)
    monkeypatch.setattr(copying, "MAX_HELD_FILE_BYTES", held_bytes)
    if old is not None:
        save(0, **old)
    states, found = {}, []

    def note(verb, key, request):
        answer = request()
        states[frozenset(mock_store.objects.items())] = None
        return answer

    with monkeypatch.context() as patch:
        watch(patch, mock_store, note)
        save(1, **new)
    assert len(mock_store.objects) == len(tsckpt.open(URL).files)
    for state in map(dict, states):
        monkeypatch.setattr(mock_store, "objects", state)
        try:
            found.append(tuple(map(int, tsckpt.load(URL).values())))
        except errors.NotFoundError:
            found.append(())
    assert found == sorted(found) and set(found) == {() if old is None else (0, 0), (1, 1)}


@pytest.mark.usefixtures("all_files_are_large")
def test_a_copy_that_may_return_early_is_not_used(mock_store, monkeypatch):
    def start_copy(fs, source, target):
        fs.upload(fs._strip_protocol(target), b"")

    monkeypatch.setattr(mock_store, "cp_file", start_copy)
    save(0), save(1)
    assert tsckpt.load(URL) == {"a": 1, "b": 1}


@pytest.mark.usefixtures("all_files_are_large")
@pytest.mark.parametrize("end", ["close", "abort", "forget"])
def test_an_overtaken_writer_leaves_the_other_ones_checkpoint_alone(mock_store, end):
    (writer := tsckpt.Writer(URL)).add("a", np.zeros(1 << 20))
    save(1)
    if end == "close":
        with pytest.raises(FileExistsError, match="Another writer"):
            writer.close()
    elif end == "abort":
        writer.abort()
    del writer
    gc.collect()
    assert (tsckpt.load(URL), len(mock_store.objects)) == ({"a": 1, "b": 1}, 2)


@pytest.mark.usefixtures("all_files_are_large")
def test_a_save_starts_over_if_its_upload_breaks_and_its_tensors_are_at_hand(
    mock_store, monkeypatch
):
    def around(verb, key, request):
        if verb == "PUT" and ".data" in key and next(numbers) % 3 < 2:
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset")
        return request()

    numbers = itertools.count()
    watch(monkeypatch, mock_store, around)
    save(1)
    with pytest.raises(ConnectionResetError, match=URL):
        tsckpt.save(URL, iter({"a": 2}.items()))
    assert (tsckpt.load(URL), len(mock_store.objects)) == ({"a": 1, "b": 1}, 2)


def test_a_folders_cached_listing_hides_no_change(mock_store, monkeypatch):
    """As in adlfs, forgetting a path leaves the listing of its folder, which `info` goes by."""
    cache, info = {}, mock_store.info

    def cached_info(fs, path):
        folder = cache.setdefault(fs._parent(path), {})
        return folder[path] if path in folder else folder.setdefault(path, info(fs, path))

    monkeypatch.setattr(mock_store, "info", cached_info)
    monkeypatch.setattr(mock_store, "invalidate_cache", lambda _, path: cache.pop(path, None))
    save(0)
    checkpoint = tsckpt.open(URL, verify=False)
    save(1)
    with pytest.raises(errors.NotFoundError, match="replaced"):
        checkpoint["a"].read()


def test_a_store_like_the_hub_is_told_apart_by_blob_and_not_read_ahead(mock_store, monkeypatch):
    from tests.storage.mock_store import _File

    info, fetch, sizes = mock_store.info, _File._fetch_range, []

    def hubs_info(fs, path):
        found = info(fs, path)
        return {"blob_id": found.get("etag")} | {
            key: found[key] for key in ("name", "type", "size")
        }

    monkeypatch.setattr(mock_store, "info", hubs_info)
    monkeypatch.setattr(
        _File, "_fetch_range", lambda f, a, b: sizes.append(b - a) or fetch(f, a, b)
    )
    tensors = {f"{i:02}": np.full(1 << 17, i, np.float32) for i in range(20)}
    tsckpt.save(url := f"{URL}.safetensors", tensors)
    sizes.clear()
    checkpoint = tsckpt.open(url)
    for name in "03", "11", "17":
        assert_same(checkpoint[name].read(), tensors[name])
    assert sum(sizes) < 3.1 * tensors["00"].nbytes
    tsckpt.save(url, {name: tensor + 1 for name, tensor in tensors.items()})
    with pytest.raises(errors.NotFoundError, match="replaced"):
        checkpoint["05"].read()


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
def test_an_outage_is_never_called_damage(mock_store, monkeypatch, name):
    def around(verb, key, request):
        if verb == "GET" and next(numbers) >= first:
            raise TimeoutError(errno.ETIMEDOUT, "Timed out")
        return request()

    tsckpt.save(url := f"mock://bucket/{name}", {"a": np.zeros(100_000), "b": 1})
    watch(monkeypatch, mock_store, around)
    for first in itertools.count():  # noqa: B007
        numbers = itertools.count()
        try:
            assert tsckpt.open(url).verify() == []
            break
        except TimeoutError as error:
            assert error.filename.startswith(url)
    assert first > 1


def error(name, base=Exception, **fields):
    return type(name, (base,), fields)("words")


@pytest.mark.parametrize(
    ("raised", "code"),
    [
        (error("HttpError", code=503), errno.EBUSY),  # gcsfs
        (OSError("Forbidden: b/m"), errno.EACCES),
        (error("HttpResponseError", status_code=500), errno.EBUSY),  # azure-core
        (error("ServiceRequestError"), errno.ECONNRESET),
        (
            error("HfHubHTTPError", OSError, response=types.SimpleNamespace(status_code=429)),
            errno.EBUSY,
        ),
        (error("ReadTimeout"), errno.ETIMEDOUT),
        (error("HttpResponseError", status_code=501), errno.EIO),
        (error("ClientConnectorCertificateError"), errno.EIO),
    ],
)
def test_each_librarys_errors_are_understood(raised, code):
    with pytest.raises(OSError) as caught, translated(URL):
        raise raised
    assert (caught.value.errno, caught.value.filename) == (code, URL)


@pytest.mark.parametrize("protocol", ["s3", "gcs", "abfs"])
def test_another_packages_client_for_a_cloud_is_used_as_any_other(
    mock_store, monkeypatch, protocol
):
    monkeypatch.setattr(mock_store, "protocol", ("mock", protocol))
    save(0), save(1)
    assert tsckpt.load(URL) == {"a": 1, "b": 1}
