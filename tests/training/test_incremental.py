"""Steps that reuse the files of earlier ones."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.safety.crashes import Watcher, write_state
from tests.states import on_all, rows
from tests.storage.servers import Bucket
from tests.support import assert_same, flip_byte, random_tensor
from tsckpt import CheckpointManager, errors
from tsckpt._kernels.encoding._crc32c import crc32c
from tsckpt._storage.local.filesystem import LocalFileSystem
from tsckpt._storage.remote import stores
from tsckpt._training import incremental
from tsckpt._transfer.output import Stream

pytestmark = pytest.mark.posix
FROZEN = {name: random_tensor("float32", (60, 1000), seed) for seed, name in enumerate("abc")}
FROZEN_BYTES = sum(array.nbytes for array in FROZEN.values())


def state_at(step, trained_bytes=8000):
    return FROZEN | {"trained": np.full(trained_bytes // 8, step), "step": np.array(step)}


def manager_in(folder, *arguments, **options):
    return CheckpointManager(folder, *arguments, incremental=True, durable=False, **options)


def run(manager, steps, state_at=state_at, **options):
    """Gives the bytes of data that each step added, once it has checked that step."""
    added = []
    for step in steps:
        before = [open(path, "rb") for path in data_files(manager, "*")]  # noqa: SIM115
        old = {os.fstat(file.fileno()).st_ino for file in before}
        manager.save(step, state_at(step), **options)
        manager.wait()
        assert_same(tsckpt.load(manager.path(step)), state_at(step))
        stats = [path.stat() for path in data_files(manager, step)]
        added.append(sum(stat.st_size for stat in stats if stat.st_ino not in old))
        for file in before:
            file.close()
    return added


def are_full(added):
    return [size >= FROZEN_BYTES for size in added]


def data_files(manager, step):
    return sorted(Path(manager.path(0)).parent.glob(f"ckpt-{step}.data-*"))


def frozen_file(manager, step):
    return max(data_files(manager, step), key=os.path.getsize)


def rot(path):
    """Damages a file as a disk does, which leaves its time as it was."""
    stat = path.stat()
    flip_byte(path, 100)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("kept", [None, 2])
def test_from_the_third_step_on_only_what_changed_is_written(tmp_path, kept, background):
    added = run(manager_in(tmp_path, kept), range(7), background=background)
    assert are_full(added[:2]) == [True] * 2 and added[2:] == [8008] * 5


@pytest.mark.parametrize("limit", [None, 100_000, 500_000])
def test_a_state_of_which_much_changes_is_sorted_out_by_the_fourth_step(tmp_path, limit):
    manager = manager_in(tmp_path, max_shard_bytes=limit)
    added = run(manager, range(7), lambda step: state_at(step, 800_000))
    assert all(800_000 < size < 800_200 for size in added[3:])
    assert not limit or max(map(os.path.getsize, data_files(manager, "*"))) <= limit


def test_a_step_stands_alone(tmp_path):
    run(manager := manager_in(tmp_path / "run"), range(5))
    for path in (tmp_path / "run").glob("ckpt-4.*"):
        shutil.copy(path, tmp_path)
    assert tsckpt.tools.verify(tmp_path / "run").ok and manager.steps() == [*range(5)]
    shutil.rmtree(tmp_path / "run")
    assert_same(tsckpt.load(tmp_path / "ckpt-4"), state_at(4))


@pytest.mark.parametrize("limit", [None, 100_000])
def test_tensorflow_reads_a_step(tf, tmp_path, limit):
    manager = manager_in(tmp_path, max_shard_bytes=limit)
    assert not are_full(run(manager, range(5)))[-1]
    reader = tf.train.load_checkpoint(str(tmp_path))
    assert_same({name: reader.get_tensor(name) for name in state_at(4)}, state_at(4))


def with_the_same_crc(array):
    """Adds the CRC's polynomial to some bytes that no sample covers."""
    other = array.copy()
    other.reshape(-1).view(np.uint8)[5000:5005] ^= np.frombuffer(b"\xf1\x76\xec\x05\x01", np.uint8)
    assert crc32c(other) == crc32c(array)
    return other


CHANGES = {
    "one bit": lambda a: (a.view(np.uint32) ^ (np.arange(a.size) == 777).reshape(a.shape)).view(
        a.dtype
    ),
    "the same CRC": with_the_same_crc,
    "dtype": lambda array: array.view(np.int32),
    "shape": lambda array: array.reshape(1000, 60),
    "strides": lambda array: array.reshape(1000, 60).T,
}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_noticed(tmp_path, change, restarts):
    run(manager := manager_in(tmp_path), range(4))
    changed = {"b": CHANGES[change](FROZEN["b"])}
    manager = manager_in(tmp_path) if restarts else manager
    added = run(manager, range(4, 10), lambda step: state_at(step) | changed)
    assert added[-1] == 8008


