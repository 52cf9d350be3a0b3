import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_same
from tsckpt import TensorSlice, _copy, copy_slice

shapes = st.lists(st.integers(1, 7), max_size=5).map(tuple)
itemsizes = st.sampled_from([1, 2, 3, 4, 8, 16, 24])


@st.composite
def strided(draw, shape, itemsize):
    """Draw an array of random items whose axes are permuted, stepped and reversed."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    base_shape = [shape[axis] * abs(steps[axis]) for axis in order]
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    base = np.frombuffer(bytearray(rng.bytes(int(np.prod(base_shape)) * itemsize)), f"V{itemsize}")
    index = tuple(slice(None, None, step) for step in steps)
    return base.reshape(base_shape).transpose(np.argsort(order))[(*index, ...)]


@st.composite
def ranges(draw, shape, max_step=1):
    starts = [draw(st.integers(0, dim - 1)) for dim in shape]
    return tuple(
        range(start, draw(st.integers(start + 1, dim)), draw(st.integers(1, max_step)))
        for start, dim in zip(starts, shape, strict=True)
    )


def index_of(box):
    return (*(slice(axis.start, axis.stop, axis.step) for axis in box), ...)


@given(shapes, itemsizes, st.data())
def test_copy_slice_agrees_with_numpy(shape, itemsize, data):
    src_box, dst_box = data.draw(ranges(shape)), data.draw(ranges(shape))
    src, dst = (data.draw(strided(tuple(map(len, box)), itemsize)) for box in (src_box, dst_box))
    whole, covered = np.zeros(shape, src.dtype), np.zeros(shape, bool)
    whole[index_of(dst_box)] = dst
    whole[index_of(src_box)], covered[index_of(src_box)] = src, True

    slices = (TensorSlice((axis.start, len(axis)) for axis in box) for box in (src_box, dst_box))
    assert copy_slice(shape, *slices, src, dst) == covered[index_of(dst_box)].any()
    assert dst.tobytes() == whole[index_of(dst_box)].tobytes()


@given(shapes, itemsizes, st.data())
def test_gather_copies_any_range_of_the_c_order_bytes(shape, itemsize, data):
    src = data.draw(strided(shape, itemsize))
    (wanted,) = data.draw(ranges([src.nbytes]))
    _copy.gather(src, wanted.start, out := bytearray(len(wanted)))
    assert out == src.tobytes()[wanted.start : wanted.stop]


@given(shapes, itemsizes, st.integers(1, 64), st.integers(1, 500), st.data())
def test_scatter_spans_fill_the_selection(shape, itemsize, granule, limit, data):
    src, box = data.draw(strided(shape, itemsize)), data.draw(ranges(shape, max_step=3))
    out = data.draw(strided(tuple(map(len, box)), itemsize))
    scatter, payload, stop, filled = _copy.Scatter(out, shape, box), src.tobytes(), 0, 0
    while span := scatter.next_span(stop, granule, limit):
        start, stop = span
        assert stop - start <= limit
        filled += scatter.fill(payload[start:stop], start)
    assert (filled, out.tobytes()) == (out.nbytes, src[index_of(box)].tobytes())


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16"])
@pytest.mark.parametrize("shape", [(131, 70), (9, 65, 37), (2,) * 14 + (1,) * 50])
def test_large_transposes_and_the_highest_rank(dtype, shape):
    src = np.random.default_rng(0).integers(0, 250, shape).astype(dtype)
    for dst, source in (np.zeros(shape[::-1], dtype), src.T), (np.zeros(shape[::-1], dtype).T, src):
        _copy.copy(dst, source, 0, dst.nbytes)
        assert_same(dst, source)


def test_out_of_bounds_requests_are_refused():
    with pytest.raises(ValueError, match="differ in shape"):
        _copy.copy(np.zeros(2), np.zeros(3), 0, 16)
    with pytest.raises(ValueError, match="outside"):
        _copy.gather(np.zeros(2), 9, bytearray(8))
    with pytest.raises(ValueError, match="does not fit"):
        _copy.Scatter(np.zeros(2), (2,), (range(1, 3),))
