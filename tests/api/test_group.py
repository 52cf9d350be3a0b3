"""`group=`, with threads for ranks. tests/frameworks has real processes."""

import dataclasses
import errno
import os
import threading
import types
import warnings

import numpy as np
import pytest

import tsckpt
from tests.states import Stateful, W, every_kind_of_state, exactly, on_ranks, rows
from tests.support import assert_same, flip_byte, listing
from tsckpt import CheckpointManager, Piece, errors
from tsckpt._storage.local.filesystem import LocalFileSystem
from tsckpt._storage.staging.base import StagedFile

LARGE = np.arange(200_000.0)
Layers = dataclasses.make_dataclass("Layers", ["by_number"])


def fail_to_write(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("object_graph", [False, True])
def test_pieces_are_restored_in_any_other_layout(path, object_graph):
    def save(group):
        state = every_kind_of_state() | {"w": rows(group), "own": {group.rank: group.rank}}
        tsckpt.save(path, state, group=group, metadata={"a": 1}, object_graph=object_graph)
        return tsckpt.open(path).metadata  # it is committed by now, on every rank

    def load(group):
        return tsckpt.load(path, into={"w": rows(group, 0 * W)}, group=group)["w"].array

    with warnings.catch_warnings(action="error"):
        assert on_ranks(2, save) == [{"a": 1}] * 2
    assert_same(np.concatenate(on_ranks(7, load)), W)
    expected = every_kind_of_state() | {"w": W, "own": {0: 0, 1: 1}}
    assert exactly(tsckpt.load(path, nested=True)) == exactly(expected)
    assert not [name for name in listing(path) if name.startswith(".")]


def test_the_object_graph_is_that_of_a_lone_save(path):
    tsckpt.save(f"{path}-alone", {"w": W, "step": 1}, object_graph=True)
    on_ranks(3, lambda g: tsckpt.save(path, {"w": rows(g), "step": 1}, group=g, object_graph=True))
    assert_same(tsckpt.load(path), tsckpt.load(f"{path}-alone"))


def test_replicas_are_written_once_and_spread_over_the_ranks(path):
    state = {str(i): LARGE + i for i in range(6)}
    assert on_ranks(3, lambda group: tsckpt.save(path, state, group=group)) == [None] * 3
    assert list(map(os.path.getsize, tsckpt.open(path).files[1:])) == [2 * LARGE.nbytes] * 3
    assert_same(tsckpt.load(path), state)


def test_no_rank_returns_before_the_hidden_files_are_gone(path, monkeypatch):
    def save(group):
        tsckpt.save(path, {"w": rows(group)}, group=group)
        return [name for name in listing(path) if name.startswith(".")]

    def slowly(*call):
        threading.Event().wait(0.01)
        remove(*call)

    remove = LocalFileSystem.remove
    monkeypatch.setattr(LocalFileSystem, "remove", slowly)
    assert on_ranks(2, save) == [[], []]


def test_a_generator_may_reuse_its_memory(path):
    def pairs():
        buffer = np.empty(3)
        for name in range(4):
            buffer[:] = name
            yield name, buffer

    on_ranks(2, lambda group: tsckpt.save(path, pairs(), group=group))
    assert_same(tsckpt.load(path), {str(n): np.full(3, float(n)) for n in range(4)})


@pytest.mark.parametrize(
    ("on_rank_1", "kind", "cause"),
    [
        ({"tensors": {"w": object()}}, errors.InvalidArgumentError, "'w': a value of type object"),
        ({"tensors": {"w": W}}, errors.InvalidArgumentError, "on rank 0, but whole on rank 1"),
        (
            {"tensors": {"w": Piece(W[3:], shape=(7, 6), start=(3, 0))}},
            errors.InvalidArgumentError,
            r"but a piece of float64 \(7, 6\) on rank 1",
        ),
        (
            {"tensors": {"w": Piece(W[2:], shape=(6, 6), start=(2, 0))}},
            errors.InvalidArgumentError,
            "'w' has slices that overlap",
        ),
        ({"tensors": {}}, errors.InvalidArgumentError, "'w' has a gap"),
        ({"metadata": 1}, errors.InvalidArgumentError, "metadata must be"),
        ({"format": "v1"}, errors.InvalidArgumentError, "only V2"),
        ({"progress": fail_to_write}, OSError, "No space"),
    ],
)
def test_a_failed_save_raises_on_all_and_leaves_the_old_checkpoint(path, on_rank_1, kind, cause):
    def save(group):
        options = {"tensors": {"w": rows(group), "large": LARGE}} | (
            on_rank_1 if group.rank else {}
        )
        with pytest.raises(kind, match=cause) as caught:
            tsckpt.save(path, group=group, **options)
        return str(caught.value)

    tsckpt.save(path, {"old": 1})
    first, second = on_ranks(2, save)
    assert isinstance(first, str) and first == second
    assert tsckpt.load(path) == {"old": 1} and len(listing(path)) == 2


def test_an_interrupt_or_an_error_that_cannot_be_sent_still_ends_all(path):
    class Local(Exception):
        pass

    for error in KeyboardInterrupt(), Local("mine"):

        def save(group, error=error):
            def fail(*_):
                raise error

            tsckpt.save(
                path, {"w": rows(group)}, group=group, progress=fail if group.rank else None
            )

        other, own = on_ranks(2, save)
        assert own is error and type(other) is RuntimeError and type(error).__name__ in str(other)
        assert other.__notes__ == ["tsckpt: this happened on rank 1 of 2"]


def test_a_mismatch_on_one_rank_changes_nothing_on_any(path):
    tsckpt.save(path, {"w": W})
    targets = [np.zeros_like(W), np.zeros(3)]
    results = on_ranks(
        2, lambda group: tsckpt.load(path, into={"w": targets[group.rank]}, group=group)
    )
    assert all(isinstance(error, errors.InvalidArgumentError) for error in results)
    assert results[0].mismatched == results[1].mismatched != [] and not targets[0].any()


def test_a_tensor_is_left_over_only_if_no_rank_has_a_place_for_it(path):
    def load(group):
        stage = Layers({group.rank: 0 * W})
        return tsckpt.load(path, into=stage, group=group).by_number[group.rank]

    on_ranks(3, lambda group: tsckpt.save(path, Layers({group.rank: W + group.rank}), group=group))
    assert_same(np.stack(on_ranks(3, load)), np.stack([W, W + 1, W + 2]))
    assert all("'by_number/2': it is left over" in str(error) for error in on_ranks(2, load))


def test_ranks_that_open_different_checkpoints_are_told(path):
    for rank in range(2):
        tsckpt.save(f"{path}{rank}", {"w": rank})
    for error in on_ranks(2, lambda group: tsckpt.load(f"{path}{group.rank}", group=group)):
        assert "opened different checkpoints" in str(error)


def test_a_group_of_one_is_sent_no_message(tmp_path):
    group = types.SimpleNamespace(rank=0, size=1, allgather=lambda _: 1 / 0)
    with CheckpointManager(tmp_path, group=group) as manager:
        manager.save(1, {"w": 1}, background=True)
        assert manager.restore() == tsckpt.load(tmp_path, group=group) == {"w": 1}


def test_what_is_no_group_is_refused(path):
    with pytest.raises(errors.InvalidArgumentError, match=r"tsckpt\.torch\.group\(\)"):
        tsckpt.save(path, {}, group=2)


@pytest.mark.parametrize("background", [False, True])
def test_a_manager_keeps_steps_and_all_ranks_pass_over_a_damaged_slice(tmp_path, background):
    def train(group):
        with CheckpointManager(tmp_path, 2, keep_best="loss", group=group) as manager:
            for step in range(1, 5):
                state = {"w": rows(group, W * step), "object": Stateful({"step": step})}
                manager.save(step, state, metrics={"loss": step}, background=background)
                state["w"].array[:] = -1
        return manager.steps()

    def resume(group):
        manager = CheckpointManager(tmp_path, group=group)
        state = manager.restore(into={"w": rows(group, 0 * W), "object": Stateful({"step": 0})})
        assert_same(state["w"].array, rows(group, 3 * W).array)
        return manager.restored_step, state["object"].state, state["object"].loads

    assert on_ranks(2, train) == [[1, 3, 4]] * 2
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]
    flip_byte(tsckpt.tools.ls(tmp_path, slices=True).tensors[1].slices["3,3:-"], 20)
    with pytest.warns(RuntimeWarning, match="step 4 is not intact") as caught:
        assert on_ranks(2, resume) == [(3, {"step": 3}, 1)] * 2
    assert len(caught) == 2


