import numpy as np
import pytest

from tsckpt import TensorSlice, copy_slice, errors


def test_copy_between_equal_slices():
    src, dst = np.float32([6, 7, 8, 11, 12, 13]), np.zeros(6, np.float32)
    assert copy_slice((4, 5), "1,2:1,3", "1,2:1,3", src, dst) is True
    assert dst.tolist() == [6, 7, 8, 11, 12, 13]


def test_copy_between_disjoint_slices_does_nothing():
    src, dst = np.float32([6, 7, 8, 11, 12, 13]), np.zeros(6, np.float32)
    assert copy_slice((4, 5), "1,2:1,3", "3,1:2,3", src, dst) is False
    assert not dst.any()


def test_copy_of_a_partial_overlap():
    src, dst = np.float32([0, 1, 2, 5, 6, 7, 10, 11, 12]), np.zeros(8, np.float32)
    assert copy_slice((4, 5), TensorSlice.parse("0,3:0,3"), "1,2:1,4", src, dst) is True
    assert dst.tolist() == [6, 7, 0, 0, 11, 12, 0, 0]


def test_copy_of_objects_and_within_one_array():
    strings, numbers = np.full(3, b"", object), np.arange(5)
    copy_slice((4,), "0,2", "1,3", np.array([b"a", b"b"], object), strings)
    copy_slice((4,), "-", "-", numbers[:4], numbers[1:])
    assert (strings.tolist(), numbers.tolist()) == ([b"b", b"", b""], [0, 0, 1, 2, 3])


@pytest.mark.parametrize(
    ("dst", "message"),
    [
        (np.zeros(3), "has shape"),
        (np.zeros(2, np.int64), "nothing is cast"),
        (np.broadcast_to(0.0, 2), "read-only"),
        ([0.0, 0.0], "NumPy array"),
    ],
)
def test_copy_refuses_an_unfit_destination(dst, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        copy_slice((2,), "-", "-", np.ones(2), dst)


def test_copy_large_enough_for_threads():
    src, dst = np.arange(9_000_000).reshape(1000, -1), np.zeros((999, 9000), int)
    assert copy_slice(src.shape, "-:-", "1,999:-", src, dst)
    assert np.array_equal(dst, src[1:])
