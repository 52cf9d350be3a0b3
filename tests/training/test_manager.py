import os
import threading

import numpy as np
import pytest

import tsckpt
from tests.safety.crashes import Watcher, write_state
from tests.support import flip_byte, save_steps, through_python
from tsckpt import CheckpointManager, Piece, errors
from tsckpt._storage.local.filesystem import LocalFile

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.mark.parametrize("layout", [{}, {"format": "v1"}, {"format": "v1", "max_shard_bytes": 9}])
def test_retention_survives_restarts_and_moves(tmp_path, layout):
    folder = tmp_path / "0"
    for step, loss in enumerate([9, 8, np.nan, 1, 5, 1, 6, 7, 8], 1):
        manager = CheckpointManager(folder, 2, keep_every=5, keep_best="loss", **layout)
        manager.save(step, {"step": step, "pad": 0}, metrics={"loss": np.float32(loss)})
        folder = folder.rename(tmp_path / str(step))
    manager = CheckpointManager(folder, keep_best="loss", best_mode="max")
    assert (manager.steps(), manager.latest_step(), manager.best_step()) == ([4, 5, 8, 9], 9, 9)
    assert manager.metrics(4) == {"loss": 1}
    assert (manager.restore(4)["step"], manager.restore(like={"step": 0})) == (4, {"step": 9})
    assert tsckpt.load(folder)["step"] == 9
    assert {name[:6] for name in os.listdir(folder)} == {"checkp", *(f"ckpt-{i}" for i in "4589")}


def test_restore_falls_back_with_a_warning_and_training_goes_on_from_there(tmp_path):
    manager = save_steps(tmp_path, [10, 20, 30], max_to_keep=3)
    flip_byte(f"{manager.path(30)}.data-00000-of-00001", 0)
    os.unlink(f"{manager.path(20)}.index")
    with pytest.warns(RuntimeWarning, match="not intact") as warned:
        assert (manager.restore(), manager.restored_step) == ({"step": 10}, 10)
    assert [str(warning.message)[:7] for warning in warned] == ["step 30", "step 20"]
    with pytest.raises(errors.DataLossError, match="checksum"):
        manager.restore(30)
    manager = save_steps(tmp_path, [11], max_to_keep=1)
    assert (manager.steps(), len(os.listdir(tmp_path))) == ([11], 3)


def test_restore_never_starts_afresh_or_hides_a_mismatch(tmp_path):
    manager = CheckpointManager(tmp_path / "run")
    assert (manager.steps(), manager.latest_step(), os.listdir(tmp_path)) == ([], None, [])
    with pytest.raises(errors.NotFoundError, match="no step to restore"):
        manager.restore()
    manager.save(1, {"step": 1})
    with pytest.raises(errors.InvalidArgumentError, match="like has float64"):
        manager.restore(like={"step": 1.0})
    flip_byte(f"{manager.path(1)}.index", 3)
    with pytest.warns(RuntimeWarning), pytest.raises(errors.DataLossError, match="no step is"):
        manager.restore()


def test_damaged_state_file_is_replaced(tmp_path):
    save_steps(tmp_path, [1, 2])
    (tmp_path / "checkpoint").write_text("???")
    with pytest.warns(RuntimeWarning, match="going by the folder's files"):
        manager = save_steps(tmp_path, [3], max_to_keep=2)
    assert manager.steps() == [2, 3]


@pytest.mark.posix
def test_crash_at_any_moment_leaves_a_step_and_the_next_save_tidies_up(tmp_path):
    manager = save_steps(tmp_path / "run", [1], max_to_keep=1, threads=1)
    with Watcher(tmp_path / "run") as watcher:
        manager.save(2, {"step": 2}, metrics={"loss": 2})
    found = set()
    for i, state in enumerate(watcher.killed_states | watcher.power_loss_states):
        write_state(folder := tmp_path / str(i), state)
        found.add(step := int((manager := CheckpointManager(folder)).restore()["step"]))
        assert tsckpt.load(folder)["step"] == step == manager.steps()[-1]
        assert manager.metrics(step) == ({"loss": 2} if step == 2 else {})
        save_steps(folder, [3], max_to_keep=1, durable=False)
        assert sorted(os.listdir(folder)) == [
            "checkpoint",
            "ckpt-3.data-00000-of-00001",
            "ckpt-3.index",
        ]
    assert found == {1, 2}


