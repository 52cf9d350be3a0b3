"""What a kill leaves is cleared before the next step is written, and costs no intact step."""

import os
import shutil
import signal

import pytest

import tsckpt
from tests.safety.crashes import Watcher, write_state
from tests.support import FIXTURES, die, flip_byte, in_child, on_rename, save_steps
from tsckpt import CheckpointManager
from tsckpt._storage.local.filesystem import LocalFileSystem

pytestmark = pytest.mark.posix
STEP_1 = ["checkpoint", "ckpt-1.data-00000-of-00001", "ckpt-1.index"]


def kill_a_save(
    folder, monkeypatch, name, moment, save=lambda manager: manager.save(2, {"step": 2})
):
    def killed():
        on_rename(monkeypatch, name, **{moment: die})
        save(CheckpointManager(folder, 1))

    assert in_child(killed) == -signal.SIGKILL


def failing_tensors():
    yield "step", 3
    raise OSError("The disk is full")


@pytest.mark.parametrize(
    ("name", "moment", "kept"),
    [("ckpt-2.index", "before", 1), ("checkpoint", "before", 1), ("checkpoint", "after", 2)],
)
def test_room_is_made_before_anything_is_written(tmp_path, monkeypatch, name, moment, kept):
    save_steps(tmp_path, [1])
    kill_a_save(tmp_path, monkeypatch, name, moment)
    create, seen = LocalFileSystem.create, []
    monkeypatch.setattr(
        LocalFileSystem, "create", lambda *call: seen.append(os.listdir(tmp_path)) or create(*call)
    )
    save_steps(tmp_path, [3], max_to_keep=1)
    own_leases = [name for name in seen[0] if f"-{os.getpid()}-" in name]
    assert sorted({*seen[0]} - {*own_leases}) == [name.replace("-1", f"-{kept}") for name in STEP_1]


def test_pruning_that_was_cut_short_spares_the_last_intact_step(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    kill_a_save(tmp_path, monkeypatch, "checkpoint", "after")
    flip_byte(tmp_path / "ckpt-2.data-00000-of-00001", 0)
    with pytest.raises(OSError, match="full"):
        CheckpointManager(tmp_path, 1).save(3, failing_tensors())
    with pytest.warns(RuntimeWarning, match="step 2 is not intact"):
        assert CheckpointManager(tmp_path).restore() == {"step": 1}


def test_an_unlisted_step_stays_while_it_is_the_only_intact_one(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    kill_a_save(tmp_path, monkeypatch, "checkpoint", "before")
    flip_byte(tmp_path / "ckpt-1.data-00000-of-00001", 0)
    with pytest.raises(OSError, match="full"):
        (manager := CheckpointManager(tmp_path, 1)).save(3, failing_tensors())
    assert manager.restore(2) == {"step": 2}
    manager.save(3, {"step": 3})
    assert len(os.listdir(tmp_path)) == 3


def test_a_killed_ranks_files_and_empty_part_folders_go(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    (tmp_path / ".ckpt-7.parts/empty").mkdir(parents=True)
    (tmp_path / ".ckpt-8.parts").mkdir()
    first_file = "small.data-00000-of-00001"
    kill_a_save(tmp_path, monkeypatch, first_file, "before", lambda m: m.save_part(2, {"step": 2}))
    with pytest.raises(OSError, match="full"):
        CheckpointManager(tmp_path).save(2, failing_tensors())
    assert sorted(os.listdir(tmp_path)) == STEP_1


def test_a_file_that_cannot_be_pruned_fails_no_save(tmp_path, monkeypatch):
    def refuse(fs, path):
        raise PermissionError(13, "Permission denied", path)

    manager, remove = save_steps(tmp_path, [1], max_to_keep=1), LocalFileSystem.remove
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="ckpt-1.index"):
        patch.setattr(
            LocalFileSystem, "remove", lambda *c: (refuse if "-1." in c[1][-9:] else remove)(*c)
        )
        manager.save(2, {"step": 2})
    assert manager.steps() == [1, 2]
    manager.save(3, {"step": 3})
    assert manager.steps() == [3]


@pytest.mark.parametrize("layout", [{}, {"format": "v1"}, {"format": "v1", "max_shard_bytes": 9}])
@pytest.mark.parametrize(
    ("old", "new"), [({"loss": 1}, {"loss": 2}), ({"loss": 1}, {}), ({}, {"a": 2})]
)
def test_metrics_change_with_their_tensors_at_any_crash(tmp_path, layout, old, new):
    manager = CheckpointManager(tmp_path / "run", threads=1, **layout)
    manager.save(1, {"version": 0, "pad": 0}, metrics=old)
    with Watcher(tmp_path / "run") as watcher:
        manager.save(1, {"version": 1, "pad": 0}, metrics=new)
    states = watcher.killed_states | watcher.power_loss_states
    found = set()
    for i, state in enumerate({frozenset(f for f in s if ".tsckpt" not in f[0]) for s in states}):
        write_state(folder := tmp_path / str(i), state)
        manager = CheckpointManager(folder, durable=False)
        found.add(version := int(manager.restore()["version"]))
        assert manager.metrics(1) == [old, new][version]
        manager.save(2, {})
        assert manager.metrics(1) == [old, new][version]
        assert not list(folder.glob("*.again"))
    assert found == {0, 1}


@pytest.mark.parametrize(("moment", "version"), [("before", 0), ("after", 1)])
def test_samples_of_a_step_that_was_being_replaced(tmp_path, moment, version):
    """They were killed around the switch, and must always be understood."""
    manager = CheckpointManager(shutil.copytree(FIXTURES / "replaced" / moment, tmp_path / "run"))
    assert (manager.restore(), manager.metrics(1)) == ({"version": version}, {"loss": version})
    assert tsckpt.load(tmp_path / "run") == {"version": version}
