import os
import subprocess
import sys
from pathlib import Path

import pytest

import tsckpt
from tests.support import run_python
from tsckpt import compat

INSTALL = "import sys, tsckpt; tsckpt.compat.install(); tsckpt.compat.install()\n"


def test_tensorflows_import_paths(path):
    tsckpt.save(path, {"w": 1.5})
    script = """
import importlib.util
import tensorflow, tensorflow.compat.v1 as v1, tensorflow.compat.v2.train
from tensorflow.compat.v1.train import NewCheckpointReader
from tensorflow.python import pywrap_tensorflow
from tensorflow.python.tools.inspect_checkpoint import print_tensors_in_checkpoint_file
from tensorflow.python.training import py_checkpoint_reader
from tensorflow.python.training.py_checkpoint_reader import CheckpointReader

assert tensorflow is v1 is tsckpt.compat and importlib.util.find_spec("tensorflow")
for module in pywrap_tensorflow, py_checkpoint_reader, tensorflow.python.pywrap_tensorflow:
    print(module.NewCheckpointReader(sys.argv[1]).get_tensor("w"))
"""
    assert run_python(INSTALL + script, path).split() == ["1.5"] * 3


def test_any_other_name_says_what_this_is():
    script = """
import tensorflow as tf
for line in sys.argv[1:]:
    try:
        exec(line)
    except (AttributeError, ImportError) as error:
        print(error)
"""
    lines = [
        *["tf.Session", "tf.train.Saver", "tf.raw_ops.Add", "tf.errors.Other", "tf.compat.as_str"],
        *["import tensorflow.keras.layers", "from tensorflow import keras"],
        *["from tensorflow.python.ops import nn", "from tensorflow.python import eager"],
        "from tensorflow.compat.v1 import gfile",
    ]
    errors = run_python(INSTALL + script, *lines).splitlines()
    assert ["not TensorFlow but tsckpt.compat" in error for error in errors] == [True] * len(lines)
    assert "tensorflow.train.Saver" in errors[1] and "tensorflow.keras" in errors[6]


def test_it_refuses_once_tensorflow_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", sys)
    with pytest.raises(RuntimeError, match="imported already"):
        compat.install()


def test_a_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "beside.py").write_text("import tensorflow as tf")
    script = "import sys, beside; print(__name__, beside.tf.__name__, *sys.argv[1:]); sys.exit(3)"
    (tmp_path / "script.py").write_text(script)

    def run(*words, folder=None):
        command = [sys.executable, "-m", "tsckpt.compat", *words]
        environment = os.environ | {"PYTHONPATH": str(Path(tsckpt.__file__).parents[1])}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        return done.returncode, (done.stdout + done.stderr).splitlines()[-1]

    expected = 3, "__main__ tsckpt.compat --help"
    assert run(tmp_path / "script.py", "--help") == expected
    assert run("-m", "script", "--help", folder=tmp_path) == expected
    assert run("none.py") == (2, "There is no script 'none.py'.")
