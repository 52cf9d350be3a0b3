import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tsckpt
from tests.support import V2_DTYPES, assert_same, random_tensor
from tsckpt import Variant, errors
from tsckpt.tensor_util import (
    TensorProto,
    compress_tensor_proto,
    concat,
    create_tensor_proto,
    deep_copy,
    make_ndarray,
    num_values,
    split,
)


def proto_of(dtype, shape, **fields):
    return TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": n} for n in shape]}, **fields)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_copies_of_copies_are_independent(shape):
    x = np.full(shape, 10, np.float32)
    y = deep_copy(x)
    y[...] = 20
    assert x == 10
    x[...] = 30
    z = deep_copy(y)
    y[...] = 40
    for array, value in (x, 30), (y, 40), (z, 20):
        assert_same(array, np.full(shape, value, np.float32))


def test_copy_of_nothing():
    assert_same(deep_copy(np.zeros(0, np.float32)), np.zeros(0, np.float32))


def test_copy_of_strings_is_independent():
    original = np.array([b"foo1", bytearray(b"foo2")], object)
    copy = deep_copy(original)
    copy[0], copy[1][:3] = b"bar1", b"bar"
    assert original.tolist() == [b"foo1", b"foo2"]


@pytest.mark.parametrize(
    ("dtype", "before", "after"),
    [
        (np.int32, 1, 2),
        (object, b"hello", b"goodbye"),
        (object, "hello", "goodbye"),
        (object, Variant(np.float32(42)), Variant("foo")),
    ],
)
def test_copy_of_a_view_leaves_its_base(dtype, before, after):
    x = np.full(10, before, dtype)
    view = x[3:7]
    copy = deep_copy(view)
    x[:] = after
    assert_same(view, np.full(4, after, dtype))
    assert_same(copy, np.full(4, before, dtype))


@pytest.mark.parametrize("copy", [deep_copy, lambda t: concat([t]), lambda t: split(t, [1])[0]])
def test_nested_variants_are_not_shared(copy):
    inner = np.float32([1, 2])
    result = copy(np.array([Variant([Variant(inner)])]))
    inner[:] = 0
    assert_same(result[0].tensor[0].tensor, np.float32([1, 2]))


def test_concat():
    whole = np.arange(20, dtype=np.int32).reshape(10, 2)
    assert_same(concat([whole[:1], whole[1:5], whole[5:]]), whole)


def test_split():
    whole = np.arange(20, dtype=np.int64).reshape(10, 2)
    for part, rows in zip(split(whole, [1, 4, 5]), np.s_[:1, 1:5, 5:], strict=True):
        assert_same(part, whole[rows])
        assert not np.shares_memory(part, whole)


def test_strings_split_and_join_without_sharing():
    strings = np.array([b"foo_%d" % i for i in range(12)], object).reshape(4, 3)
    joined = concat(split(strings, [2, 1, 1]))
    assert_same(joined, strings)
    joined[...] = b"bar"
    assert b"bar" not in strings


