"""Pins, removals, the best step by any metric, and going back in a run."""

import os
import shutil

import numpy as np
import pytest

import tsckpt
from tests.states import on_all
from tests.support import flip_byte, save_steps
from tsckpt import CheckpointManager, errors, tools


def abandoned(folder):
    return [one.step for one in tools.steps(folder).steps if one.abandoned]


def damage(manager, step):
    flip_byte(f"{manager.path(step)}.index", 3)


def test_every_manager_respects_a_pin(tmp_path):
    save_steps(tmp_path, [1, 2], max_to_keep=2).pin(1)
    manager = save_steps(tmp_path, [3, 4], max_to_keep=1)
    assert manager.steps() == [1, 4]
    with pytest.raises(errors.InvalidArgumentError, match="step 1 is pinned"):
        manager.remove(1)
    CheckpointManager(tmp_path).unpin(1)
    manager.save(5, {"step": 5})
    assert [name for name in os.listdir(tmp_path) if "-5." not in name] == ["checkpoint"]


def test_a_pin_waits_for_its_steps_save_and_outlasts_another(tmp_path):
    manager = CheckpointManager(tmp_path, 1)
    manager.save(1, {"w": np.ones(1 << 20)}, background=True)
    manager.pin(1)
    assert save_steps(tmp_path, [1, 2], max_to_keep=1).steps() == [1, 2]


def test_a_pinned_step_that_lost_its_index_keeps_its_data(tmp_path):
    (manager := save_steps(tmp_path, [1], max_to_keep=1)).pin(1)
    os.rename(f"{manager.path(1)}.index", tmp_path / "moved")
    manager.save(2, {"step": 2})
    os.rename(tmp_path / "moved", f"{manager.path(1)}.index")
    assert manager.restore(1)["step"] == 1


def test_a_new_step_does_not_inherit_the_pin_of_one_deleted_by_hand(tmp_path):
    save_steps(tmp_path, [1, 2]).pin(1)
    os.remove(tmp_path / "ckpt-1.index")
    assert save_steps(tmp_path, [1, 3], max_to_keep=1).steps() == [3]


@pytest.mark.parametrize("action", ["pin", "unpin", "remove"])
def test_a_step_that_is_not_there(tmp_path, action):
    with pytest.raises(errors.NotFoundError, match="no step 3; the nearest are 1, 2"):
        getattr(save_steps(tmp_path, [1, 2]), action)(3)
    with pytest.raises(errors.NotFoundError, match="no step 3"):
        getattr(CheckpointManager(tmp_path / "new"), action)(3)
    assert not (tmp_path / "new").exists()


def test_removing_the_latest_and_then_all(tmp_path, format):
    manager = save_steps(tmp_path, [1, 2, 3], format=format)
    manager.save(3, {"step": 3}, metrics={"loss": 1})
    manager.remove(3)
    assert tsckpt.load(tmp_path)["step"] == manager.restore()["step"] == 2
    manager.remove(1)
    manager.remove(2)
    assert (manager.steps(), os.listdir(tmp_path)) == ([], [])


def test_a_step_that_is_being_saved_is_not_removed(tmp_path):
    def state():
        with pytest.raises(errors.InvalidArgumentError, match="being saved"):
            tools.rm(tmp_path, 1)
        yield "step", 7

    (manager := save_steps(tmp_path, [1])).save(1, state())
    assert manager.restore()["step"] == 7


def test_all_ranks_pin_and_remove_together(tmp_path):
    def work(group):
        manager = save_steps(tmp_path, [1, 2, 3], group=group)
        manager.pin(1)
        manager.remove(3)
        with pytest.raises(errors.InvalidArgumentError, match="pinned"):
            manager.remove(1)
        with pytest.raises(errors.InvalidArgumentError, match="same call"):
            manager.remove(1 + group.rank)
        return manager.steps()

    assert on_all(2, work) == [[1, 2]] * 2


def test_the_best_step_by_any_metric(tmp_path):
    manager = CheckpointManager(tmp_path, keep_best="accuracy", best_mode="max")
    for step, loss, accuracy in (1, 0.1, 0.5), (2, 0.3, 0.9), (3, 0.5, 0.2):
        manager.save(step, {"w": 1}, metrics={"loss": loss, "accuracy": accuracy})
    assert manager.best_step() == manager.best_step("accuracy") == 2
    assert (manager.best_step("loss"), manager.best_step("loss", "max")) == (1, 3)
    assert manager.best_step(mode="min") == CheckpointManager(tmp_path).best_step("accuracy") == 3
    with pytest.raises(errors.NotFoundError, match="'los'"):
        manager.best_step("los")
    with pytest.raises(errors.InvalidArgumentError, match="mode"):
        manager.best_step("loss", "lowest")


@pytest.mark.parametrize("step", [50, 110, 200, 250])
def test_going_back_prunes_the_abandoned_steps_first(tmp_path, step):
    manager = save_steps(tmp_path, [100, 200, 300], max_to_keep=3)
    manager.restore(100)
    manager.save(step, {"step": step}, background=True)
    manager.close()
    assert (manager.steps(), abandoned(tmp_path)) == (sorted([100, step, 300]), [300])
    assert save_steps(tmp_path, [260], max_to_keep=3).steps() == sorted([100, step, 260])


