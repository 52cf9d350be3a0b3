"""CRC32C and the slice copy."""

import fastcrc
import numpy as np
import pytest

import tsckpt
from bench.race import Peer, race
from tsckpt._kernels.encoding._crc32c import crc32c


def test_crc():
    data = np.random.default_rng(0).bytes(256 << 10)
    race(
        "CRC32C of 256 KiB, 4,096 times",
        lambda: {crc32c(data) for _ in range(4096)},
        [Peer("fastcrc", lambda: {fastcrc.crc32.iscsi(data) for _ in range(4096)})],
        lambda crcs: np.testing.assert_equal(crcs, {crc32c(data)}),
        touched=0,
    )


@pytest.mark.parametrize(
    "box",
    [
        (4 << 20,),
        (64 << 20,),
        (1 << 20, 1),
        (16, 1 << 18),
        (512, 512, 4),
        (64, 64, 32, 16),
        (8, 8, 8, 8, 1024),
        (16, 16, 16, 16, 16, 2),
    ],
    ids=str,
)
def test_copy_slice(box):
    shape = tuple(dim + 1 for dim in box)
    src = np.random.default_rng(0).random(shape, np.float32)
    dst, index = np.ones(box, np.float32), (slice(1, None),) * len(box)
    whole, part = tsckpt.TensorSlice([None] * len(box)), tsckpt.TensorSlice((1, dim) for dim in box)
    race(
        f"copy_slice, {dst.nbytes >> 20} MiB, rank {len(box)}, runs of {4 * box[-1]:,} bytes",
        lambda: tsckpt.copy_slice(shape, whole, part, src, dst),
        [Peer("NumPy", lambda: dst.__setitem__(..., src[index]))],
        lambda _: np.testing.assert_array_equal(dst, src[index]),
        prepare=lambda: dst.fill(0),
        rounds=25,
        touched=0,
    )
