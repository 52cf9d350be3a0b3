"""Several managers, and readers, at one folder; and a state file that someone has edited."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import tsckpt
from tests.support import save_steps, start_python
from tsckpt import CheckpointManager, errors
from tsckpt._storage.local.filesystem import LocalFileSystem

pytestmark = [pytest.mark.posix, pytest.mark.filterwarnings("error::RuntimeWarning")]

SAVER = """
import fcntl, socket, sys, tsckpt
folder, name, first, host = sys.argv[1:]
if host:
    fcntl.flock, socket.gethostname = lambda *_: None, lambda: host
manager = tsckpt.CheckpointManager(folder, checkpoint_name=name, durable=False)
print("ready", flush=True)
for step in range(int(first), 80, 2):
    manager.save(step, {"step": step})
"""


@pytest.mark.parametrize("other_name", ["ckpt", "ema"])
@pytest.mark.parametrize("hosts", [("", ""), ("one", "two")])
def test_two_processes_lose_none_of_each_others_steps(tmp_path, other_name, hosts):
    with (
        start_python(SAVER, tmp_path, "ckpt", 0, hosts[0]) as first,
        start_python(SAVER, tmp_path, other_name, 1, hosts[1]) as second,
    ):
        assert (first.wait(120), second.wait(120)) == (0, 0)
    state = (tmp_path / "checkpoint").read_text()
    assert state.count("all_model_checkpoint_paths") == 80
    assert len(os.listdir(tmp_path)) == 2 * 80 + 1


def test_two_managers_on_a_store_lose_none_of_each_others_steps(mock_store):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda first: save_steps("mock://b/run", range(first, 40, 2)), [0, 1]))
    assert mock_store.objects["b/run/checkpoint"][0].count(b"checkpoint_paths") == 40


def test_each_name_is_pruned_by_its_own_manager_only(tmp_path):
    for step in 1, 2, 3:
        with pytest.warns(match="'ema' are ignored") if step > 1 else contextlib.nullcontext():
            assert CheckpointManager(tmp_path).steps() == [step - 1][: step - 1]
        save_steps(tmp_path, [step], max_to_keep=1)
        ema = save_steps(tmp_path, [10 * step], max_to_keep=2, checkpoint_name="ema")
    assert (ema.steps(), tsckpt.load(tmp_path)) == ([20, 30], {"step": 30})


@pytest.mark.parametrize("is_made_first", [False, True])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_manager_without_a_name_leaves_an_open_ones_steps_alone(
    tmp_path, is_made_first, is_restarted
):
    if is_restarted:
        save_steps(tmp_path, [1], checkpoint_name="best").close()
    early = CheckpointManager(tmp_path, 1) if is_made_first else None
    best = save_steps(f"{tmp_path}/./", [] if is_restarted else [1], checkpoint_name="best")
    latest = early or CheckpointManager(tmp_path, 1)
    for step in 1, 2:
        latest.save(step, {"step": -step})
    assert (best.steps(), best.restore()) == ([1], {"step": 1})
    assert tsckpt.load(tmp_path / "ckpt-2") == latest.restore() == {"step": -2}


def test_a_manager_without_a_name_continues_a_closed_ones_run(tmp_path):
    (first := save_steps(tmp_path, [1], checkpoint_name="model")).close()
    second = save_steps(tmp_path, [2], max_to_keep=1)
    reader = CheckpointManager(tmp_path, checkpoint_name="model")
    second.save(3, {"step": 3})
    assert first.steps() == reader.steps() == [3]


def test_metrics_that_another_manager_changed_decide_what_is_best(tmp_path):
    first = CheckpointManager(tmp_path, 1, keep_best="loss")
    for step, loss in (1, 1), (2, 5):
        first.save(step, {}, metrics={"loss": loss})
    CheckpointManager(tmp_path).save(2, {}, metrics={"loss": 0})
    first.save(3, {}, metrics={"loss": 9})
    assert first.steps() == [2, 3]


def test_a_step_that_another_manager_made_worse_is_no_longer_kept(tmp_path):
    first = CheckpointManager(tmp_path, 1, keep_best="loss")
    for step, loss in (1, 1), (2, 5):
        first.save(step, {}, metrics={"loss": loss})
    CheckpointManager(tmp_path, 1).save(1, {}, metrics={"loss": 8})
    first.save(3, {}, metrics={"loss": 4})
    assert first.steps() == [3]


@pytest.mark.parametrize("read", ["restore", "load", "steps"])
@pytest.mark.parametrize("layout", [{}, {"format": "v1", "max_shard_bytes": 1}])
def test_a_step_that_is_pruned_under_a_reader_is_not_damaged(tmp_path, monkeypatch, read, layout):
    writer = save_steps(tmp_path, [0], max_to_keep=1, durable=False, **layout)
    reader = CheckpointManager(tmp_path, checkpoint_name="ckpt")
    reads = {
        "restore": lambda: reader.restore()["step"],
        "load": lambda: tsckpt.load(tmp_path)["step"],
        "steps": lambda: reader.steps()[0],
    }
    latest, countdown = 0, -1

    def watched(real):
        def call(*arguments):
            nonlocal latest, countdown
            if (countdown := countdown - 1) == 0:
                writer.save(latest := latest + 1, {"step": latest})
            return real(*arguments)

        return call

    for name in "stat", "open", "names_in":
        monkeypatch.setattr(LocalFileSystem, name, watched(getattr(LocalFileSystem, name)))
    for moment in range(1, 40):
        countdown, before = moment, latest
        assert reads[read]() in (before, before + 1)
    assert latest > 1


def edit(folder, current):
    lines = (folder / "checkpoint").read_text().splitlines()
    text = "\r\n".join([f'model_checkpoint_path: "{current}"  # by hand', *lines[1:]])
    (folder / "checkpoint").write_text(text)


@pytest.mark.parametrize(
    "current",
    [
        *["ckpt-2", "./ckpt-2", "ckpt-2.index", "ckpt-2.data-00000-of-00001", "../run/ckpt-2"],
        *["{folder}/ckpt-2", "/moved/away/ckpt-2", "C:\\\\old\\\\ckpt-2"],
    ],
)
def test_a_state_file_that_names_an_earlier_step_in_any_spelling(tmp_path, current):
    save_steps(folder := tmp_path / "run", [1, 2, 3])
    edit(folder, current.format(folder=folder))
    manager = CheckpointManager(folder, 2)
    assert (manager.latest_step(), manager.restore(), tsckpt.load(folder)) == (
        2,
        *[{"step": 2}] * 2,
    )
    manager.save(4, {"step": 4})
    assert manager.steps() == [2, 4]


@pytest.mark.parametrize("current", ["best", "old/ckpt-2", "ckpt-002", "old/m.safetensors"])
def test_a_state_file_that_names_no_step_of_its_folder(tmp_path, current):
    save_steps(tmp_path, [1, 2])
    tsckpt.save(tmp_path / current, {"step": 77})
    edit(tmp_path, current)
    manager = CheckpointManager(tmp_path, 1)
    with pytest.warns(RuntimeWarning, match="so that was restored"):
        assert manager.restore() == tsckpt.load(tmp_path) == {"step": 77}
    with pytest.warns(RuntimeWarning, match="which is no step of this folder"):
        assert manager.steps() == [1, 2]
    manager.save(3, {"step": 3})
    assert (manager.restore(), tsckpt.load(tmp_path / current)) == ({"step": 3}, {"step": 77})


def test_a_state_file_that_names_a_step_of_another_name(tmp_path):
    save_steps(tmp_path, [1])
    tsckpt.save(tmp_path / "final-7", {"step": 7})
    edit(tmp_path, "final-7")
    manager = CheckpointManager(tmp_path, 1)
    with pytest.warns(RuntimeWarning, match="so that was restored"):
        assert manager.restore() == tsckpt.load(tmp_path) == {"step": 7}
    manager.save(8, {"step": 8})
    assert {path.stem for path in tmp_path.glob("*.index")} == {"final-7", "ckpt-8"}


def test_a_manager_without_a_name_leaves_alone_one_that_came_after_it(tmp_path):
    first = CheckpointManager(tmp_path, 1)
    assert first.steps() == []
    ema = save_steps(tmp_path, [1], checkpoint_name="ema")
    first.save(2, {"step": 2})
    assert (ema.steps(), ema.restore()) == ([1], {"step": 1})


def test_a_step_that_is_gone_from_a_subfolder_is_not_taken_for_one_beside_it(tmp_path):
    save_steps(tmp_path, [1, 2])
    shutil.copytree(tmp_path, tmp_path / "old", ignore=lambda _, names: names)
    edit(tmp_path, "old/ckpt-1")
    with pytest.raises(errors.NotFoundError, match="old/ckpt-1"):
        tsckpt.load(tmp_path)
    with pytest.warns(RuntimeWarning, match="'old/ckpt-1' is not intact"):
        assert CheckpointManager(tmp_path).restore() == {"step": 2}


def test_a_long_run_reads_no_more_files_for_a_save(tmp_path, monkeypatch):
    manager = CheckpointManager(tmp_path, 2, keep_every=2, keep_best="loss", durable=False)
    opened, real, counts = [], LocalFileSystem.open, []
    monkeypatch.setattr(LocalFileSystem, "open", lambda *call: opened.append(1) or real(*call))
    for step in range(1, 62):
        opened.clear()
        manager.save(step, {}, metrics={"loss": 1 / step})
        counts.append(len(opened))
    assert max(counts[-10:]) <= max(counts[5:15])