def test_a_smaller_max_to_keep_spares_the_step_that_a_failed_save_went_back_to(tmp_path):
    save_steps(tmp_path, [100, 200, 300])
    (manager := CheckpointManager(tmp_path, 1)).restore(100)
    with pytest.raises(ZeroDivisionError):
        manager.save(110, {"step": 110}, progress=lambda *_: 1 / 0)
    assert manager.steps() == [100, 300]


def test_a_restore_never_falls_back_to_an_abandoned_step(tmp_path):
    manager = save_steps(tmp_path / "run", [100, 200, 300])
    manager.save(110, manager.restore(100))
    manager = CheckpointManager(shutil.move(tmp_path / "run", tmp_path / "moved"))
    state_file = tmp_path / "moved/checkpoint"
    state_file.write_bytes(state_file.read_bytes().replace(b"\n", b"\r\n"))
    damage(manager, 110)
    with pytest.warns(RuntimeWarning, match="step 110"):
        assert manager.restore()["step"] == 100
    damage(manager, 100)
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(errors.DataLossError, match="no step is intact"),
    ):
        manager.restore()
    assert manager.restore(300)["step"] == 300


@pytest.mark.parametrize("sign", [None, "same state", "should_save"])
def test_a_save_beyond_all_steps_goes_back_only_on_another_sign(tmp_path, sign):
    manager, state = CheckpointManager(tmp_path), {"w": np.zeros(1)}
    for step in 100, 200, 300:
        manager.save(step, state)
    manager.restore(100, into=state if sign == "same state" else {"w": np.zeros(1)})
    if sign == "should_save":
        manager.should_save(101)
    manager.save(400, state | {"step": 400})
    assert abandoned(tmp_path) == ([200, 300] if sign else [])


@pytest.mark.parametrize("looked_at", [200, 300])
@pytest.mark.parametrize("is_same_state", [True, False])
def test_looking_at_another_step_does_not_undo_going_back(tmp_path, looked_at, is_same_state):
    manager, state = CheckpointManager(tmp_path), {"w": np.zeros(1)}
    for step in 100, 200, 300:
        manager.save(step, state)
    manager.restore(100, into=state)
    manager.restore(looked_at, nested=True)
    manager.save(110, state if is_same_state else {"w": np.ones(1)})
    assert abandoned(tmp_path) == [200, 300]


def test_evaluating_an_old_step_within_a_loop_abandons_nothing(tmp_path):
    manager = save_steps(tmp_path, [100, 200, 300])
    manager.restore(100, into={"step": 0})
    manager.should_save(300)
    manager.save(300, {"step": 300}, metrics={"loss": 1})
    manager.save(400, {"step": 400})
    manager.save(200, {"step": 200})
    assert abandoned(tmp_path) == []


def test_what_does_not_go_back(tmp_path):
    manager = save_steps(tmp_path, [100, 200, 300])
    manager.restore(100, "step")
    manager.save(200, {"step": 0})
    manager.save(100, manager.restore(100), metrics={"loss": 1})
    assert abandoned(tmp_path) == []


def test_going_forward_again_and_back_by_the_state_file(tmp_path):
    manager = save_steps(tmp_path, [100, 200, 300])
    manager.save(110, manager.restore(100))
    file = tmp_path / "checkpoint"
    file.write_text(file.read_text().replace('path: "ckpt-110"', 'path: "ckpt-200"'))
    manager.save(210, manager.restore())
    assert (manager.restored_step, abandoned(tmp_path)) == (200, [300])


def test_a_pinned_step_is_not_overwritten_by_a_run_that_went_back(tmp_path):
    save_steps(tmp_path, [100, 200]).pin(200)
    manager = CheckpointManager(tmp_path, max_to_keep=2)
    manager.restore(100)
    with pytest.raises(errors.InvalidArgumentError, match="step 200 is pinned"):
        manager.save(200, {"step": 0}, background=True)
    with pytest.warns(RuntimeWarning, match=r"the pinned steps \[200\]"):
        manager.save(150, {"step": 0})
    with pytest.raises(errors.InvalidArgumentError, match="step 200 is pinned"):
        manager.save(200, {"step": 0})
    assert manager.restore(200)["step"] == 200


def test_an_incremental_step_shares_no_file_with_the_one_it_went_back_to(tmp_path):
    manager, state = CheckpointManager(tmp_path, incremental=True), {"w": np.ones(1 << 16)}
    for step in range(1, 7):
        manager.save(step, state)
    manager.save(4, manager.restore(3, into=state))
    three, four = ({os.stat(f).st_ino for f in tsckpt.open(manager.path(n)).files} for n in (3, 4))
    assert not three & four


def test_tensorflow_reads_a_run_that_went_back(tf, tmp_path):
    manager = save_steps(tmp_path, [100, 200])
    manager.save(110, manager.restore(100))
    assert abandoned(tmp_path) == [200]
    assert tf.train.latest_checkpoint(str(tmp_path)) == manager.path(110)
    assert tf.train.load_variable(str(tmp_path), "step") == 100
