"""The real clients of S3, Azure and Google Cloud Storage, each against a server on loopback."""

import signal
import threading
import time
import uuid

import numpy as np
import pytest

import tsckpt
from tests.storage.cloud_servers import Azure, Google, blob_server
from tests.storage.servers import Gate, s3_server
from tests.support import assert_same, random_tensor
from tsckpt._storage.remote import stores, uploads

fsspec = pytest.importorskip("fsspec")
pytestmark = pytest.mark.usefixtures("no_pauses")
MIB = 1 << 20


class Cloud:
    def __init__(self, protocol, gate, options):
        self.protocol, self.gate, self.options = protocol, gate, {"storage_options": options}
        self.folder = f"{protocol}://tests/{uuid.uuid4().hex}"

    def save(self, name, state, **options):
        tsckpt.save(f"{self.folder}/{name}", state, **options, **self.options)

    def load(self, name):
        return tsckpt.load(f"{self.folder}/{name}", **self.options)

    def require_overlap(self, verb, count):
        """Holds the first data requests of a kind until that many are in flight."""
        barrier, arrived = threading.Barrier(count, timeout=10), []

        def wait(made, path):
            if made == verb and (".data" in path or verb == "PART"):
                arrived.append(token := object())
                if token in arrived[:count]:
                    barrier.wait()

        self.gate.refusal = wait
        return lambda: len(arrived) >= count and not barrier.broken


@pytest.fixture(params=["s3", "az", "gs"])
def cloud(request, monkeypatch):
    gate = Gate()
    if request.param == "az":
        pytest.importorskip("adlfs")
        server = blob_server(Azure, gate)
    elif request.param == "gs":
        # Its extended file system would ask Google's own servers what kind of bucket this is.
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        for name in "GCSFS_NO_TELEMETRY", "NO_GCE_CHECK":  # which would look for a metadata server
            monkeypatch.setenv(name, "true")
        plain = pytest.importorskip("gcsfs.core").GCSFileSystem
        fsspec.register_implementation("gs", plain, clobber=True)
        server = blob_server(Google, gate)
    else:
        server = s3_server("moto", gate)
    with server as options:
        yield Cloud(request.param, gate, options)


@pytest.mark.parametrize("size", [0, 5, 8 * MIB, 8 * MIB + 1, 17 * MIB])
@pytest.mark.usefixtures("all_files_are_large")
def test_a_file_of_any_number_of_parts_is_saved_and_replaced(cloud, size):
    for seed in 0, 1:
        cloud.save("m", state := {"w": random_tensor("uint8", (size,), seed)})
        assert_same(cloud.load("m"), state)


@pytest.mark.parametrize("cloud", ["s3", "az"], indirect=True)
def test_the_parts_of_a_file_are_sent_side_by_side(cloud):
    did_overlap = cloud.require_overlap("PART", 5)
    cloud.save("m", state := {"w": random_tensor("uint8", (33 * MIB,))})
    assert did_overlap()
    did_overlap = cloud.require_overlap("GET", 9)
    assert_same(cloud.load("m"), state)
    assert did_overlap()


def test_shards_are_sent_side_by_side(cloud):
    did_overlap = cloud.require_overlap("PART", 3)
    state = {name: np.ones(9 * MIB, np.uint8) for name in "abc"}
    cloud.save("m", state, max_shard_bytes=9 * MIB)
    assert did_overlap()
    assert_same(cloud.load("m"), state)


