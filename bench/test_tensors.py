"""The dataset and TensorProto."""

import numpy as np
import pytest

from bench.race import Peer, race
from tsckpt.data import TensorSliceDataset
from tsckpt.tensor_util import TensorProto, compress_tensor_proto, create_tensor_proto, make_ndarray


def test_rows(tf):
    x = np.random.default_rng(0).random((10_000, 16), np.float32)
    ours, theirs = TensorSliceDataset(x), tf.data.Dataset.from_tensor_slices(x)
    race(
        "Iterate 10,000 rows of 64 bytes",
        lambda: list(ours),
        [Peer("tf.data", lambda: list(theirs.as_numpy_iterator()))],
        check=lambda rows: np.testing.assert_array_equal(rows, x),
        rounds=3,
        touched=0,
    )


@pytest.mark.parametrize(("rows", "width", "size"), [(60_000, 784, 128), (1_000_000, 16, 256)])
def test_shuffled_batches(rows, width, size):
    x, y = np.random.default_rng(0).random((rows, width), np.float32), np.arange(rows)

    def with_numpy():
        order = np.random.default_rng(0).permutation(rows)
        return ((x[part], y[part]) for part in (order[i : i + size] for i in range(0, rows, size)))

    def labels(batches):
        return [labels for _, labels in batches]

    race(
        f"Shuffled batches, {rows:,} rows of {width} floats",
        lambda: labels(TensorSliceDataset((x, y)).shuffle(0).batch(size)),
        [Peer("NumPy indexing", lambda: labels(with_numpy()))],
        check=lambda result: np.testing.assert_array_equal(np.sort(np.concatenate(result)), y),
        touched=0,
    )


@pytest.mark.parametrize("distinct", [0, 4_000_000, 10_000_000])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_compress(dtype, distinct):
    array = np.minimum(np.arange(10_000_000), distinct).astype(dtype)
    original, fresh = create_tensor_proto(array, as_content=True), []

    def copy():
        proto = TensorProto()
        proto.CopyFrom(original)
        return proto

    def compress():
        assert compress_tensor_proto(fresh[0]) == (distinct < 5_000_000)
        return fresh[0]

    def prepare():
        fresh[:] = [copy()]

    race(
        f"Compress 10M {dtype}, {distinct // 10**6}M before the final run",
        compress,
        [Peer("copying the proto", copy)],
        check=lambda proto: np.testing.assert_array_equal(make_ndarray(proto), array),
        prepare=prepare,
        touched=0,
    )