@pytest.mark.parametrize("size", [16, 8000, 80_000])
@pytest.mark.parametrize("fate", ["removed", "cleared"])
@pytest.mark.parametrize("first", ["the same manager", "another", "one that is not incremental"])
def test_a_step_holds_no_byte_of_an_earlier_value(tmp_path, first, fate, size):
    secret = np.frombuffer(b"top secret value" * (size // 16), np.uint8)
    odd = random_tensor("uint8", ((1 << 20) + 1,))  # 16 bytes fit in the padding after this
    before = {"a": odd, "b": secret, "c": ~odd, "d": odd[:900_000].copy()}
    after = before | {"b": np.zeros_like(secret)}
    if fate == "removed":
        del after["b"]
    manager = CheckpointManager(tmp_path, incremental="not" not in first, durable=False)
    run(manager, range(4), lambda _: before)
    manager = manager if "same" in first else manager_in(tmp_path)
    assert run(manager, range(4, 9), lambda _: after)[-1] <= 16
    for step in range(4, 9):
        assert not any(b"top secret" in path.read_bytes() for path in data_files(manager, step))


def test_a_small_tensor_that_changes_at_last_does_not_cost_the_large_ones(tmp_path):
    def seeded(step):
        return state_at(step) | {"generator": np.full(5056, step // 4, np.uint8)}

    assert not any(are_full(run(manager_in(tmp_path), range(10), seeded))[2:])


def test_a_tensor_that_changes_during_a_save_is_not_taken_for_what_was_hashed(tmp_path):
    def change(*_):
        state["w"][-9999] = 1

    state, manager = {"w": np.zeros(1 << 20)}, manager_in(tmp_path, threads=1)
    manager.save(0, state, progress=change)
    assert manager.restore()["w"].any()
    run(manager, [1, 2, 3], lambda _: {"w": np.zeros(1 << 20)})


def test_a_file_is_read_only_if_another_manager_wrote_it(tmp_path, monkeypatch):
    sizes, from_file = [], Stream.from_file
    monkeypatch.setattr(Stream, "from_file", lambda one: sizes.append(one.size) or from_file(one))
    run(manager_in(tmp_path), range(5))
    assert not sizes
    run(manager_in(tmp_path), range(5, 10))
    assert sum(sizes) == 2 * FROZEN_BYTES


@pytest.mark.parametrize(("first", "full_steps"), [({}, 2), ({"incremental": True}, 0)])
def test_it_goes_on_after_a_restart_in_a_moved_folder(tmp_path, first, full_steps):
    run(CheckpointManager(tmp_path / "run", 2, **first), range(3))
    (tmp_path / "run").rename(tmp_path / "moved")
    for step in range(3, 9):
        frozen = FROZEN_BYTES if step < 3 + full_steps else 0  # an ordinary file has old values too
        assert run(manager_in(tmp_path / "moved", 2), [step]) == [frozen + 8008]


@pytest.mark.parametrize(
    "retention",
    [
        {},
        {"max_to_keep": 2},
        {"max_to_keep": 1, "keep_every": 3},
        {"max_to_keep": 1, "keep_best": "loss"},
        {"max_to_keep": 2, "keep_every": 4, "keep_best": "loss"},
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_the_last_two_steps_never_share_a_file(tmp_path, retention, restarts):
    manager, added = manager_in(tmp_path, **retention), []
    for number, step in enumerate([0, 1, 2, 3, 4, 4, 5, 6, 2, 7, 8, 9, 10, 11]):
        manager = manager_in(tmp_path, **retention) if restarts else manager
        added += run(manager, [step], metrics={"loss": abs(number - 5)})
        last_two = manager._run.read().in_order_of_saving()[-2:]
        inodes = [path.stat().st_ino for one in last_two for path in data_files(manager, one)]
        assert len(set(inodes)) == len(inodes)
    assert are_full(added).count(True) <= 7


def test_a_run_that_keeps_one_step_reuses_that_one(tmp_path):
    assert run(manager_in(tmp_path, 1), range(4))[1:] == [8008] * 3


def test_the_only_copy_is_read_each_time(tmp_path):
    run(manager := manager_in(tmp_path, 1), range(4))
    rot(frozen_file(manager, 3))
    assert are_full(run(manager, [4, 5])) == [True, False]


def test_a_save_in_the_middle_of_another_shares_no_file_with_it(tmp_path):
    run(manager := manager_in(tmp_path, 2), range(4))
    once = [5]
    manager.save(4, state_at(4), progress=lambda *_: once and manager.save(once.pop(), state_at(5)))
    assert manager.steps() == [4, 5]
    assert not frozen_file(manager, 4).samefile(frozen_file(manager, 5))


def test_a_job_that_saves_once_sorts_out_its_frozen_tensors_too(tmp_path):
    for step in range(6):
        (added,) = run(manager_in(tmp_path, 2), [step], lambda step: state_at(step, 800_000))
        assert (added < 800_200) == (step >= 4)


def test_the_files_of_a_growing_state_are_merged_now_and_then(tmp_path):
    def grown(step):
        return {f"{number:02}": np.full(1000, number) for number in range(step + 1)}

    added = run(manager := manager_in(tmp_path), range(80), grown)
    assert max(len(data_files(manager, step)) for step in range(80)) <= 18
    assert sum(added) < 8 * 80 * 8000


def test_a_step_that_was_deleted_by_hand_leaves_no_two_neighbours_sharing(tmp_path):
    run(manager := manager_in(tmp_path), range(5))
    for path in tmp_path.glob("ckpt-4.*"):
        path.unlink()
    run(manager, [5])
    assert not frozen_file(manager, 5).samefile(frozen_file(manager, 3))


def replace_with_a_copy(path):
    shutil.copy2(path, copy := path.with_name("copy"))
    rot(copy)
    copy.replace(path)


def overwrite(path):
    flip_byte(path, 100)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # a coarse clock may not have ticked


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "harm", [overwrite, replace_with_a_copy, os.unlink, lambda path: os.truncate(path, 9999)]
)
def test_a_file_that_has_changed_is_not_reused(tmp_path, harm, restarts):
    run(manager := manager_in(tmp_path, 2), range(4))
    harm(frozen_file(manager, 2))
    manager = manager_in(tmp_path, 2) if restarts else manager
    assert are_full(run(manager, range(4, 8))) == [True, False, False, False]


def test_a_base_whose_index_is_damaged_is_not_used(tmp_path):
    run(manager := manager_in(tmp_path), range(4))
    rot(tmp_path / "ckpt-2.index")
    assert are_full(run(manager, range(4, 7))) == [True, False, False]


@pytest.mark.filterwarnings("ignore:step 3 is not intact")
@pytest.mark.parametrize("first", [3, 4])
@pytest.mark.parametrize("found_by", ["falling back", "asking for it", "a restart"])
def test_a_file_that_has_rotted_costs_one_step_and_is_not_passed_on(tmp_path, found_by, first):
    run(manager := manager_in(tmp_path), range(4))
    rot(frozen_file(manager, 3))
    if found_by == "falling back":
        assert_same(manager.restore(), state_at(2))
    elif found_by == "asking for it":
        with pytest.raises(errors.DataLossError):
            manager.restore(3)
    else:
        manager = manager_in(tmp_path)
    assert run(manager, range(first, 10))[-2:] == [8008] * 2


def test_both_copies_are_read_again_now_and_then(tmp_path, monkeypatch):
    monkeypatch.setattr(incremental, "_SAVES_BETWEEN_CHECKS", 6)
    run(manager := manager_in(tmp_path, 2), range(4))
    rot(frozen_file(manager, 2)), rot(frozen_file(manager, 3))
    for step in 4, 5:
        manager.save(step, state_at(step))
    assert are_full(run(manager, range(6, 10))) == [True, True, False, False]


def test_the_files_after_one_that_cannot_be_linked_are_written(tmp_path, monkeypatch):
    def link(fs, source, target):
        return ".data-00002-" not in source and real_link(fs, source, target)

    real_link = LocalFileSystem.link
    monkeypatch.setattr(LocalFileSystem, "link", link)
    added = run(manager_in(tmp_path, max_shard_bytes=100_000), range(5))
    assert 8008 < added[-1] < FROZEN_BYTES


@pytest.mark.parametrize("limit", [None, 100_000])
def test_without_links_a_step_is_written_in_full(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(LocalFileSystem, "link", lambda *_: False)
    assert all(are_full(run(manager_in(tmp_path, max_shard_bytes=limit), range(5))))


def test_a_generator_is_written_in_full_unless_it_is_copied_first(tmp_path):
    manager = manager_in(tmp_path)
    for step in range(5):
        manager.save(step, iter(FROZEN.items()), background=step == 4)
        assert_same(manager.restore(), FROZEN)
    assert [frozen_file(manager, step).stat().st_nlink for step in range(5)] == [1, 1, 2, 1, 2]


def test_progress_counts_what_is_reused(tmp_path):
    calls = []
    run(manager_in(tmp_path, progress=lambda *call: calls.append(call)), range(3))
    assert calls[-1] == (FROZEN_BYTES + 8008,) * 2


def test_v1_is_refused(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="incremental steps need the format 'v2'"):
        manager_in(tmp_path, format="v1")


@pytest.fixture
def requests(mock_store, monkeypatch):
    """The requests that a store gets about data files, with their sizes afterwards."""

    def around(verb, key, request):
        answer = request()
        if ".data" in key or verb == "COPY":
            seen.append((verb, len(mock_store.objects.get(key, [b""])[0])))
        return answer

    seen = []
    monkeypatch.setitem(stores._BY_PROTOCOL, "mock", Bucket)
    monkeypatch.setattr(mock_store, "around", staticmethod(around))
    return seen


def moved_by(verb, requests):
    return sum(size for made, size in requests if made == verb)


def test_a_store_copies_each_unchanged_file_once_unless_it_was_overwritten(mock_store, requests):
    manager = manager_in("mock://bucket/run", 2)
    for step in range(7):
        if step == 5:
            key = "bucket/run/ckpt-3.data-00000-of-00002"
            mock_store.upload(key, bytes(len(mock_store.objects[key][0])))
        requests.clear()
        manager.save(step, state_at(step))
        is_full = step in (0, 1, 5)
        assert moved_by("PUT", requests) // FROZEN_BYTES == is_full
        assert moved_by("COPY", requests) // FROZEN_BYTES == (not is_full)
        assert_same(manager.restore(), state_at(step))


def test_a_store_that_refuses_to_copy_gets_an_upload(mock_store, requests, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(mock_store, "cp_file", refuse)
    manager = manager_in("mock://bucket/run", 2)
    for step in range(4):
        manager.save(step, state_at(step))
        assert_same(manager.restore(), state_at(step))


@pytest.mark.filterwarnings("ignore:.*the number of ranks has changed")
@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": 100_000}, {"object_graph": True}])
@pytest.mark.parametrize("storage", ["links", "no links", "store"])
def test_groups_reuse_sharded_replicated_and_each_ranks_own_tensors(
    tmp_path, request, monkeypatch, storage, options
):
    def state_of(group, step):
        own = random_tensor("float32", (20_000,), group.rank)
        return state_at(step) | {"a": rows(group, FROZEN["a"]), "own": own, "rank": group.rank}

    def train(steps, group):
        with manager_in(folder, 2, group=group, **options) as manager:
            for step in steps:
                manager.save(step, state_of(group, step), background=step % 2 == 0)
                expected = state_of(group, step) | {"a": FROZEN["a"]}
                assert_same(manager.restore(nested=True), expected)

    folder = "mock://bucket/run" if storage == "store" else tmp_path
    requests = request.getfixturevalue("requests") if storage == "store" else []
    if storage == "no links":
        monkeypatch.setattr(LocalFileSystem, "link", lambda *_: False)
    for size, steps in (2, range(4)), (2, [4]), (3, range(5, 9)):
        on_all(size, lambda group, steps=steps: train(steps[:-1], group))
        old = [path.open("rb") for path in tmp_path.glob("*.data*")]
        inodes, _ = {os.fstat(file.fileno()).st_ino for file in old}, requests.clear()
        on_all(size, lambda group, steps=steps: train(steps[-1:], group))
        stats = [path.stat() for path in tmp_path.glob("*.data*")]
        added = sum(stat.st_size for stat in stats if stat.st_ino not in inodes)
        assert (added + moved_by("PUT", requests) < 10_000) == (storage != "no links")
        for file in old:
            file.close()


@pytest.mark.parametrize(("kept", "step"), [(2, 4), (1, 4), (3, 3)])
def test_a_crash_or_a_power_loss_at_any_moment_leaves_whole_steps(tmp_path, kept, step):
    def state_at(version):
        return {"frozen": FROZEN["a"][:2], "version": np.array(version)}

    manager = CheckpointManager(tmp_path / "run", kept, incremental=True, threads=1)
    run(manager, range(4), state_at)
    with Watcher(tmp_path / "run") as watcher:
        manager.save(step, state_at(9))
    assert frozen_file(manager, step).stat().st_size < 9000 and "link" in watcher.calls
    states, found = watcher.killed_states | watcher.power_loss_states, set()
    for i, files in enumerate({frozenset(f for f in s if ".tsckpt" not in f[0]) for s in states}):
        write_state(folder := tmp_path / str(i), files)
        restored = manager_in(folder, kept).restore()
        found.add(version := int(restored["version"]))
        assert_same(restored, state_at(version))
        run(manager_in(folder, kept), [5], state_at)
        assert version == 9 or files not in watcher.final_power_loss_states
    assert found == {3, 9}
