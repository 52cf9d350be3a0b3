"""Random tensors, and comparing them bit for bit."""

import contextlib
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np

from tsckpt import CheckpointManager, Piece
from tsckpt._core import dtypes
from tsckpt._storage.local.filesystem import LocalFile

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = FIXTURES / "released"
HAS_CORPUS = "TSCKPT_CORPUS" in os.environ
CORPUS = Path(os.environ.get("TSCKPT_CORPUS", "")).absolute()
CORPUS_CASES = json.loads((CORPUS / "expected.json").read_text()) if HAS_CORPUS else []
V2_DTYPES = [dtype.name for dtype in dtypes.TENSORFLOW_DTYPES if dtype.name != "variant"]
V1_DTYPES = [dtype.name for dtype in dtypes.ALL if dtype.v1_max_bytes]
_NUMPY_DTYPES = [
    *["bool", "float16", "float32", "float64", "complex64"],
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]
HOLDS = {  # the dtypes, apart from variant
    "v1": V1_DTYPES,
    "v2": V2_DTYPES,
    "safetensors": [
        *_NUMPY_DTYPES,
        *["bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"],
        "float4_e2m1fn",
    ],
    "pytorch": [
        *_NUMPY_DTYPES,
        *["bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"],
        "complex128",
    ],
    "npz": [
        *_NUMPY_DTYPES,
        "complex128",
        "string",
        "qint8",
        "quint8",
        "qint16",
        "quint16",
        "qint32",
    ],
}
FORMATS_AND_DTYPES = [(format, name) for format in ("v1", "v2") for name in HOLDS[format]]
_USED_BITS = {"bool": 1, "int4": 15, "uint4": 15, "int2": 3, "uint2": 3, "float4_e2m1fn": 15}


def random_tensor(dtype_name, shape, seed=0):
    """Any bit pattern of the type, so NaNs with payloads too."""
    rng, count = np.random.default_rng(seed), math.prod(shape)
    if dtype_name == "string":
        strings = np.empty(count, object)
        strings[:] = [rng.bytes(size) for size in rng.choice([0, 1, 5, 127, 128, 300], count)]
        return strings.reshape(shape)
    dtype = dtypes.BY_NAME[dtype_name].numpy
    bits = rng.integers(0, 256, count * dtype.itemsize, np.uint8) & _USED_BITS.get(dtype_name, 255)
    return bits.view(dtype).reshape(shape)


def storable(dtype_name, shape, format):
    """A random tensor. NumPy drops a string's last bytes if they are zeros, so npz gets none."""
    tensor = random_tensor(dtype_name, shape)
    if (dtype_name, format) == ("string", "npz"):
        tensor.reshape(-1)[:] = [string.rstrip(b"\0") for string in tensor.reshape(-1)]
    return tensor


def random_boxes(shape, rng, cuts=3):
    """Tuples of slices that tile a shape, in general not as a grid."""
    boxes = [tuple(slice(0, dim) for dim in shape)]
    for _ in range(cuts if shape else 0):
        box, axis = boxes.pop(rng.integers(len(boxes))), rng.integers(len(shape))
        start, stop = box[axis].start, box[axis].stop
        ends = (
            [start, int(rng.integers(start + 1, stop)), stop] if stop - start > 1 else [start, stop]
        )
        for low, high in itertools.pairwise(ends):
            boxes.append((*box[:axis], slice(low, high), *box[axis + 1 :]))
    return boxes


def pieces(name, array, boxes):
    for box in boxes:
        yield name, Piece(array[(*box, ...)], shape=array.shape, start=[s.start for s in box])


def bits(array):
    array = np.asarray(array)
    flat = array.reshape(-1)  # as tobytes fails with more than 32 axes in NumPy 2.0
    return array.dtype, array.shape, flat.tolist() if array.dtype == object else flat.tobytes()


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected)
        for name in expected:
            assert_same(actual[name], expected[name])
    else:
        same = bits(actual) == bits(expected)  # apart, or pytest would diff megabytes
        assert same, f"{actual!r} != {expected!r}"


def listing(path):
    """The names in the folder of a prefix."""
    return sorted(os.listdir(os.path.dirname(path)))


def flip_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def to_tensorflow(tf, array):
    """Bit for bit, which `tf.constant` is not for every dtype."""
    if array.dtype == object:
        return tf.constant(array, tf.string)
    dtype = tf.as_dtype(dtypes.from_numpy(array.dtype).code)
    proto = tf.make_tensor_proto(0)
    proto.Clear()
    proto.dtype, proto.tensor_content = dtype.as_datatype_enum, array.tobytes()
    proto.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    return tf.io.parse_tensor(proto.SerializeToString(), dtype)


def run_python(script, *arguments):
    """Gives what it printed."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@contextlib.contextmanager
def start_python(script, *arguments):
    """Kills the process on leaving."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def in_child(call, seconds=30):
    """The exit status of a forked process that makes the call. An alarm ends one that hangs."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        try:
            call()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def on_rename(monkeypatch, name, before=lambda: None, after=lambda: None):
    """Calls those around the next rename of a file to that name."""
    replace, names = os.replace, {name}

    def watched(source, target):
        if os.path.basename(target) not in names:
            return replace(source, target)
        names.clear()
        before()
        replace(source, target)
        after()

    monkeypatch.setattr(os, "replace", watched)


def save_steps(folder, steps, **options):
    manager = CheckpointManager(folder, **options)
    for step in steps:
        manager.save(step, {"step": step})
    return manager


def through_python(monkeypatch):
    """Has the engine make each read and write by the file's own method, which a test can patch."""
    monkeypatch.setattr(LocalFile, "descriptor", lambda _: None)
