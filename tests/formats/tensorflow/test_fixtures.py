"""Small checkpoints that TensorFlow wrote, so that these tests need none."""

import ml_dtypes
import numpy as np

import tsckpt
from tests.support import FIXTURES, assert_same

KERNEL = np.arange(120, dtype=np.float32).reshape(3, 40) / 8
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def test_object_checkpoint_with_slices_that_form_no_grid():
    checkpoint = tsckpt.open(FIXTURES / "tensorflow/objects")
    assert len(checkpoint[f"kernel{VALUE}"].slices) > 4
    assert_same(checkpoint[f"kernel{VALUE}"], KERNEL)
    assert_same(checkpoint[f"scale{VALUE}"], np.array([0.5, 2], ml_dtypes.bfloat16))
    assert checkpoint[f"words{VALUE}"][1] == "chèque".encode()


def test_sharded_v1_with_a_partitioned_variable():
    assert len(tsckpt.open(FIXTURES / "tensorflow/saver-v1").files) == 2
    assert_same(tsckpt.load(FIXTURES / "tensorflow/saver-v1"), {"kernel": KERNEL, "step": -7})


def test_variants_are_rewritten_byte_for_byte(path):
    original = FIXTURES / "tensorflow/iterator/ckpt"
    tensors = dict(reversed(tsckpt.load(original).items()))  # in the order of TensorFlow's call
    assert tensors["iterator/.ATTRIBUTES/ITERATOR_STATE"][0].type_name == "tensorflow::Iterator"
    tsckpt.ops.SaveV2(path, list(tensors), [""] * len(tensors), list(tensors.values()))
    for ours, theirs in zip(tsckpt.open(path).files, tsckpt.open(original).files, strict=True):
        with open(ours, "rb") as a, open(theirs, "rb") as b:
            assert a.read() == b.read()
