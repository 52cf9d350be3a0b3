from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, flip_byte, random_tensor
from tsckpt import errors, tools

LARGE = random_tensor("int32", (1100, 1000)) >> 28


@pytest.fixture
def file(path):
    return Path(f"{path}.npz")


def test_numpy_reads_ours(path, file):
    tensors = {"a/b é": random_tensor("complex64", (2, 3)), "n": np.array(3), "large": LARGE}
    tsckpt.save(path, tensors | {"s": [b"a\0b", b""]})
    tools.convert(path, file)
    assert_same(dict(np.load(file)), tensors | {"s": np.array([b"a\0b", b""])})


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_we_read_numpys(path, file, savez):
    expected = {"large": LARGE, "swapped": LARGE, "fortran": LARGE[:9].T, "scalar": np.array(1.5)}
    odd = {"swapped": LARGE.astype(">i4"), "text": np.array(["é"])}
    savez(file, **expected | odd)
    tools.convert(file, path)
    assert_same(tsckpt.load(path), expected | {"text": np.array(["é".encode()], object)})


def test_nothing_is_unpickled(path, file):
    np.savez(file, objects=np.array([{}]), w=[1])
    with pytest.raises(errors.UnimplementedError, match=r"'objects'.*pickle"):
        tools.convert(file, path)
    assert tools.convert(file, path, salvage=True).dropped == ["objects"]


@pytest.mark.parametrize("array", [LARGE[:3], LARGE], ids=["small", "large"])
def test_checksums_are_verified(path, file, array):
    np.savez(file, w=array)
    flip_byte(file, 9000)
    assert tools.verify(file).damaged == ["w"]
    with pytest.raises(errors.DataLossError, match="tensor 'w' is damaged"):
        tools.convert(file, path)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_any_changed_byte_gives_the_right_values_or_an_error(file, savez):
    savez(file, w=np.arange(3))
    for offset in range(file.stat().st_size):
        flip_byte(file, offset)
        try:
            assert tools.show(file, "w").values.tolist() == [0, 1, 2]
        except errors.CheckpointError as error:
            assert file.name in str(error)
        flip_byte(file, offset)
