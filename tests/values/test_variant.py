import copy
import pickle

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same
from tsckpt import Variant, errors
from tsckpt.tensor_util import create_tensor_proto, deep_copy, make_ndarray


def nested(depth):
    variant = Variant(np.float32([1, 2]))
    for _ in range(depth - 1):
        variant = Variant([variant])
    return variant


def test_tensors_in_variants_survive_a_checkpoint_and_a_proto(path):
    variants = np.array([[Variant(np.eye(2)), Variant(["a", "b"])], [nested(32), Variant(3)]])
    tsckpt.save(path, {"v": variants})
    protos = (create_tensor_proto(variants, as_content=choice) for choice in (False, True))
    for result in tsckpt.load(path)["v"], *map(make_ndarray, protos):
        assert_same(result[0, 0].tensor, np.eye(2))
        assert result[0, 1].tensor.tolist() == [b"a", b"b"]
        assert_same(result, variants)
    assert pickle.loads(pickle.dumps(nested(3))) == copy.deepcopy(nested(3)) == nested(3)


def test_equality_is_of_type_shape_and_bits():
    assert Variant([np.nan]) == Variant([np.nan])
    for other in Variant([-0.0]), Variant(0.0), Variant([0]), Variant.from_bytes(b""), 0.0:
        assert Variant([0.0]) != other


def test_opaque_variant_has_no_tensor():
    with pytest.raises(errors.UnimplementedError, match="holds a 'Other', not a tensor"):
        _ = Variant.from_bytes(b"\x0a\x05Other").tensor
    with pytest.raises(errors.DataLossError, match="malformed"):
        _ = Variant.from_bytes(b"\x0a\x05").tensor


def test_nesting_is_limited_even_if_it_is_circular(path):
    circular = nested(2)
    circular.tensor[0] = circular
    for variant in nested(33), circular:
        for use in deep_copy, create_tensor_proto, lambda v: tsckpt.save(path, {"v": v}):
            with pytest.raises(errors.InvalidArgumentError, match="more than 32 deep"):
                use(variant)
