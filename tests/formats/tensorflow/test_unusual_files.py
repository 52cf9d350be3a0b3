"""Legal files that tsckpt itself never writes."""

import struct

import numpy as np
import pytest

import tsckpt
from tests import forge
from tests.forge import field
from tests.support import assert_same, flip_byte, random_tensor
from tsckpt import errors
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._kernels.encoding._crc32c import crc32c, mask

ALL = ((0, -1),)
BIG_ENDIAN = b"\x08\x01\x10\x01"


def test_slice_keys():
    assert slice_key(b"w", ((2, 100), (0, -1))) == bytes.fromhex("00 77 0001 0102 82 c064 80 7f")
    assert slice_key(b"\0\xff", ()) == bytes.fromhex("00 00ff ff00 0001 00")
    assert slice_key(b"", ((8191, 8192), (63, 2**62)))[5:] == bytes.fromhex(
        "dfff e02000 bf ffc04000000000000000"
    )


def test_snappy_blocks(path):
    forge.v2(path, {b"w": forge.entry(4, (3,), b"abc")}, b"abc", snappy=True)
    forge.v1(f"{path}1", 1, (500_000,), {ALL: field(5, bytes(2_000_000))}, snappy=True)
    assert tsckpt.load(path)["w"].tobytes() == b"abc"
    assert_same(tsckpt.load(f"{path}1")["w"], np.zeros(500_000, np.float32))


@pytest.mark.parametrize(("code", "dtype"), [(1, "float32"), (5, "int16"), (18, "complex128")])
def test_big_endian_numbers(path, code, dtype):
    array = random_tensor(dtype, (400, 400))
    payload = array.byteswap().tobytes()
    forge.v2(path, {b"w": forge.entry(code, array.shape, payload)}, payload, BIG_ENDIAN)
    assert_same(tsckpt.load(path)["w"], array)
    assert_same(tsckpt.open(path, verify=False)["w"][3:, 5::7], array[3:, 5::7])


def test_big_endian_strings(path):
    lengths = struct.pack(">II", 2, 3)
    mark = struct.pack(">I", mask(crc32c(lengths)))
    payload, crc = b"\2\3" + mark + b"noyes", mask(crc32c(lengths + mark + b"noyes"))
    forge.v2(path, {b"w": forge.entry(7, (2,), payload, masked_crc=crc)}, payload, BIG_ENDIAN)
    assert tsckpt.load(path)["w"].tolist() == [b"no", b"yes"]


def test_empty_string_tensor_without_a_payload(path):
    forge.v2(path, {b"w": forge.entry(7, (0,), b"")})
    assert (tsckpt.load(path)["w"].shape, tsckpt.open(path).verify()) == ((0,), [])


@pytest.mark.parametrize(
    "proto",
    [
        field(7, 1) + field(7, -2) + field(7, 3),
        field(7, b"\1") + field(7, -2) + field(7, b"\3"),
        field(1, 3) + field(7, b"\1" + forge.varint(2**64 - 2) + b"\3") + field(99, b"?"),
    ],
)
def test_v1_values_unpacked_split_or_among_other_fields(path, proto):
    forge.v1(path, 3, (3,), {ALL: proto})
    assert tsckpt.load(path)["w"].tolist() == [1, -2, 3]


def test_v1_large_value_that_shares_its_block_with_the_metadata(path):
    array = random_tensor("float32", (500_000,))
    forge.v1(path, 1, array.shape, {ALL: field(5, array.tobytes())})
    assert_same(tsckpt.load(path)["w"], array)
    flip_byte(path, 1_000_000)
    with pytest.raises(errors.DataLossError, match="checksum"):
        tsckpt.open(path)


@pytest.mark.parametrize(
    ("version", "is_read"),
    [(b"", True), (field(1, 9), True), (field(2, 2), False), (field(3, b"\1"), False)],
)
def test_versions(path, version, is_read):
    forge.v1(f"{path}1", 3, (1,), {ALL: field(7, b"\1")}, version)
    forge.v2(path, {}, header=field(1, 1) + field(3, version))
    for prefix in path, f"{path}1":
        if is_read:
            assert tsckpt.open(prefix).verify() == []
        else:
            with pytest.raises(errors.InvalidArgumentError, match="must not read it"):
                tsckpt.open(prefix)


@pytest.mark.parametrize(("code", "shape"), [(20, ()), (77, ()), (4, (1,) * 65)])
def test_tensor_that_numpy_cannot_hold_is_listed_but_not_read(path, code, shape):
    forge.v2(path, {b"odd": forge.entry(code, shape, b"a"), b"w": forge.entry(4, (), b"a")}, b"a")
    checkpoint = tsckpt.open(path)
    assert (checkpoint["odd"].shape, checkpoint["odd"].nbytes, checkpoint["w"][()]) == (
        shape,
        1,
        97,
    )
    with pytest.raises(errors.UnimplementedError, match="tensor 'odd'"):
        checkpoint["odd"].read()