@pytest.mark.parametrize("cloud", ["s3"], indirect=True)
def test_no_more_than_the_limit_is_in_flight(cloud, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BYTES_IN_FLIGHT", 24 * MIB)
    fourth, seen = threading.Event(), []

    def hold_three(verb, _):
        if verb == "PART" and cloud.gate.count("PART") > 3:
            fourth.set()
        elif verb == "PART":
            seen.append(fourth.wait(1) and not seen)

    cloud.gate.refusal = hold_three
    cloud.save("m", {"w": np.ones(48 * MIB, np.uint8)})
    assert seen == [False] * 3 and fourth.is_set()


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_failed_upload_costs_nothing(cloud, name):
    cloud.save(name, {"w": 1})
    cloud.gate.refusal = lambda verb, _: (
        403 if verb == "PART" and cloud.gate.count(verb) > 1 else None
    )
    cloud.gate.requests.clear()
    with pytest.raises(PermissionError, match=cloud.folder):
        cloud.save(name, {"w": np.ones(20 * MIB, np.uint8)})
    assert cloud.load(name) == {"w": 1}


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_the_users_own_client_lists_a_new_checkpoint(cloud, name):
    own = fsspec.filesystem(cloud.protocol, **cloud.options["storage_options"])
    cloud.save("first", {"w": 1})
    before = own.ls(cloud.folder, detail=False)
    cloud.save(name, {"w": np.ones(9 * MIB, np.uint8)})
    assert set(own.ls(cloud.folder, detail=False)) > set(before)


def test_a_blob_is_never_deleted_to_be_replaced(cloud):
    for size in 9 * MIB, 10 * MIB, 1:
        cloud.save("m.safetensors", {"w": np.ones(size, np.uint8)})
    assert cloud.gate.count("DELETE") == 0


@pytest.mark.parametrize("cloud", ["s3", "az"], indirect=True)
def test_only_a_part_that_stalls_is_sent_again_even_from_a_generator(cloud, monkeypatch):
    monkeypatch.setattr(uploads, "SILENCE_SECONDS", 2)
    monkeypatch.setattr(uploads, "_MIN_BYTES_PER_SECOND", 4 * MIB)
    stalled, over = [], threading.Event()

    def stall_one(verb, _):
        if verb == "PART":
            stalled.append(token := object())
            return 500 if stalled[0] is token and over.wait(25) else None

    cloud.gate.refusal, state = stall_one, {"w": random_tensor("uint8", (20 * MIB,))}
    cloud.save("m", iter(state.items()))
    assert cloud.gate.count("PART") == 4
    over.set()
    assert_same(cloud.load("m"), state)


@pytest.mark.parametrize("cloud", ["s3", "az"], indirect=True)
def test_parts_that_wait_in_the_buffers_of_a_slow_link_are_not_sent_again(cloud, monkeypatch):
    for module in stores, uploads:
        monkeypatch.setattr(module, "SILENCE_SECONDS", 2)
    cloud.gate.reads_body_first = True
    cloud.gate.refusal = lambda verb, _: time.sleep(4) if verb == "PART" else None
    cloud.save("m", {"w": np.ones(24 * MIB, np.uint8)})
    assert cloud.gate.count("PART") == 3


@pytest.mark.posix
def test_ctrl_c_during_the_last_part_leaves_the_old_checkpoint(cloud):
    def interrupt(verb, _):
        if verb == "PART" and cloud.gate.count(verb) == 2:
            time.sleep(0.5)  # by which time all has been written
            signal.raise_signal(signal.SIGINT)
            time.sleep(1)

    cloud.save("m", {"w": 1})
    cloud.gate.requests.clear()
    cloud.gate.refusal = interrupt
    with pytest.raises(KeyboardInterrupt):
        cloud.save("m", {"w": np.ones(16 * MIB, np.uint8)})
    assert cloud.load("m") == {"w": 1}


@pytest.mark.parametrize("cloud", ["s3"], indirect=True)
def test_unchanged_shards_are_copied_side_by_side(cloud):
    options = {"incremental": True, "max_shard_bytes": 8000} | cloud.options
    manager, state = tsckpt.CheckpointManager(cloud.folder, **options), {"w": np.arange(6000)}
    did_overlap = cloud.require_overlap("COPY", 6)
    for step in range(3):
        manager.save(step, state)
    assert did_overlap()
    assert_same(manager.restore(), state)


def test_an_incremental_step_copies_what_it_can_within_the_store(cloud):
    manager = tsckpt.CheckpointManager(cloud.folder, 2, incremental=True, **cloud.options)
    frozen = random_tensor("uint8", (17 * MIB,))
    for step in range(4):
        cloud.gate.requests.clear()
        manager.save(step, {"frozen": frozen, "step": step})
        is_uploaded = step < 2 or cloud.protocol == "az"  # whose copies finish at their leisure
        copies = [path for verb, path in cloud.gate.requests if verb == "COPY" or "rewrite" in path]
        assert cloud.protocol != "s3" or cloud.gate.count("PART") == 3 * is_uploaded
        assert len(copies) == (0 if is_uploaded else 1)
        assert_same(manager.restore(), {"frozen": frozen, "step": step})


@pytest.mark.parametrize("cloud", ["s3"], indirect=True)
def test_a_large_object_is_copied_in_parts_side_by_side(cloud):
    state = {"w": random_tensor("uint8", (65 * MIB,))}
    cloud.save("m", {"w": 1})
    did_overlap = cloud.require_overlap("COPY", 2)
    cloud.save("m", state)
    assert did_overlap()
    assert_same(cloud.load("m"), state)


@pytest.mark.framework
def test_lightnings_file_replaces_a_folder_of_its_name(cloud, monkeypatch):
    torch, _ = map(pytest.importorskip, ("torch", "lightning"))
    monkeypatch.setitem(fsspec.config.conf, cloud.protocol, cloud.options["storage_options"])
    monkeypatch.setitem(fsspec.config.conf, "abfs", cloud.options["storage_options"])
    plugin, url = tsckpt.lightning.CheckpointIO(background=True), f"{cloud.folder}/last.ckpt"
    cloud.save("last.ckpt/state", {"w": torch.zeros(1)})
    for value in 1, 2:
        plugin.save_checkpoint({"w": torch.full((3 * MIB,), value)}, url)
        assert plugin.load_checkpoint(url)["w"][-1] == value
    plugin.remove_checkpoint(url)
    assert not fsspec.url_to_fs(url, skip_instance_cache=True)[0].find(cloud.folder)
