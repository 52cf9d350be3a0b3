"""How each library saves and loads a dict of arrays, given its best case."""

import os

import numpy as np
import safetensors.numpy

import tsckpt


def tensorflow_saver(tf, path, arrays, format="v2"):
    """Converts the arrays beforehand, so that only the op is timed."""
    names, tensors = tf.constant(list(arrays)), [tf.constant(array) for array in arrays.values()]
    specs = tf.constant([""] * len(arrays))
    if format == "v1":
        return lambda: tf.raw_ops.Save(filename=path, tensor_names=names, data=tensors) or path
    save = tf.raw_ops.SaveV2
    return lambda: (
        save(prefix=path, tensor_names=names, shape_and_slices=specs, tensors=tensors) or path
    )


def tensorflow_loader(tf, path, arrays, spec=""):
    """Its results stay TensorFlow's tensors."""
    names, specs = tf.constant(list(arrays)), tf.constant([spec] * len(arrays))
    dtypes = [tf.as_dtype(array.dtype) for array in arrays.values()]
    return lambda: tf.raw_ops.RestoreV2(
        prefix=path, tensor_names=names, shape_and_slices=specs, dtypes=dtypes
    )


def safetensors_saver(path, arrays):
    return lambda: safetensors.numpy.save_file(arrays, path) or path


def tsckpt_saver(path, arrays, durable=False, **options):
    return lambda: tsckpt.save(path, arrays, durable=durable, **options) or path


def synced(save):
    """For a saver that gives the path of its one file."""

    def save_and_sync():
        descriptor = os.open(path := save(), os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
        return path

    return save_and_sync


def data_file(prefix):
    return f"{prefix}.data-00000-of-00001"


def holds(arrays):
    """A check of a loader's result, or of the path that a saver gives."""

    def check(result):
        if isinstance(result, str):
            is_safetensors = result.endswith(".safetensors")
            result = (safetensors.numpy.load_file if is_safetensors else tsckpt.load)(result)
        if isinstance(result, np.ndarray):
            result = [result]
        values = [result[name] for name in arrays] if isinstance(result, dict) else result
        for actual, expected in zip(values, arrays.values(), strict=True):
            assert are_equal(np.asarray(actual), expected)

    return check


def are_equal(actual, expected):
    """A stretch of rows at a time, to spare memory."""
    starts = range(0, len(expected), 4096)
    return actual.shape == expected.shape and all(
        np.array_equal(actual[at : at + 4096], expected[at : at + 4096]) for at in starts
    )