def test_background_save_holds_the_values_of_the_call(tmp_path, monkeypatch):
    through_python(monkeypatch)
    go_on, write = threading.Event(), LocalFile.write_some
    monkeypatch.setattr(LocalFile, "write_some", lambda *call: go_on.wait(60) and write(*call))
    w, inner = np.zeros(300_000), np.zeros(2)
    state = {"w": w, "p": Piece(w, shape=w.shape, start=[0]), "v": tsckpt.Variant(inner)}
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, state, background=True)
        w += 1
        inner += 1
        assert manager.steps() == []
        go_on.set()
    restored = manager.restore(1)
    assert not (restored["w"].any() or restored["p"].any() or restored["v"][()].tensor.any())


@pytest.mark.parametrize(
    "then", [lambda m: m.wait(), lambda m: m.save(3, {}), lambda m: m.__exit__()]
)
def test_background_failure_surfaces_once_and_removes_no_step(tmp_path, then):
    manager = save_steps(tmp_path, [1], max_to_keep=1)
    manager.save(2, {"w": Piece([1], shape=[2], start=[0])}, background=True)
    with pytest.raises(errors.InvalidArgumentError, match="gap"):
        then(manager)
    manager.wait()
    assert manager.steps() == [1]


def test_parts_become_a_step(tmp_path):
    manager = save_steps(tmp_path, [1], max_to_keep=1)
    ranks = [CheckpointManager(tmp_path) for _ in range(2)]
    parts = [r.save_part(2, {"w": Piece([i], shape=[2], start=[i])}) for i, r in enumerate(ranks)]
    manager.commit_parts(2, parts, metrics={"loss": 3})
    assert (manager.steps(), manager.restore()["w"].tolist()) == ([2], [0, 1])


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: CheckpointManager(folder, 0),
        lambda folder: CheckpointManager(folder, best_mode="best"),
        lambda folder: CheckpointManager(folder, checkpoint_name="a/b"),
        lambda folder: CheckpointManager(folder).save(-1, {}),
        lambda folder: CheckpointManager(folder).save(1.5, {}),
        lambda folder: CheckpointManager(folder).save(1, {}, metrics={"loss": "low"}),
        lambda folder: CheckpointManager(folder).save(1, {"x": object()}, background=True),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, call):
    with pytest.raises(errors.InvalidArgumentError):
        call(tmp_path)
    assert os.listdir(tmp_path) == []


def test_tensorflows_manager_and_ours_take_over_from_each_other(tf, tmp_path):
    def theirs():
        checkpoint = tf.train.Checkpoint(w=w)
        return tf.train.CheckpointManager(checkpoint, tmp_path, 2, checkpoint_name="modèle")

    w = tf.Variable(1.0)
    manager = theirs()
    for step in 5, 6, 7:
        manager.save(step)
    tsckpt.save(tmp_path / "modèle-1", {"set aside": 1})  # as keep_checkpoint_every_n_hours does

    ours = CheckpointManager(tmp_path, 2)
    ours.save(8, {**ours.restore(), f"w{VALUE}": np.float32(8)})
    assert ours.steps() == [1, 7, 8]

    manager = theirs()
    assert (manager.restore_or_initialize(), w.numpy()) == (ours.path(8), 8)
    manager.save(9)
    assert (ours.steps(), ours.latest_step()) == ([1, 8, 9], 9)


def test_step_that_tensorflow_set_aside_is_neither_the_latest_nor_removed(tf, tmp_path):
    root = tf.train.Checkpoint(w=tf.Variable(1))
    theirs = tf.train.CheckpointManager(root, tmp_path, 1, keep_checkpoint_every_n_hours=1e-12)
    for step in 100, 200, 110:
        theirs.save(step)
    assert CheckpointManager(tmp_path).latest_step() == 110
    assert save_steps(tmp_path, [120], max_to_keep=1).steps() == [100, 120, 200]