def test_a_background_failure_is_raised_on_all_and_the_run_goes_on(tmp_path):
    def train(group):
        manager, state = CheckpointManager(tmp_path, group=group), {"w": rows(group)}
        manager.save(1, state, background=True, progress=fail_to_write if group.rank else None)
        if group.rank == 0:  # the other still has it to come, and must not be left alone with it
            with pytest.raises(OSError, match="No space"):
                manager.wait()
        with pytest.raises(OSError, match="No space"):
            manager.save(2, state)
        manager.save(3, state)
        return manager.steps()

    assert on_ranks(2, train) == [[3]] * 2


def test_ranks_that_save_different_steps_are_told(tmp_path):
    for error in on_ranks(2, lambda g: CheckpointManager(tmp_path, group=g).save(g.rank, {"w": 1})):
        assert "same call" in str(error) and "step 1" in str(error)


def test_another_call_waits_until_the_background_is_done_with_the_group(tmp_path):
    def train(group):
        def slowly(*_):
            threading.Event().wait(0.1 * group.rank)

        with CheckpointManager(tmp_path / "run", group=group, progress=slowly) as manager:
            manager.save(1, {"w": rows(group)}, background=True)
            tsckpt.save(tmp_path / "best", {"w": rows(group, -W)}, group=group)

    assert on_ranks(3, train) == [None] * 3
    assert_same(tsckpt.load(tmp_path / "run")["w"], -tsckpt.load(tmp_path / "best")["w"])


