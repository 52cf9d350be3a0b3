"""TensorFlow reads what `save` writes, and `load` reads what TensorFlow's savers write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tsckpt
from tests.api.test_group_values import save as save_by_ranks
from tests.api.test_group_values import state_of
from tests.api.test_states import leaves, records
from tests.support import (
    FORMATS_AND_DTYPES,
    assert_same,
    pieces,
    random_boxes,
    random_tensor,
    to_tensorflow,
)
from tsckpt._core import dtypes
from tsckpt._core.names import encode_name
from tsckpt._values.arrays import to_array

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def restore(tf, prefix, name, dtype, spec=""):
    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=prefix,
        tensor_names=[name],
        shape_and_slices=[spec],
        dtypes=[tf.as_dtype(dtypes.BY_NAME[dtype].code)],
    )
    return to_array(tensor)[0]


@pytest.mark.parametrize(("format", "dtype"), FORMATS_AND_DTYPES)
def test_tensorflow_reads_every_dtype(tf, path, format, dtype):
    shapes = {
        "scalar": (),
        "empty": (0, 2),
        "odd": (3,),
        "large": (300, 20 if dtype == "string" else 500),
    }
    tensors = {name: random_tensor(dtype, shape) for name, shape in shapes.items()}
    tsckpt.save(path, tensors, format=format, durable=False)
    for name, expected in tensors.items():
        assert_same(restore(tf, path, name, dtype), expected)


@given(st.recursive(leaves, records, max_leaves=12))
def test_tensorflow_reads_every_tensor_of_a_generated_state(tf, path, value):
    tsckpt.save(path, {"state": value, "step": 1}, metadata={"a": 1}, durable=False)
    with tsckpt.open(path) as checkpoint:
        for name, tensor in checkpoint.items():
            assert_same(restore(tf, path, encode_name(name), tensor.dtype_name), tensor.read())


@pytest.mark.parametrize("dtype", ["float32", "int64", "float16", "string"])
def test_tensorflow_reads_shards(tf, path, format, dtype):
    array = random_tensor(dtype, (40, 30))
    tsckpt.save(path, {"a": array, "b": array}, format=format, max_shard_bytes=1000)
    prefix = path if format == "v2" else f"{path}-?????-of-*"
    assert_same(restore(tf, prefix, "b", dtype), array)


def test_tensorflow_joins_pieces(tf, path, format):
    array = random_tensor("float64", (9, 8, 7))
    boxes = random_boxes(array.shape, np.random.default_rng(0), 12)
    tsckpt.save(path, pieces("w", array, boxes), format=format)
    assert_same(restore(tf, path, "w", "float64", "9 8 7 2,5:-:1,3"), array[2:7, :, 1:4])


def test_tensorflows_tensors_and_variables_are_values(tf, path):
    tensors = {name: random_tensor(name, (2, 3)) for name in ("bfloat16", "qint8", "string")}
    values = {name: to_tensorflow(tf, array) for name, array in tensors.items()}
    values |= {"variable": tf.Variable([1.5]), "text": tf.constant(b"a\0")}
    tsckpt.save(path, values)
    expected = {**tensors, "variable": np.float32([1.5]), "text": np.array(b"a\0", object)}
    assert_same(tsckpt.load(path, like=values), expected)


@pytest.mark.parametrize("version", ["V1", "V2"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_partitioned_variables(tf, tmp_path, version, dtype):
    v1, array = tf.compat.v1, random_tensor(dtype, (11, 13))
    with tf.Graph().as_default():
        for axis in 0, 1:
            partitioner = v1.fixed_size_partitioner(4, axis)
            v1.get_variable(f"w{axis}", initializer=tf.constant(array), partitioner=partitioner)
        saver = v1.train.Saver(write_version=getattr(v1.train.SaverDef, version), sharded=True)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            saver.save(session, str(tmp_path / "model"), global_step=5)
    assert_same(tsckpt.load(tmp_path), {"w0": array, "w1": array})


@pytest.mark.parametrize("max_shard_bytes", [None, 300, 1001])
def test_object_checkpoints(tf, tmp_path, max_shard_bytes):
    arrays = {dtype: random_tensor(dtype, (3, 7, 40)) for dtype in ("float32", "float16", "int8")}
    policy = max_shard_bytes and tf.train.experimental.MaxShardSizePolicy(max_shard_bytes)
    checkpoint = tf.train.Checkpoint(**{name: tf.Variable(array) for name, array in arrays.items()})
    checkpoint.save(
        tmp_path / "ckpt", tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    )
    stored = tsckpt.open(tmp_path)
    assert (len(stored[f"float32{VALUE}"].slices) > 1) == bool(max_shard_bytes)
    assert_same({name: stored[name + VALUE] for name in arrays}, arrays)


def test_tensorflow_resumes_from_a_checkpoint_that_was_copied(tf, tmp_path):
    old, new = (iter(tf.data.Dataset.range(9)) for _ in range(2))
    next(old), next(old)
    tf.train.Checkpoint(it=old).write(tmp_path / "old")
    tsckpt.save(tmp_path / "new", tsckpt.load(tmp_path / "old"))
    tf.train.Checkpoint(it=new).read(tmp_path / "new").assert_consumed()
    assert next(new) == 2


def test_of_values_that_differed_between_ranks_tensorflow_sees_rank_0s(tf, path):
    save_by_ranks(path, 3)
    assert {name for name, _ in tf.train.list_variables(path)} == tsckpt.load(path).keys()
    for name in "big", "small":
        assert_same(tf.train.load_variable(path, name), state_of(0)[name])
