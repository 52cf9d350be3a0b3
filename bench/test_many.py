"""Many tensors, many strings, and starting up."""

import compileall
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tsckpt
from bench.inputs import GPT2, SMALL, random_arrays
from bench.peers import holds, safetensors_saver, tensorflow_loader, tensorflow_saver, tsckpt_saver
from bench.race import Peer, race

OPTIONS = {"touched": 256 << 20, "memory": True}
WHOLE = [""] * len(SMALL)


@pytest.fixture(scope="module")
def arrays():
    return random_arrays(SMALL)


def test_save(tf, path, empty_folder, arrays):
    peers = [
        Peer("TensorFlow", tensorflow_saver(tf, path, arrays)),
        Peer("safetensors", safetensors_saver(f"{path}.safetensors", arrays)),
    ]
    ours = tsckpt_saver(path, arrays)
    race("50,000 of 1 KiB, save", ours, peers, holds(arrays), empty_folder, **OPTIONS)


def test_load(tf, path, arrays):
    tsckpt_saver(path, arrays)()
    other = safetensors_saver(f"{path}.safetensors", arrays)()
    peers = [
        Peer("TensorFlow", tensorflow_loader(tf, path, arrays)),
        Peer("safetensors", lambda: safetensors.numpy.load_file(other)),
    ]
    race("50,000 of 1 KiB, load", lambda: tsckpt.load(path), peers, holds(arrays), **OPTIONS)


@pytest.mark.parametrize(("format", "work"), [("v2", "list"), ("v1", "V1 list")])
def test_list(tf, path, arrays, format, work):
    tsckpt_saver(path, arrays, format=format)()

    def ours():
        with tsckpt.open(path) as checkpoint:
            return [(name, tensor.shape) for name, tensor in checkpoint.items()]

    def check(listed):
        assert [(name, tuple(shape)) for name, shape in listed] == sorted(SMALL.items())

    peers = [Peer("TensorFlow", lambda: tf.train.list_variables(path))]
    race(f"50,000 of 1 KiB, {work}", ours, peers, check, **OPTIONS)


def add_each(path, arrays):
    with tsckpt.Writer(path, durable=False) as writer:
        for name, array in arrays.items():
            writer.add(name, array)


OTHER_WAYS = {  # with the format that each writes
    "`Writer.add`": (add_each, "v2"),
    "`ops.SaveV2`": (lambda path, a: tsckpt.ops.SaveV2(path, list(a), WHOLE, a.values()), "v2"),
    "V1 save": (lambda path, arrays: tsckpt.save(path, arrays, format="v1", durable=False), "v1"),
}


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_other_saves(tf, path, empty_folder, arrays, way):
    """`ops.SaveV2` syncs, though TensorFlow's op does not."""
    save, format = OTHER_WAYS[way]
    race(
        f"50,000 of 1 KiB, {way}",
        lambda: save(path, arrays) or path,
        [Peer("TensorFlow", tensorflow_saver(tf, path, arrays, format))],
        holds(arrays),
        empty_folder,
        **OPTIONS,
    )


def test_v1_load(tf, path, arrays):
    """TensorFlow's op reads the list of tensors again for each one, so its reader is the peer."""
    tsckpt_saver(path, arrays, format="v1")()

    def theirs():
        reader = tf.train.load_checkpoint(path)
        return {name: reader.get_tensor(name) for name in sorted(arrays)}

    peers = [Peer("TensorFlow", theirs)]
    work = "50,000 of 1 KiB, V1 load"
    race(work, lambda: tsckpt.load(path), peers, holds(arrays), rounds=1, **OPTIONS)


@pytest.fixture
def strings():
    return {"s": np.array([b"token%d" % i for i in range(1_000_000)], object)}


def test_save_strings(tf, path, empty_folder, strings):
    peers = [Peer("TensorFlow", lambda: tensorflow_saver(tf, path, strings)())]
    race(
        "Save 1M strings from NumPy",
        tsckpt_saver(path, strings),
        peers,
        holds(strings),
        empty_folder,
    )


def test_load_strings(tf, path, strings):
    tsckpt.save(path, strings)
    load = tensorflow_loader(tf, path, strings)
    peers = [Peer("TensorFlow", lambda: load()[0].numpy())]
    race("Load 1M strings to NumPy", lambda: tsckpt.load(path), peers, holds(strings))


def test_new_process(tf, path):
    tsckpt.save(path, dict.fromkeys(GPT2, 0))
    compileall.compile_dir(Path(tsckpt.__file__).parent, quiet=1)  # as pip does on installing

    def python(script):
        return lambda: subprocess.run([sys.executable, "-c", script], capture_output=True).stdout

    theirs = python(f"import tensorflow as tf; print(len(tf.train.list_variables({path!r})))")
    race(
        "New process: import, open, list",
        python(f"import tsckpt; print(len(list(tsckpt.open({path!r}))))"),
        [Peer("TensorFlow", theirs)],
        lambda printed: np.testing.assert_equal(int(printed), 148),
        rounds=1,
    )
