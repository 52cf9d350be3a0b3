import os
import shutil
import subprocess
import sys

import pytest

import tsckpt
from tests.support import FIXTURES
from tsckpt import compat as tf
from tsckpt._formats.tensorflow.v2.reader import V2Reader


def test_a_loop_over_the_variables_reads_the_index_once(path, monkeypatch):
    tsckpt.save(path, {f"v{i}": i for i in range(50)})
    variables, reads, read_index = tf.train.list_variables(path), [], V2Reader.read_index
    monkeypatch.setattr(V2Reader, "read_index", lambda self: reads.append(read_index(self)))
    assert sum(tf.train.load_variable(path, name) for name, _ in variables) == sum(range(50))
    assert len(reads) == 1


@pytest.mark.posix
def test_load_variable_sees_every_replacement(path):
    for step, format in enumerate(["v2", "v2", "v1", "v1", "v2"]):
        tsckpt.save(path, {"step": step}, format=format)
        assert tf.train.load_variable(path, "step") == step
    tf.train.remove_checkpoint(path)
    with pytest.raises(tf.errors.NotFoundError):
        tf.train.load_variable(path, "step")


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the open files in /proc")
def test_load_variable_does_not_keep_the_space_of_pruned_steps(tmp_path, format):
    manager = tsckpt.CheckpointManager(tmp_path, 1, format=format)
    for step in 1, 2:
        manager.save(step, {"step": step, "w": [step] * 100_000})
        assert tf.train.load_variable(tmp_path, "step") == step
        assert tf.train.load_variable(tmp_path, "w").mean() == step
        with pytest.raises(tf.errors.NotFoundError):
            tf.train.load_variable(tmp_path, "absent")
    files = [os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd")]
    assert [file for file in files if str(tmp_path) in file] == []


@pytest.mark.posix
def test_load_variable_gives_the_new_value_if_a_save_overtakes_it(path, monkeypatch):
    tsckpt.save(path, {"step": 1})
    assert tf.train.load_variable(path, "step") == 1
    tsckpt.save(path, {"step": 2, "more": 0})
    monkeypatch.setattr(tf.train.CheckpointReader, "_is_current", lambda _: True)
    assert tf.train.load_variable(path, "step") == 2


def test_iterator_gives_each_new_checkpoint(tmp_path):
    manager, steps = tsckpt.CheckpointManager(tmp_path), [2, 1]

    def save_or_stop():
        if not steps:
            return True
        manager.save(steps[-1], {"step": steps.pop()})

    found = tf.train.checkpoints_iterator(tmp_path, timeout=0, timeout_fn=save_or_stop)
    assert [tf.train.load_variable(prefix, "step") for prefix in found] == [1, 2]


def test_moved_folder_is_found(tmp_path):
    tsckpt.save(tmp_path / "old/model", {"w": 1})
    tf.train.update_checkpoint_state(tmp_path / "old", tmp_path / "old/model")
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert tf.train.latest_checkpoint(tmp_path / "new") == str(tmp_path / "new/model")


def test_inspect_checkpoint_runs_as_a_module():
    command = [sys.executable, "-m", "tsckpt.compat.inspect_checkpoint", "--tensor_name=step"]
    pattern = FIXTURES / "tensorflow/saver-v1/model-*"
    output = subprocess.check_output([*command, f"--file_name={pattern}"], text=True)
    assert output == "tensor: step (int64) []\n-7\n# Total number of params: 121\n"
