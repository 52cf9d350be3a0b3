import numpy as np
import pytest

import tsckpt
from tests.support import V2_DTYPES, assert_same, random_tensor, to_tensorflow
from tsckpt import Variant
from tsckpt._values.arrays import to_array
from tsckpt.tensor_util import TensorProto, compress_tensor_proto, create_tensor_proto, make_ndarray


def parse(tf, proto):
    array, dtype = to_array(tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype)))
    if dtype.name in ("int4", "int2"):  # TensorFlow extends the sign into the unused bits
        return array.astype(np.int8).astype(array.dtype)
    return array


@pytest.mark.parametrize("dtype", V2_DTYPES)
def test_tensorflow_parses_ours(tf, dtype):
    array = random_tensor(dtype, (20, 30))
    array[3:] = array[3, 0]
    for as_content in False, True:
        proto = create_tensor_proto(array, as_content=as_content)
        assert_same(parse(tf, proto), array)
        compress_tensor_proto(proto)
        assert_same(parse(tf, proto), array)
    short = create_tensor_proto(array[0])
    short.tensor_shape.dim[0].size = 50
    assert_same(make_ndarray(short), parse(tf, short))


@pytest.mark.parametrize("dtype", V2_DTYPES)
def test_we_parse_tensorflows(tf, dtype):
    from tensorflow.python.framework import tensor_util  # its writer of fields has no other name

    array = random_tensor(dtype, (20, 30))
    try:
        serialized = tf.io.serialize_tensor(to_tensorflow(tf, array)).numpy()
    except tf.errors.NotFoundError:  # the op lacks the newest dtypes
        serialized = tensor_util.make_tensor_proto(array).SerializeToString()
    assert_same(make_ndarray(TensorProto.FromString(serialized)), array)
    one = (
        array[:1, 0]
        if dtype in ("string", "bool") or "int" in dtype
        else np.array([-1.5]).astype(array.dtype)
    )
    assert_same(make_ndarray(tf.make_tensor_proto(one)), one)


def test_tensorflows_own_message_can_be_compressed(tf):
    proto = tf.make_tensor_proto(np.ones(100, np.float32))
    assert compress_tensor_proto(proto)
    assert (list(proto.float_val), tf.make_ndarray(proto).sum()) == ([1], 100)


def test_tensorflow_decodes_and_rewrites_variants_that_hold_tensors(tf, path):
    variants = np.array([Variant(np.eye(2)), Variant([Variant(["a", "b"]), Variant(np.int8(-3))])])
    tsckpt.save(path, {"v": variants})
    names = {"tensor_names": ["v"], "shape_and_slices": [""]}
    tensors = tf.raw_ops.RestoreV2(prefix=path, dtypes=[tf.variant], **names)
    tf.raw_ops.SaveV2(prefix=f"{path}-again", tensors=tensors, **names)
    assert_same(tsckpt.load(f"{path}-again")["v"], variants)
    serialized = tf.io.serialize_tensor(tensors[0]).numpy()
    assert_same(make_ndarray(TensorProto.FromString(serialized)), variants)