def test_the_background_has_its_own_duplicate_of_an_mpi_communicator(tmp_path):
    class Communicator:
        def __init__(self, group, is_duplicate=False):
            self.rank, self.size, self._group = group.rank, group.size, group
            self._thread = None if is_duplicate else threading.current_thread()

        def allgather(self, message):
            assert self._thread in (None, threading.current_thread())
            return self._group.allgather(message)

        def Dup(self):
            return Communicator(self._group, is_duplicate=True)

    def train(group):
        with CheckpointManager(tmp_path, group=Communicator(group)) as manager:
            manager.save(1, {"w": rows(group)}, background=True)
        return manager.steps()

    assert on_ranks(2, train) == [[1]] * 2


def test_a_group_saves_to_a_store(mock_store):
    def train(group):
        with CheckpointManager("mock://run", 1, group=group) as manager:
            for step in 1, 2:
                manager.save(step, {"w": rows(group, W * step)}, background=True)
            return manager.restore(nested=True)["w"]

    for restored in on_ranks(2, train):
        assert_same(restored, 2 * W)


def test_ranks_that_save_to_different_names_are_told(path):
    for error in on_ranks(2, lambda g: tsckpt.save(f"{path}{g.rank}", {"w": 1}, group=g)):
        assert "same call" in str(error) and "'model1'" in str(error)


def test_a_rank_with_another_folder_is_told_before_it_writes(tmp_path):
    def save(group):
        (folder := tmp_path / str(group.rank)).mkdir()
        tsckpt.save(folder / "model", {"w": rows(group)}, group=group)

    assert all("does not share its folder" in str(error) for error in on_ranks(2, save))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.posix
