"""How many requests a job makes of S3, and which rights it needs."""

import itertools
import uuid

import numpy as np
import pytest

import tsckpt
from tests.states import W, on_all, rows
from tests.storage.servers import Gate, s3_server
from tests.support import assert_same
from tsckpt import CheckpointManager
from tsckpt._storage.remote import uploads

pytestmark = pytest.mark.usefixtures("no_pauses")
TENSORS = {f"{i:02}": np.full(50 << 10, i, np.float32) for i in range(50)}  # too large to be held
LAYOUTS = [{}, {"format": "v1"}, {"max_shard_bytes": 9 << 20}]
_GATE = Gate()


@pytest.fixture(scope="module")
def options():
    with s3_server("moto", _GATE) as reaching:
        yield {"storage_options": reaching | {"config_kwargs": {"retries": {"max_attempts": 0}}}}


@pytest.fixture
def gate(options):
    _GATE.__init__()
    return _GATE


@pytest.fixture
def folder():
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.mark.parametrize("tensors", [{"a": np.arange(3)}, TENSORS], ids=["small", "large"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *[("m", layout) for layout in LAYOUTS],
        *[
            ("m", {"format": "v1", "max_shard_bytes": 9 << 20}),
            ("m.safetensors", {}),
            ("m.npz", {}),
        ],
    ],
)
def test_a_first_save_neither_copies_nor_deletes(gate, folder, options, name, layout, tensors):
    tsckpt.save(f"{folder}/{name}", tensors, **layout, **options)
    assert gate.count("COPY") == gate.count("DELETE") == 0
    assert_same(tsckpt.load(f"{folder}/{name}", **options), tensors)


@pytest.mark.usefixtures("all_files_are_large")
@pytest.mark.parametrize("limit", [1, 100, 200_000, 300_000, 10**6])
def test_the_count_of_shards_is_foreseen(gate, folder, options, limit):
    sizes = [1, 0, 9, 3] if limit <= 100 else [3, 140_001, 0, 7, 131_072, 99_000, 450_000, 5]
    tensors = {str(i): np.ones(size, np.uint8) for i, size in enumerate(sizes)} | {"s": "text"}
    tsckpt.save(f"{folder}/m", tensors, max_shard_bytes=limit, **options)
    assert not any(verb == "COPY" and ".data" in path for verb, path in gate.requests)


def test_an_overwrite_copies_its_data_once(gate, folder, options):
    for _ in range(2):
        tsckpt.save(f"{folder}/m", TENSORS, **options)
    assert gate.count("COPY") == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_step_copies_nothing_and_takes_under_20_requests(gate, folder, options, layout):
    manager = CheckpointManager(folder, **layout, **options)
    manager.save(1, TENSORS)
    gate.requests.clear()
    manager.save(2, TENSORS, background=True)
    manager.wait()
    assert gate.count("COPY") == 0 and len(gate.requests) < 20
    assert_same(manager.restore(), TENSORS)


@pytest.mark.parametrize("format", ["v2", "v1"])
def test_400_tensors_of_200_kib_load_in_under_60_requests(gate, folder, options, format):
    tensors = {f"{i:03}": np.full(50 << 10, i, np.float32) for i in range(400)}
    tsckpt.save(f"{folder}/m", tensors, format=format, **options)
    gate.requests.clear()
    assert_same(tsckpt.load(f"{folder}/m", **options), tensors)
    assert len(gate.requests) < 60


def test_without_the_right_to_list(gate, folder, options):
    CheckpointManager(f"{folder}/run", **options).save(1, {"a": 1})
    gate.refusal = lambda verb, _: 403 if verb == "LIST" else None
    for name, generation in itertools.product(["m", "m.npz"], [1, 2]):
        tsckpt.save(f"{folder}/{name}", {"a": generation}, **options)
        assert tsckpt.load(f"{folder}/{name}", **options) == {"a": generation}
    manager = CheckpointManager(f"{folder}/run", **options)
    assert manager.restore() == tsckpt.load(f"{folder}/run", **options) == {"a": 1}
    with pytest.raises(PermissionError):
        manager.save(2, {"a": 2})
    with pytest.raises(PermissionError):
        CheckpointManager(f"{folder}/no", **options).steps()


def test_a_writer_that_cannot_see_the_old_checkpoint_does_not_touch_it(gate, folder, options):
    tsckpt.save(f"{folder}/m", {"a": 1}, **options)
    gate.refusal = lambda verb, _: None if verb == "PUT" else 403
    with pytest.raises(PermissionError):
        tsckpt.save(f"{folder}/m", {"a": 2}, **options)
    gate.__init__()
    assert tsckpt.load(f"{folder}/m", **options) == {"a": 1}


def test_a_run_goes_on_without_the_right_to_delete(gate, folder, options):
    gate.refusal = lambda verb, _: 403 if verb == "DELETE" else None
    manager = CheckpointManager(folder, **options)
    with pytest.warns(RuntimeWarning, match="could not be removed"):
        for step in 1, 2:
            manager.save(step, {"step": step})
    assert (manager.steps(), manager.restore()) == ([1, 2], {"step": 2})


def test_a_brief_outage_anywhere_in_a_step_is_outlasted(gate, folder, options):
    manager = CheckpointManager(folder, 1, **options)
    for step in range(22):
        numbers, outage = itertools.count(), (step, step + 1)
        gate.refusal = lambda *_, n=numbers, o=outage: 502 if next(n) in o else None
        manager.save(step, {"step": step})
        assert (manager.steps(), manager.restore()) == ([step], {"step": step})


def test_the_parts_of_an_upload_grow_to_fit_the_largest_object():
    size = parts = 0
    while size < 5 << 40:
        last = uploads.PartUpload.part_bytes(None, size)
        size, parts = size + last, parts + 1
    assert parts < 10_000 and last <= 5 << 30


@pytest.mark.parametrize("layout", [{}, {"max_shard_bytes": 3 << 20}, {"object_graph": True}])
def test_a_groups_new_step_copies_nothing(gate, folder, options, layout):
    def train(group):
        state = TENSORS | {"own": group.rank, "w": rows(group)}
        with CheckpointManager(folder, 1, group=group, **layout, **options) as manager:
            for step in 1, 2:
                manager.save(step, state, background=True)
            tsckpt.save(f"{folder}-best/m", state, group=group, **layout, **options)
            return manager.restore(nested=True)

    for rank, state in enumerate(on_all(2, train)):
        assert_same(state, TENSORS | {"own": rank, "w": W})
    assert gate.count("COPY") == 0