def test_strings_held_in_different_ways_join():
    assert concat([np.array(["é"]), np.array([b"a"]), ["b"]]).tolist() == ["é".encode(), b"a", b"b"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: concat([]), "at least one"),
        (lambda: concat([[1], 2]), "tensor 1 is a scalar"),
        (lambda: concat([np.float32([1]), [2.0]]), r"tensor 1 is float64 \(1,\).*float32"),
        (lambda: concat([[[1]], [[1, 2]]]), r"tensor 1 is int64 \(1, 2\)"),
        (lambda: concat([["a"], [Variant(1)]]), "variant.*string"),
        (lambda: split(1, [1]), "scalar"),
        (lambda: split([1, 2], [1]), "add up to 2"),
        (lambda: split([1, 2], [3, -1]), "negative"),
        (lambda: split([1, 2], [1.0, 1.0]), "whole numbers"),
        (lambda: create_tensor_proto([1, 2], [3]), "2 values do not fit"),
        (lambda: create_tensor_proto([300], dtype="int8"), "cannot hold the value 300"),
        (lambda: create_tensor_proto([-1], dtype="uint64"), "cannot hold"),
        (lambda: create_tensor_proto([8], dtype="int4"), "cannot hold"),
        (lambda: create_tensor_proto([1.5], dtype="int32"), "cannot hold"),
        (lambda: create_tensor_proto([1e39], dtype="float32"), "cannot hold"),
        (lambda: create_tensor_proto([1e3], dtype="float8_e4m3fn"), "cannot hold"),
        (lambda: create_tensor_proto([9.0], dtype="float4_e2m1fn"), "cannot hold"),
        (lambda: create_tensor_proto([1j], dtype="float32"), "cannot become"),
        (lambda: create_tensor_proto(["1"], dtype="int32"), "cannot become"),
        (lambda: create_tensor_proto(np.broadcast_to(0.0, 2**28)), "2 GiB"),
        (lambda: make_ndarray(b"bytes"), "expected a TensorProto"),
        (lambda: make_ndarray(proto_of(1, [-1])), "negative"),
        (lambda: make_ndarray(TensorProto(dtype=1, tensor_shape={"unknown_rank": True})), "rank"),
        (lambda: make_ndarray(proto_of(1, [2], tensor_content=b"1234")), "4 bytes, not 8"),
        (lambda: make_ndarray(proto_of(10, [1], tensor_content=b"\2")), "neither 0 nor 1"),
        (lambda: make_ndarray(proto_of(7, [1], tensor_content=b"\5a")), "do not add up"),
        (lambda: make_ndarray(proto_of(7, [2**40], tensor_content=b"\0")), "only 1 bytes"),
        (lambda: make_ndarray(proto_of(1, [2**40], float_val=[1])), "higher max_bytes"),
    ],
)
def test_mismatches_are_clear_errors(call, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        call()


@pytest.mark.parametrize(
    ("values", "dtype", "shape", "enum", "field", "texts"),
    [
        (["a", "b", "c"], None, [1, 3], "STRING", "string", ['"a"', '"b"', '"c"']),
        ([1, 2], np.int32, [2], "INT32", "int", ["1", "2"]),
        ([1, 2], np.int64, [2], "INT64", "int64", ["1", "2"]),
        ([1, 2], np.uint32, [2], "UINT32", "uint32", ["1", "2"]),
        ([1, 2], np.uint64, [2], "UINT64", "uint64", ["1", "2"]),
        ([1.1, 2.2], np.float32, [2], "FLOAT", "float", ["1.1", "2.2"]),
        ([1.1, 2.2], np.float64, [2], "DOUBLE", "double", ["1.1", "2.2"]),
        ([True, False], None, [2], "BOOL", "bool", ["true", "false"]),
        ([-1, 2], tsckpt.qint8, [2], "QINT8", "int", ["-1", "2"]),
    ],
)
def test_text_form(values, dtype, shape, enum, field, texts):
    dims = "".join(f"  dim {{\n    size: {size}\n  }}\n" for size in shape)
    lines = "".join(f"{field}_val: {text}\n" for text in texts)
    proto = create_tensor_proto(values, shape, dtype=dtype)
    assert str(proto) == f"dtype: DT_{enum}\ntensor_shape {{\n{dims}}}\n{lines}"
    assert pickle.loads(pickle.dumps(proto)) == proto


@pytest.mark.parametrize("as_content", [False, True])
@pytest.mark.parametrize("dtype", V2_DTYPES)
def test_protos_round_trip(dtype, as_content):
    for shape in (), (0, 2), (30, 40):
        array = random_tensor(dtype, shape).T
        result = make_ndarray(create_tensor_proto(array, as_content=as_content))
        assert_same(result, array)
        assert result.flags.writeable


@pytest.mark.parametrize(
    ("proto", "expected"),
    [
        (proto_of(1, [3]), np.zeros(3, np.float32)),
        (proto_of(7, [2]), np.array([b"", b""], object)),
        (proto_of(7, [3], string_val=[b"a", b"b\0"]), np.array([b"a", b"b\0", b"b\0"], object)),
        (proto_of(3, [2, 2], int_val=[1, 2], float_val=[9]), np.int32([[1, 2], [2, 2]])),
        (proto_of(3, [1], int_val=[1, 2]), np.int32([1])),
        (proto_of(6, [1], int_val=[300]), np.int8([44])),
        (proto_of(8, [2], scomplex_val=[1, 2, 3]), np.complex64([1 + 2j, 1 + 2j])),
        (proto_of(4, [1], int_val=[1], tensor_content=b"\7"), np.uint8([7])),
    ],
)
def test_decoding_rules(proto, expected):
    assert_same(make_ndarray(proto), expected)


def test_limit_on_filling_can_be_changed():
    proto = proto_of(1, [1000], float_val=[1])
    assert make_ndarray(proto, max_bytes=4000).sum() == 1000
    with pytest.raises(errors.InvalidArgumentError, match="limit of 3999"):
        make_ndarray(proto, max_bytes=3999)
    holder = proto_of(21, [], variant_val=[{"type_name": "tensorflow::Tensor", "tensors": [proto]}])
    with pytest.raises(errors.InvalidArgumentError, match="limit of 3999"):
        _ = make_ndarray(holder, max_bytes=3999)[()].tensor


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool", "float16", "complex64"])
def test_zeros_compress_to_one_value_from_64_elements_up(dtype):
    assert compress_tensor_proto(create_tensor_proto(np.zeros(63, dtype))) is False
    proto = create_tensor_proto(np.zeros(64, dtype))
    assert compress_tensor_proto(proto) is True
    assert num_values(proto) == 1


FIELD_BYTES = {
    **dict.fromkeys(["f4", "i4", "u4", "i1", "u1", "i2", "u2", "f2", ml_dtypes.bfloat16], 4),
    **dict.fromkeys(["f8", "c8", "i8", "u8"], 8),
    "c16": 16,
}


@pytest.mark.parametrize("as_content", [False, True])
@pytest.mark.parametrize("tail", [0, 1, 2, 32, 33, 63, 64])
@pytest.mark.parametrize("dtype", FIELD_BYTES)
def test_constant_tail(dtype, tail, as_content):
    array = np.array([*range(1, 65 - tail), *[0] * tail]).astype(dtype)
    proto = create_tensor_proto(array, as_content=as_content)
    before = array.nbytes if as_content else 64 * FIELD_BYTES[dtype]
    kept = min(64, 65 - tail)
    pays = min(array.nbytes, kept * FIELD_BYTES[dtype]) <= before // 2

    assert compress_tensor_proto(proto, 64, 2.0) is pays
    if pays:
        to_content = array.nbytes < kept * FIELD_BYTES[dtype]
        assert (num_values(proto), bool(proto.tensor_content)) == (
            0 if to_content else kept,
            to_content,
        )
    assert_same(make_ndarray(proto), array)


@settings(max_examples=400)
@given(
    st.sampled_from(V2_DTYPES),
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 90)), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([0.5, 1, 2, 5]),
    st.integers(0, 100),
)
def test_compression_never_changes_a_value(dtype, runs, as_content, ratio, left_out):
    palette = random_tensor(dtype, (6,))
    if "float" in dtype or "complex" in dtype:
        palette[:3] = np.array([0.0, -0.0, np.nan], np.float32).astype(palette.dtype)
        palette[3:4] = (palette[2:3].view(np.uint8) | 1).view(palette.dtype)  # another NaN
    array = np.concatenate([palette[[choice] * length] for choice, length in runs])
    proto = create_tensor_proto(array, as_content=as_content)
    if not as_content:
        proto.tensor_shape.dim[0].size += left_out * (left_out < 30)
    expected, untouched = make_ndarray(proto), proto.SerializeToString()
    if not compress_tensor_proto(proto, 1, ratio):
        assert proto.SerializeToString() == untouched
    assert_same(make_ndarray(proto), expected)


@pytest.mark.parametrize("dtype", ["u1", "c16"])
@pytest.mark.parametrize("changes_at", [1, 65_535, 65_536, 134_464, 134_465])
def test_final_run_is_found_in_a_long_proto(dtype, changes_at):
    proto = create_tensor_proto((np.arange(200_000) >= changes_at).astype(dtype), as_content=True)
    assert compress_tensor_proto(proto, min_compression_ratio=0.1)
    assert num_values(proto) == changes_at + 1