def test_every_ranks_file_is_as_private_as_the_old_checkpoint(path, monkeypatch):
    def save(group):
        tsckpt.save(path, {"w": rows(group)}, group=group)

    def watched(file):
        modes.append(os.stat(file.path).st_mode & 0o777)
        finish(file)

    modes, finish = [], StagedFile.finish
    tsckpt.save(path, {"w": W})
    for name in tsckpt.open(path).files:
        os.chmod(name, 0o600)
    monkeypatch.setattr(StagedFile, "finish", watched)
    assert on_ranks(2, save) == [None] * 2 and modes == [0o600] * 3
    assert {os.stat(name).st_mode & 0o777 for name in tsckpt.open(path).files} == {0o600}


@pytest.mark.parametrize("state", [{}, {"e": Piece(np.ones((0, 1)), shape=(0, 3), start=(0, 1))}])
def test_a_state_without_elements(path, state):
    assert on_ranks(2, lambda group: tsckpt.save(path, state, group=group)) == [None] * 2
    assert_same(tsckpt.load(path), {name: np.ones((0, 3)) for name in state})


@pytest.mark.parametrize("limit", [1, 50, 300, 10**6])
def test_each_rank_may_write_several_shards(path, limit):
    def state(rank):
        return {"words": np.array([b"ab" * n for n in range(9)], object), "own": W + rank}

    def work(group):
        own = state(group.rank) | {"w": rows(group)}
        tsckpt.save(path, own, group=group, max_shard_bytes=limit)
        assert_same(tsckpt.load(path, group=group), state(group.rank) | {"w": W})

    assert on_ranks(3, work) == [None] * 3
    assert tsckpt.tools.verify(path).ok


def test_a_rank_opens_only_the_files_that_it_reads(path, monkeypatch):
    def watched(fs, name):
        opened.append(name)
        return open_file(fs, name)

    on_ranks(3, lambda group: tsckpt.save(path, {"w": rows(group)}, group=group))
    opened, open_file = [], LocalFileSystem.open
    monkeypatch.setattr(LocalFileSystem, "open", watched)
    on_ranks(3, lambda group: tsckpt.load(path, into={"w": rows(group, 0 * W)}, group=group))
    assert sorted(name[-14:] for name in opened if ".data" in name) == [
        f"0000{rank}-of-00003" for rank in range(3)
    ]


@pytest.mark.posix
def test_a_checkpoint_that_is_replaced_during_a_load_is_never_mixed(path):
    class Replacing(Stateful):
        def state_dict(self):
            tsckpt.save(path, {"a": {}, "w": -W})
            return {}

    def load(group):
        state = {"a": Replacing({}) if group.rank else {}, "w": 0 * W}
        return tsckpt.load(path, into=state, group=group, verify=False)

    tsckpt.save(path, {"a": {}, "w": W})
    assert all("was replaced or removed" in str(error) for error in on_ranks(2, load))


def test_a_group_replaces_a_step_and_a_checkpoint_on_a_store(mock_store):
    def train(group):
        manager = CheckpointManager("mock://run", group=group)
        for factor in 1, 2, 3:
            manager.save(1, state := {"w": rows(group, W * factor)})
            tsckpt.save("mock://other/m", state, group=group)
        return manager.restore()["w"], tsckpt.load("mock://other/m")["w"]

    assert_same(np.array(on_ranks(2, train)), np.broadcast_to(3 * W, (2, 2, 6, 6)))
    assert len(mock_store.objects) == 2 * 3 + 1


def test_a_groups_late_uploads_spare_the_step_that_another_writer_has_saved(mock_store):
    def overtake(*_):
        with lock:
            if not rivals:
                rivals.append(CheckpointManager("mock://run", max_shard_bytes=W.nbytes // 2))
                rivals[0].save(1, {"w": -W})

    def train(group):
        manager = CheckpointManager("mock://run", group=group)
        manager.save(1, {"w": rows(group, np.ones((2, 50_000)))}, progress=overtake)

    rivals, lock = [], threading.Lock()
    assert all(isinstance(error, FileExistsError) for error in on_ranks(2, train))
    assert len(tsckpt.open("mock://run").files) == 3
    assert_same(tsckpt.load("mock://run")["w"], -W)
