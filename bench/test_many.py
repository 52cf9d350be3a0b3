"""Many tensors, many strings, and starting up."""

import compileall
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tsckpt
from bench.conftest import Peer
from bench.peers import holds, safetensors_saver, tensorflow_loader, tensorflow_saver, tsckpt_saver


def gpt2_shapes(width=768):
    def layer(name, *shape):
        return {f"{name}/w": shape, f"{name}/b": shape[-1:]}

    shapes = {"wte": (50257, width), "wpe": (1024, width), **layer("ln_f", width)}
    for i in range(12):
        shapes |= layer(f"h{i}/ln_1", width) | layer(f"h{i}/ln_2", width)
        shapes |= layer(f"h{i}/qkv", width, 3 * width) | layer(f"h{i}/out", width, width)
        shapes |= layer(f"h{i}/up", width, 4 * width) | layer(f"h{i}/down", 4 * width, width)
    return shapes


def random_arrays(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


SMALL_SHAPES = {f"layer_{i}/kernel": (16, 16) for i in range(50_000)}
CASES = {  # with the targets for TensorFlow's save, its load, and safetensors
    "GPT-2, 148 tensors": (gpt2_shapes(), 2.5, 2.5, 1),
    "50,000 of 1 KiB": (SMALL_SHAPES, 5, 8, None),
}


@pytest.mark.parametrize("work", CASES)
def test_save(race, tf, path, empty_folder, work):
    shapes, target, _, safetensors_target = CASES[work]
    arrays = random_arrays(shapes)
    peers = [
        Peer("TensorFlow", tensorflow_saver(tf, path, arrays), target),
        Peer("safetensors", safetensors_saver(f"{path}.safetensors", arrays), safetensors_target),
    ]
    race(f"Save {work}", tsckpt_saver(path, arrays), peers, holds(arrays), empty_folder)


@pytest.mark.parametrize("work", CASES)
def test_load(race, tf, path, work):
    shapes, _, target, safetensors_target = CASES[work]
    arrays, other = random_arrays(shapes), f"{path}.safetensors"
    tsckpt.save(path, arrays)
    safetensors.numpy.save_file(arrays, other)
    peers = [
        Peer("TensorFlow", tensorflow_loader(tf, path, arrays), target),
        Peer("safetensors", lambda: safetensors.numpy.load_file(other), safetensors_target),
    ]
    race(f"Load {work}", lambda: tsckpt.load(path), peers, holds(arrays))


def test_v1_save_of_small_tensors(race, tf, path, empty_folder):
    arrays = random_arrays(SMALL_SHAPES)
    peers = [Peer("TensorFlow", tensorflow_saver(tf, path, arrays, "v1"))]
    ours = tsckpt_saver(path, arrays, format="v1")
    race("V1 save, 50,000 of 1 KiB", ours, peers, holds(arrays), empty_folder, rounds=3)


def test_list(race, tf, path):
    tsckpt.save(path, arrays := random_arrays(SMALL_SHAPES))

    def ours():
        with tsckpt.open(path) as checkpoint:
            return [(name, tensor.shape) for name, tensor in checkpoint.items()]

    def check(listed):
        assert [(name, tuple(shape)) for name, shape in listed] == [
            (n, (16, 16)) for n in sorted(arrays)
        ]

    race(
        "List 50,000 shapes",
        ours,
        [Peer("TensorFlow", lambda: tf.train.list_variables(path), 8)],
        check,
    )


@pytest.fixture
def strings():
    return {"s": np.array([b"token%d" % i for i in range(1_000_000)], object)}


def test_save_strings(race, tf, path, empty_folder, strings):
    peers = [Peer("TensorFlow", lambda: tensorflow_saver(tf, path, strings)(), 2)]
    race(
        "Save 1M strings from NumPy",
        tsckpt_saver(path, strings),
        peers,
        holds(strings),
        empty_folder,
    )


def test_load_strings(race, tf, path, strings):
    tsckpt.save(path, strings)
    load = tensorflow_loader(tf, path, strings)
    peers = [Peer("TensorFlow", lambda: load()[0].numpy(), 2)]
    race("Load 1M strings to NumPy", lambda: tsckpt.load(path), peers, holds(strings))


def test_new_process(race, tf, path):
    tsckpt.save(path, dict.fromkeys(gpt2_shapes(), 0))
    compileall.compile_dir(Path(tsckpt.__file__).parent, quiet=1)  # as pip does on installing

    def python(script):
        return lambda: subprocess.run([sys.executable, "-c", script], capture_output=True).stdout

    theirs = python(f"import tensorflow as tf; print(len(tf.train.list_variables({path!r})))")
    race(
        "New process: import, open, list",
        python(f"import tsckpt; print(len(list(tsckpt.open({path!r}))))"),
        [Peer("TensorFlow", theirs, 20)],
        lambda printed: np.testing.assert_equal(int(printed), 148),
    )
