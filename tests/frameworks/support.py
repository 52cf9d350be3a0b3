import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import tsckpt
from tests.support import assert_same

JOBS = Path(__file__).parent / "jobs"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def since(module, version):
    """Marks a test that uses what the oldest supported release of a framework lacks."""
    is_older = Version(module.__version__).release < Version(version).release
    return pytest.mark.skipif(is_older, reason=f"needs {module.__name__} {version}")


FSDP2 = since(torch, "2.6")  # before that, it trains only with CUDA


class Trainer:
    """Keeps the states of its parts in one of its own."""

    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {key: part.state_dict() for key, part in self.parts.items()}

    def load_state_dict(self, state):
        for key, part in self.parts.items():
            part.load_state_dict(state[key])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_job(name, *arguments):
    """Gives what it printed."""
    command = [sys.executable, JOBS / name, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | ON_LOOPBACK, timeout=300)


def torchrun(job, task, folder, size, *arguments, is_killed=False):
    """Gives what each rank found."""
    command = [sys.executable, JOBS / "torchrun.py", f"--nproc-per-node={size}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [JOBS / job, task, folder, *arguments]
    status = subprocess.run(command, env=os.environ | ON_LOOPBACK, timeout=300).returncode
    found = [torch.load(path, weights_only=True) for path in sorted(folder.glob(f"{task}{size}-*"))]
    assert found and bool(status) == is_killed
    return found


def assert_equal(actual, expected):
    """For states that hold PyTorch's tensors."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype and torch.equal(actual.cpu(), expected.cpu())
    elif isinstance(expected, dict):
        assert_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        assert actual == expected


def assert_tensorflow_reads(tf, path):
    """Every tensor, with the same bits."""
    arrays = tsckpt.load(path)
    prefix = tsckpt.open(path).path
    assert {name for name, _ in tf.train.list_variables(prefix)} == set(arrays)
    dtypes = [
        tf.string if one.dtype == object else tf.as_dtype(one.dtype) for one in arrays.values()
    ]
    read = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=list(arrays), shape_and_slices=[""] * len(arrays), dtypes=dtypes
    )
    for tensor, array in zip(read, arrays.values(), strict=True):
        if array.dtype == object:
            assert tf.reshape(tensor, [-1]).numpy().tolist() == array.reshape(-1).tolist()
        else:
            assert_same(tensor.numpy(), array)
