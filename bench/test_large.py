"""One tensor of 1 GiB."""

import numpy as np
import pytest

import tsckpt
from bench.conftest import Peer

TARGETS = {"v2": 2, "v1": 10}


@pytest.fixture(scope="module")
def w():
    return np.random.default_rng(0).random((16384, 16384), np.float32)


def save_with_tensorflow(tf, format, path, tensor):
    if format == "v1":
        tf.raw_ops.Save(filename=path, tensor_names=["w"], data=[tensor])
    else:
        tf.raw_ops.SaveV2(prefix=path, tensor_names=["w"], shape_and_slices=[""], tensors=[tensor])


@pytest.mark.parametrize("format", TARGETS)
def test_save(race, tf, folder, empty_folder, w, format):
    path, tensor = str(folder / "model"), tf.constant(w)
    race(
        f"{format.upper()} save, 1 GiB float32",
        lambda: tsckpt.save(path, {"w": w}, format=format, durable=False),
        [
            Peer(
                "TensorFlow",
                lambda: save_with_tensorflow(tf, format, path, tensor),
                TARGETS[format],
            )
        ],
        check=lambda _: np.testing.assert_array_equal(tsckpt.load(path)["w"], w),
        prepare=empty_folder,
        memory=True,
    )


@pytest.mark.parametrize("format", TARGETS)
def test_load(race, tf, folder, w, format):
    path = str(folder / "model")
    tsckpt.save(path, {"w": w}, format=format)
    arguments = {"tensor_names": ["w"], "shape_and_slices": [""], "dtypes": [tf.float32]}
    race(
        f"{format.upper()} load, 1 GiB float32",
        lambda: tsckpt.load(path)["w"],
        [
            Peer(
                "TensorFlow",
                lambda: tf.raw_ops.RestoreV2(prefix=path, **arguments)[0],
                TARGETS[format],
            )
        ],
        check=lambda result: np.testing.assert_array_equal(result, w),
        memory=True,
    )