def test_name_is_learnt_from_the_folder_whenever_it_has_one(tmp_path):
    reader = CheckpointManager(tmp_path)
    assert reader.steps() == []
    save_steps(tmp_path, [5], checkpoint_name="model.ckpt")
    assert reader.steps() == [5]
    (tmp_path / "checkpoint").unlink()
    assert CheckpointManager(tmp_path).steps() == [5]


def test_steps_that_are_lost_or_ignored_are_warned_of(tmp_path):
    manager = save_steps(tmp_path, [1])
    os.rename(f"{manager.path(1)}.index", tmp_path / "final-1.index")
    with pytest.warns(RuntimeWarning) as warned:
        assert manager.steps() == []
    assert "step 1 was saved last" in str(warned[0].message)
    assert "named 'final' are ignored" in str(warned[1].message)


def test_damaged_or_misspelt_metrics_are_warned_of(tmp_path):
    manager = save_steps(tmp_path, [1], max_to_keep=1, keep_best="loss")
    (tmp_path / "ckpt-1.metrics").touch()
    with pytest.warns(RuntimeWarning, match="step 1 is kept|keep_best is 'loss'") as warned:
        manager.save(2, {"step": 2}, metrics={"los": 1})
    assert (len(warned), manager.steps()) == (2, [1, 2])


def test_damaged_step_does_not_push_out_an_intact_one(tmp_path):
    manager = save_steps(tmp_path, [1, 2], max_to_keep=2)
    flip_byte(f"{manager.path(2)}.index", 3)
    with pytest.warns(RuntimeWarning):
        manager.save(3, manager.restore())
    assert manager.steps() == [1, 2, 3]


def test_parts_of_a_step_that_was_given_up_are_removed(tmp_path):
    for step in 5, 9:
        CheckpointManager(tmp_path).save_part(step, {"w": 1})
    save_steps(tmp_path, [6, 7])
    assert [path.name for path in tmp_path.glob(".*")] == [".ckpt-9.parts"]


def test_missing_step_has_no_metrics_to_give(tmp_path):
    manager = save_steps(tmp_path, [1])
    assert (manager.metrics(1), manager.restore(1, "step")) == ({}, {"step": 1})
    with pytest.raises(errors.NotFoundError, match="no step 2"):
        manager.metrics(2)


@pytest.mark.parametrize("format", ["npz", "v3", None])
def test_steps_are_kept_only_in_tensorflows_formats(tmp_path, format):
    with pytest.raises(errors.InvalidArgumentError, match=r"one of \['v2', 'v1'\]"):
        tsckpt.CheckpointManager(tmp_path, format=format)


@pytest.mark.parametrize("background", [False, True])
def test_progress_is_told_of_saves_and_restores(tmp_path, background):
    calls, own = [], []
    manager = CheckpointManager(tmp_path, progress=lambda *call: calls.append(call))
    manager.save(1, {"w": np.ones(100)}, background=background)
    manager.restore()
    manager.save(2, {"w": np.ones(5)}, progress=lambda *call: own.append(call))
    manager.restore(progress=lambda *call: own.append(call))
    assert (calls, own) == ([(800, 800)] * 2, [(40, 40)] * 2)


def test_parts_are_sharded_and_get_an_object_graph(tmp_path):
    manager, w = (
        CheckpointManager(tmp_path, max_shard_bytes=400, object_graph=True),
        np.arange(200.0),
    )
    manager.commit_parts(1, [manager.save_part(1, {"w": w, "own": {r: r}}) for r in range(2)])
    checkpoint = tsckpt.open(tmp_path)
    assert max(map(os.path.getsize, checkpoint.files[1:])) <= 400
    assert len(checkpoint["w/.ATTRIBUTES/VARIABLE_VALUE"].slices) == 4
    assert "_CHECKPOINTABLE_OBJECT_GRAPH" in checkpoint
    assert manager.restore(names="own", nested=True) == {"own": {0: 0, 1: 1}}


def test_repr_tells_the_folder_and_what_is_kept(tmp_path):
    options = "v2, max_to_keep=3, keep_best='loss', best_mode='min'"
    manager = CheckpointManager(tmp_path, 3, keep_best="loss")
    assert repr(manager) == f"<CheckpointManager {str(tmp_path)!r}: {options}>"
